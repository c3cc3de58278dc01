import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy_layers import dense, layer_norm, random_variables, swish

from matinee.networks import EntityEncoder
from matinee.utils import MatineeError

ENCODER = EntityEncoder(8, heads=2)
ROWS = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
CONTEXT = np.float32([[0.5, -1]])
VARIABLES = random_variables(ENCODER, ROWS[None], CONTEXT)
apply = jax.jit(ENCODER.apply)


def reference(params, embedded):
    """Attention over the real entities alone, so with no mask."""
    x = layer_norm(swish(embedded + dense(params["context"], CONTEXT)))
    heads = [np.split(dense(params[name], x), 2, 1) for name in ("query", "key", "value")]
    mixed = []
    for query, key, value in zip(*heads, strict=True):
        weights = np.exp(query @ key.T / 2)
        mixed.append(weights / weights.sum(1, keepdims=True) @ value)
    return layer_norm(x + dense(params["out"], np.hstack(mixed))).mean(0)


@given(count=st.integers(1, 6), places=st.permutations(range(9)))
def test_neither_order_nor_padding_matters(count, places):
    padded = np.zeros((1, 9, 3), np.float32)
    padded[0, places[:count]] = ROWS[:count]
    params = VARIABLES["params"]
    expected = reference(params, dense(params["embed_0"], ROWS[:count]))
    np.testing.assert_allclose(apply(VARIABLES, padded, CONTEXT)[0], expected, atol=1e-5)


def test_several_lists_attend_to_each_other():
    lists = [ROWS[None, :2], ROWS[None, 2:, :1]]
    variables = random_variables(ENCODER, lists, CONTEXT)
    params = variables["params"]
    embedded = np.vstack([dense(params[f"embed_{i}"], rows[0]) for i, rows in enumerate(lists)])
    output = apply(variables, lists, CONTEXT)
    np.testing.assert_allclose(output[0], reference(params, embedded), atol=1e-5)


def test_an_empty_list_gives_zeros_and_finite_gradients():
    empty = np.zeros((1, 9, 3), np.float32)
    assert not apply(VARIABLES, empty, CONTEXT).any()
    fresh = jax.tree.map(lambda w: w * (w.ndim > 1), VARIABLES)
    gradient = jax.jit(jax.grad(lambda v: apply(v, empty, 0 * CONTEXT).sum()))(fresh)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_heads_must_divide_the_width():
    with pytest.raises(MatineeError, match="multiple of its heads"):
        EntityEncoder(10, heads=4)

import jax
import numpy as np
import pytest
from numpy_layers import dense, layer_norm, random_variables, relu, swish

from matinee.networks import MLP, orthogonal
from matinee.utils import MatineeError

X, GOAL = (np.random.default_rng(0).normal(size=(3, n)).astype(np.float32) for n in (5, 2))
ACTIVATIONS = {
    "tanh": np.tanh,
    "relu": relu,
    "swish": swish,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "leaky_relu": lambda x: np.maximum(x, x / 100),
    jax.numpy.sin: np.sin,
}


def run(module, *inputs):
    variables = random_variables(module, *inputs)
    return jax.jit(module.apply)(variables, *inputs), variables["params"]


@pytest.mark.parametrize(("activation", "f"), ACTIVATIONS.items())
def test_the_activation_follows_every_layer(activation, f):
    output, p = run(MLP([4, 6], activation), X)
    np.testing.assert_allclose(output, f(dense(p["Dense_1"], f(dense(p["Dense_0"], X)))), atol=1e-5)


def test_layer_norm_comes_before_the_activation():
    output, p = run(MLP([4], "relu", layer_norm=True), X)
    expected = relu(layer_norm(dense(p["Dense_0"], X), p["LayerNorm_0"]))
    np.testing.assert_allclose(output, expected, atol=1e-5)


def test_residual_blocks_normalise_first_and_once_more_at_the_end():
    output, p = run(MLP([4, 4, 6], "relu", residual=True), X)
    layers = (p[f"Dense_{index}"] for index in range(8))
    x = X
    for block in range(3):
        x = x if block == 1 else dense(next(layers), x)
        inner = relu(dense(next(layers), layer_norm(x, p[f"LayerNorm_{block}"])))
        assert inner.shape[1] == 4 * x.shape[1]
        x = x + dense(next(layers), inner)
    np.testing.assert_allclose(output, layer_norm(x, p["LayerNorm_3"]), atol=1e-5)


def test_a_goal_generates_the_last_layer():
    output, p = run(MLP([4, 6]), X, GOAL)
    hyper = p["GeneratedDense_0"]
    code = swish(dense(hyper["MLP_0"]["Dense_1"], swish(dense(hyper["MLP_0"]["Dense_0"], GOAL))))
    weights = dense(hyper["Dense_0"], layer_norm(code)).reshape(3, 4, 6)
    expected = np.einsum("bi,bio->bo", np.tanh(dense(p["Dense_0"], X)), weights) + hyper["bias"]
    np.testing.assert_allclose(output, np.tanh(expected), atol=1e-4)


@pytest.mark.parametrize("residual", [False, True])
def test_no_sizes_is_the_identity(residual):
    np.testing.assert_array_equal(MLP([], residual=residual).apply({}, X, GOAL), X)


def test_sizes_given_as_a_list_are_hashable():
    assert len({MLP([4, 4]), MLP((4, 4)), MLP([4])}) == 2


def test_an_unknown_activation_is_named():
    with pytest.raises(MatineeError, match="Did you mean 'relu'"):
        MLP([4], "rellu").init(jax.random.key(0), X)


@pytest.mark.parametrize("shape", [(64, 64), (3, 8), (3, 3, 2, 4)])
def test_orthogonal_weights_for_many_seeds_at_once(shape):
    draw = jax.vmap(lambda key: orthogonal(2.0)(key, shape))
    keys = jax.random.split(jax.random.key(0), 32)
    weights = np.asarray(jax.jit(draw)(keys)).reshape(32, -1, shape[-1])
    tall = weights if weights.shape[1] >= weights.shape[2] else weights.mT
    np.testing.assert_allclose(tall.mT @ tall - 4 * np.eye(tall.shape[2]), 0, atol=1e-4)
    # Unless its signs are mended, a QR factor always starts with a negative entry.
    assert 6 < (weights[:, 0, 0] > 0).sum() < 26

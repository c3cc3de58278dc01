"""Primitives and Flax layers, lowered and run in ONNX Runtime against JAX."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from matinee.export.lowering import Port, lower
from matinee.export.operators import operator_faults, stored_values
from matinee.export.runtime import runner
from matinee.export.writer import write_model
from matinee.utils.errors import MatineeError

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


def lowered(function, shape):
    model = write_model(*lower(lambda inputs: {"y": function(inputs["x"])}, {"x": Port(shape)}))
    onnx.checker.check_model(model, full_check=True)
    return model


def compare(function, shape, reference=None):
    model = lowered(function, shape)
    x = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32)
    expected, run = np.asarray((reference or jax.jit(function))(x), np.float32), runner(model)
    for rows in (3, 1):
        found = run({"x": x[:rows]})["y"]
        np.testing.assert_allclose(found, expected[:rows], 1e-4, 2e-5, strict=True)
    return model


def suits_unity(model):
    return operator_faults(model, stored_values(model.graph), None) == []


def operators(model):
    return [node.op_type for node in model.graph.node]


def with_weights(layer, shape, prepare=lambda x: x):
    example = jax.ShapeDtypeStruct((1, *shape), np.float32)
    shapes = jax.eval_shape(lambda x: layer.init(jax.random.key(0), prepare(x)), example)
    random = np.random.default_rng(1)
    variables = jax.tree.map(lambda s: random.normal(0, 0.3, s.shape).astype(np.float32), shapes)
    if "batch_stats" in variables:
        variables["batch_stats"] = jax.tree.map(np.exp, variables["batch_stats"])
    return lambda x: layer.apply(variables, prepare(x))


def whole(x):
    return (x * 3).astype(jnp.int32)


def each(*functions):
    """Many cases for the price of one compilation."""

    def joined(x):
        results = [function(x).astype(jnp.float32) for function in functions]
        return jnp.concatenate([y.reshape(y.shape[0], -1) for y in results], axis=1)

    return joined


CASES = {
    "activations": each(
        *(nn.relu, nn.relu6, nn.leaky_relu, nn.elu, nn.selu, nn.celu, nn.gelu, nn.swish, nn.glu),
        *(nn.softplus, nn.sigmoid, nn.log_sigmoid, nn.soft_sign, nn.hard_tanh, nn.hard_swish),
        *(nn.softmax, nn.log_softmax, nn.standardize, jax.nn.mish, jax.nn.squareplus, jnp.tanh),
        lambda x: nn.gelu(x, approximate=False),
        lambda x: nn.softmax(x, axis=1),
        lambda x: nn.softmax(x, where=x > -1),
        lambda x: nn.logsumexp(x, axis=2),
    ),
    "arithmetic": each(
        *(jnp.sin, jnp.cos, jnp.sinh, jnp.cosh, jnp.arctan, jnp.arcsinh, jnp.exp2, jnp.expm1),
        *(jnp.sign, jnp.floor, jnp.ceil, lax.erf, lax.round, jnp.isfinite),
        lambda x: jnp.round(whole(x) / 2),
        lambda x: jnp.sign(x) * jnp.log1p(jnp.abs(x)),
        lambda x: x**5 + (x * x + 1) ** -2 + x**0 + jnp.abs(x) ** 0.3,
        lambda x: jnp.nan_to_num(jnp.log(x)),
        lambda x: jnp.sqrt(jnp.floor(x)) == 0,
        lambda x: jnp.sqrt(jnp.floor(x)) >= 0,
        lambda x: jnp.sqrt(x) <= jnp.sqrt(x[:, ::-1]),
        lambda x: jnp.sqrt(jnp.floor(x)).astype(bool),
        lambda x: jnp.isinf(1 / jnp.floor(x)),
        lambda x: jnp.clip(jnp.clip(x, -1, -0.5), 0.5, 2),
        lambda x: jnp.clip(x, np.linspace(-1, 0, 6), np.linspace(0, 1, 6)),
        lambda x: lax.clamp(-0.3, x, 0.2),
        lambda x: x % 0.7,
    ),
    "integers and truth": each(
        lambda x: whole(x) // 2 + whole(x) % 3,
        lambda x: (whole(x) == 1) | (whole(x) <= -2) ^ (x >= 0) & ~whole(x).astype(bool),
        lambda x: lax.select_n(jnp.abs(whole(x)) % 3, x, 2 * x, -x),
        lambda x: nn.one_hot(whole(x), 3),
    ),
    "reductions": each(
        *(lambda x, f=f: f(x, axis=1) for f in (jnp.sum, jnp.prod, jnp.min, jnp.var, jnp.cumsum)),
        *(lambda x, f=f: f(x, axis=2) for f in (jnp.argmax, jnp.argmin, jnp.linalg.norm)),
        lambda x: (x > 1).any(1) & (x > -1).all(1),
        lambda x: x.max((1, 2)),
        lambda x: x[:, :1].argmax(1),
        lambda x: x[:, :0].sum(1),
        lambda x: lax.cumsum(x, 2, reverse=True),
        lambda x: jnp.broadcast_to(x[:, :1], x.shape).sum(1),
    ),
    "indexing": each(
        lambda x: x[:, 1:3, -1],
        lambda x: x[:, ::2, ::-1],
        lambda x: x[:, np.array([3, 0, 0]), np.array([1, 5, 2])],
        lambda x: x[:, :, np.array([[1, 0], [4, 4]])],
        lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), axis=1),
        lambda x: jax.vmap(lambda row: row[row[:, 0].argmax()])(x),
        lambda x: lax.dynamic_slice_in_dim(x, 3, 2, axis=1),
        lambda x: lax.slice_in_dim(x, 1, 6, 2, axis=2),
        lambda x: jnp.roll(x, 2, axis=2),
        lambda x: jnp.tril(x),
    ),
    "joining and padding": each(
        lambda x: jnp.stack(jnp.split(x, [0, 3], axis=2)[1:], axis=1),
        lambda x: sum(jnp.unstack(x, axis=1)),
        lambda x: jnp.tile(x, (1, 2, 1)),
        lambda x: jnp.repeat(x, 2, axis=1),
        lambda x: jnp.concatenate([x, jnp.ones_like(x), x[:, :0]], axis=1),
        lambda x: jnp.tile(np.arange(3.0)[None], (x.shape[0], 1)),
        lambda x: jnp.pad(x, ((0, 0), (1, 0), (2, 3)), constant_values=2),
        *(
            lambda x, m=m: jnp.pad(x, ((0, 0), (1, 2), (0, 1)), m)
            for m in ("edge", "wrap", "reflect")
        ),
        lambda x: lax.pad(x, 7.0, ((0, 0, 0), (-1, 2, 1), (1, -2, 0))),
    ),
    "products": each(
        lambda x: jnp.einsum("bik,bjk->bij", x, x),
        lambda x: jnp.einsum("ji,bik->bjk", np.arange(8.0).reshape(2, 4), x),
        lambda x: jnp.einsum("bik,ik->b", x, np.arange(24.0).reshape(4, 6)),
        lambda x: jnp.einsum("bi,bk->bik", x[:, 0], x[:, 1]),
        lambda x: x[:, 0, :0] @ np.ones((0, 2)),
    ),
    "calls and constants": each(
        jax.checkpoint(jnp.sin),
        jax.jit(lambda x: (jnp.sort(x), 2 * x)[1]),
        lambda x: x @ jax.random.normal(jax.random.key(0), (6, 2)),
        lambda x: lax.platform_dependent(x, cpu=jnp.cos, default=jnp.cos),
        lambda x: lax.scan(lambda c, y: (c * y, c), x[:, 0], x.swapaxes(0, 1), reverse=True)[1][1],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_primitives_match_jax(case):
    compare(CASES[case], (4, 6))


PICTURE = (7, 6, 4)
LAYERS = {
    "dense on a picture": (nn.Dense(3), PICTURE),
    "conv": (nn.Conv(3, (3, 2), strides=(2, 1), kernel_dilation=(1, 2)), PICTURE),
    "circular conv": (nn.Conv(3, (3, 3), padding="CIRCULAR"), PICTURE),
    "depthwise conv": (nn.Conv(4, (3, 3), feature_group_count=4), PICTURE),
    "grouped conv": (nn.Conv(6, (3, 3), feature_group_count=2), PICTURE),
    "transposed conv": (nn.ConvTranspose(2, (3, 3), strides=(2, 2)), PICTURE),
    "causal conv": (nn.Conv(3, (3,), padding="CAUSAL"), (5, 2)),
    "layer norm": (nn.Sequential([nn.Conv(4, (1, 1)), nn.LayerNorm(), nn.RMSNorm()]), PICTURE),
    "group norm": (
        nn.Sequential([nn.Conv(4, (1, 1)), nn.GroupNorm(2), nn.InstanceNorm()]),
        PICTURE,
    ),
    "batch norm": (nn.BatchNorm(use_running_average=True), PICTURE),
    "prelu": (nn.Sequential([nn.PReLU(), nn.Dropout(0.5, deterministic=True)]), (5,)),
    "attention": (nn.MultiHeadDotProductAttention(2, qkv_features=6), (5, 4)),
    "recurrence": (nn.RNN(nn.GRUCell(3)), (4, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_flax_layers_match_jax_and_suit_unity(name):
    layer, shape = LAYERS[name]
    assert suits_unity(compare(with_weights(layer, shape), shape))


def test_embedding():
    embed = with_weights(nn.Embed(5, 3), (4,), lambda x: jnp.abs(whole(x)) % 5)
    assert suits_unity(compare(embed, (4,)))


def test_pools():
    pools = each(
        lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"),
        lambda x: nn.max_pool(x[:, 0], (2,)),
        lambda x: nn.pooling.min_pool(x, (1, 2), (1, 2)),
        lambda x: nn.avg_pool(x, (3, 2), (2, 2), "SAME"),
        lambda x: nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False),
    )
    assert suits_unity(compare(pools, PICTURE))


def test_frames_folded_into_the_batch():
    shape = (2, 5, 5, 1)
    compare(with_weights(nn.Conv(3, (3, 3)), shape), shape)


def test_common_layers_become_single_operators():
    layers = [nn.Dense(4), nn.relu, nn.Dense(4), nn.leaky_relu, nn.Dense(4), nn.elu, nn.softmax]
    model = compare(with_weights(nn.Sequential(layers), (3,)), (3,))
    assert operators(model) == ["Gemm", "Relu", "Gemm", "LeakyRelu", "Gemm", "Elu", "Softmax"]


STEPS = {
    "transpose": lambda xp, x, n: x.transpose(
        0, *(1 + np.random.default_rng(n).permutation(x.ndim - 1))
    ),
    "new axis": lambda xp, x, n: xp.expand_dims(x, 1 + n % x.ndim),
    "repeat": lambda xp, x, n: xp.broadcast_to(x[..., None], (*x.shape, 1 + n % 3)),
    "merge": lambda xp, x, n: x.reshape(*x.shape[: 1 + n % x.ndim], -1),
    "sum": lambda xp, x, n: x.sum(1 + n % (x.ndim - 1), keepdims=x.ndim == 2),
    "centre": lambda xp, x, n: x - x.max(1 + n % (x.ndim - 1), keepdims=True),
    "scale": lambda xp, x, n: x * np.linspace(0.5, 1, x.shape[-1], dtype=np.float32),
    "join": lambda xp, x, n: xp.concatenate([x, xp.ones_like(x)], 1 + n % (x.ndim - 1)),
    "reverse": lambda xp, x, n: xp.flip(x, 1 + n % (x.ndim - 1)),
    "dense": lambda xp, x, n: x @ np.tri(x.shape[-1], 1 + n % 3, dtype=np.float32),
}


@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=4),
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 11)), min_size=3, max_size=8),
)
def test_any_chain_of_layout_changes_matches_numpy(shape, steps):
    def chain(xp, x):
        for name, number in steps:
            x = STEPS[name](xp, x, number)
        return x

    compare(lambda x: chain(jnp, x), tuple(shape), lambda x: chain(np, x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.sort(x) + 1, r"'sort'.*test_lowering\.py:\d+"),
        (lambda x: x - x.mean(0), "across the batch"),
        (lambda x: x - x[0], "across the batch"),
        (lambda x: x / x.shape[0], "across the batch"),
        (lambda x: whole(x) & 3, "'and' on the bits"),
        (lambda x: x.astype(jnp.bfloat16), "bfloat16.*precision"),
        (lambda x: x if x.shape[0] > 4 else -x, "batch of any size"),
        (lambda x: jnp.stack([x[i] for i in range(x.shape[0])]), "batch of any size"),
    ],
)
def test_what_cannot_be_lowered_is_named(function, message):
    with pytest.raises(MatineeError, match=message):
        lowered(function, (3,))

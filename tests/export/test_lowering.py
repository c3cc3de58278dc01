"""Primitives and Flax layers, lowered and run in ONNX Runtime against JAX."""

import copy
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from matinee.export.lowering import Port, lower
from matinee.export.operators import operator_faults
from matinee.export.portable import portable
from matinee.export.runtime import runner
from matinee.export.writer import write_model
from matinee.utils.errors import MatineeError

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


def lowered(function, shape):
    """The plain model, and the one for Unity."""
    inputs, outputs = lower(lambda inputs: {"y": function(inputs["x"])}, {"x": Port(shape)})
    return write_model(inputs, outputs), write_model(inputs, portable(outputs))


def compare(function, shape, reference=None):
    plain, model = lowered(function, shape)
    x = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32)
    expected = np.asarray((reference or jax.jit(function))(x), np.float32)
    for form in (plain, model, as_imported(model)):
        onnx.checker.check_model(form, full_check=True)
        run = runner(form)
        for rows in (3, 1):
            found = run({"x": x[:rows]})["y"]
            np.testing.assert_allclose(found, expected[:rows], 1e-4, 2e-5, strict=True)
    return model


def as_imported(model):
    """With the sides swapped that Barracuda swaps, and without a Cast that Sentis 1.2 drops."""
    model = copy.deepcopy(model)
    indices = {node.output[0] for node in model.graph.node if node.op_type == "ArgMax"}
    for node in model.graph.node:
        if node.op_type == "Cast" and node.input[0] in indices:
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
        for attribute in node.attribute:
            if attribute.name == "strides" or (
                attribute.name == "kernel_shape" and "Pool" in node.op_type
            ):
                attribute.ints.reverse()
    return model


def suits_unity(model):
    return operator_faults(model, None) == []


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
def test_primitives_match_jax_and_suit_unity(case):
    assert operator_faults(compare(CASES[case], (4, 6)), None) == []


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


def conv(x, size=(3, 3), strides=(1, 1), padding="SAME", filters=2, groups=1, dilation=None):
    kernel = np.random.default_rng(2).normal(size=(*size, x.shape[-1] // groups, filters))
    axes = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, np.float32(kernel), strides, padding, None, dilation, axes, groups
    )


def first(function):
    """For an input that holds its channels first, as Unity's images do."""
    return lambda x: function(jnp.moveaxis(x, 1, 3)).reshape(x.shape[0], -1)


def pooled_number(x):
    number = conv(x)[:, 0, 0] @ ROW[:2]
    return nn.max_pool(number[:, None, None], (2, 2), padding="SAME")


def by_its_transpose(x):
    square = x.reshape(-1, 4, 4)
    return square * square.swapaxes(1, 2)


TABLE = np.float32(np.random.default_rng(3).normal(size=(4, 6, 6)))
ROW, IMAGE, ROWS = TABLE[0, 0, :, None], (4, 7, 6), (4, 6)
# What an importer gets wrong in its plain form, with the words of the checker's refusal.
TRAPS = {
    "unequal window": (first(lambda x: nn.max_pool(x, (1, 2), (1, 2))), IMAGE, "MaxPool has ker"),
    "unequal pool strides": (
        first(lambda x: nn.avg_pool(x, (2, 2), (2, 1))),
        IMAGE,
        "Pool has str",
    ),
    "whole picture": (first(lambda x: nn.avg_pool(x, (7, 6))), IMAGE, "AveragePool has kernel"),
    "1-D pool": (lambda x: nn.max_pool(x, (3,), (2,), "SAME"), ROWS, "MaxPool has kernel"),
    "unequal strides": (first(lambda x: conv(x, strides=(2, 1))), IMAGE, "Conv has strides"),
    "1-D strides": (lambda x: conv(x[:, None], (1, 2), (1, 2)), ROWS, "Conv has strides"),
    "unequal dilations": (first(lambda x: conv(x, dilation=(1, 2))), IMAGE, "Conv has dilations"),
    "wide padding": (first(lambda x: conv(x, (5, 5))), (2, 3, 1), "Conv has padding wider"),
    "batched einsum": (lambda x: jnp.einsum("bik,bjk->bij", x, x), ROWS, "MatMul multiplies"),
    "weights per head": (lambda x: jnp.einsum("bhi,hij->bhj", x, TABLE), ROWS, "MatMul multiplies"),
    "tril": (jnp.tril, ROWS, "Where broadcasts its condition"),
    "mask per row": (lambda x: jnp.where(x[..., :1] > 0, x, 0), ROWS, "Where broadcasts"),
    "argmax with ties": (lambda x: jnp.floor(x).argmax(2) * 0.5, ROWS, "ArgMax feeds Cast"),
    "argmin": (lambda x: nn.one_hot(x.argmin(1), 4), ROWS, "ArgMax feeds Cast"),
    "reversal": (lambda x: x[:, ::-1], ROWS, "Gather does not pick"),
    "global average": (first(lambda x: x.mean((1, 2))), IMAGE, "ReduceSum covers several"),
    "offset pixels": (first(lambda x: conv(x - 0.5 + 1)), IMAGE, "merge Add and the next Conv"),
    "a value per column": (
        first(lambda x: conv(x, filters=6) + ROW),
        IMAGE,
        "Conv and the next Add",
    ),
    "scaled depthwise": (first(lambda x: conv(x, filters=4, groups=4) * 2), IMAGE, "Conv .* Mul"),
    "lowered product": (lambda x: x @ TABLE[0] - 1, ROWS, "merge MatMul .* Sub"),
    "doubled product": (lambda x: x @ TABLE[0] + x @ TABLE[0], ROWS, "merge MatMul .* Add"),
    "reflected offset": (lambda x: 1 - (x + TABLE[0, 0]), ROWS, "Sentis .* Add and the next Sub"),
    "shared reshape": (by_its_transpose, (16,), "merge Reshape and the next Transpose"),
    "flattened picture": (first(conv), IMAGE, "take a Transpose for a change"),
    "channel-last input": (lambda x: conv(x).sum(1), PICTURE, "take a Transpose for a change"),
    "vector as a picture": (lambda x: conv(x[..., None, None]).sum(1), (5,), "take a Reshape"),
    "number as a picture": (first(pooled_number), IMAGE, "take a Reshape"),
}


@pytest.mark.parametrize("name", TRAPS)
def test_what_an_importer_gets_wrong_is_refused_as_it_is_and_rewritten(name):
    function, shape, refusal = TRAPS[name]
    assert re.search(refusal, " ".join(operator_faults(lowered(function, shape)[0], None)))
    assert operator_faults(compare(function, shape), None) == []


SIDES = st.tuples(st.integers(1, 3), st.integers(1, 3))


@given(SIDES, SIDES, SIDES, SIDES, st.tuples(*[st.integers(0, 4)] * 4))
def test_any_window_matches_numpy_and_suits_unity(spare, size, strides, gaps, ends):
    spans = (np.array(size) - 1) * gaps + 1
    padding = np.reshape(ends, (2, 2))
    shape = (2, *np.maximum(spans - padding.sum(1) + spare - 1, 1).tolist())
    margins = padding.tolist()

    def layers(x):
        return (
            conv(x, size, strides, margins, dilation=gaps),
            nn.relu(nn.max_pool(x, size, strides, margins)),
            nn.avg_pool(x, size, strides, margins),
        )

    def by_hand(x):
        x = np.pad(np.moveaxis(x, 1, 3), [(0, 0), *margins, (0, 0)])
        wide, plain = (
            sliding_window_view(x, window, (1, 2))[:, :: strides[0], :: strides[1]]
            for window in (spans, size)
        )
        kernel = np.random.default_rng(2).normal(size=(*size, 2, 2))
        product = np.einsum("bhwcij,ijco->bhwo", wide[..., :: gaps[0], :: gaps[1]], kernel)
        results = product, plain.max((4, 5)).clip(0), plain.mean((4, 5))
        return np.concatenate([y.reshape(len(x), -1) for y in results], 1)

    function = first(each(*(lambda x, i=i: layers(x)[i] for i in range(3))))
    assert operator_faults(compare(function, shape, by_hand), None) == []


def test_frames_folded_into_the_batch():
    shape = (2, 5, 5, 1)
    assert not operator_faults(compare(with_weights(nn.Conv(3, (3, 3)), shape), shape), "sentis")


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

    model = compare(lambda x: chain(jnp, x), tuple(shape), lambda x: chain(np, x))
    assert [
        fault for fault in operator_faults(model, None) if not re.search(r"\d axes", fault)
    ] == []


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

"""The primitives behind dense, convolutional, pooling and embedding layers, and reductions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import nodes
from .nodes import Node, UnsupportedError, constant, is_batch, mixes_rows, resized
from .scalar_rules import add, clamp, differs, mul, sub
from .shape_rules import pad, unstack, window
from .tensors import (
    Layout,
    Tensor,
    batch_first,
    concatenate,
    cut,
    filled,
    reduce,
    reshape,
    take,
    transpose,
    view,
)


def dot(x: Tensor, y: Tensor, *, dimension_numbers: Any, **_: Any) -> Tensor:
    """The result has the paired axes, then the free axes of `x`, then those of `y`."""
    (x_sum, y_sum), (x_pair, y_pair) = dimension_numbers
    x_free = [axis for axis in range(len(x.shape)) if axis not in (*x_sum, *x_pair)]
    y_free = [axis for axis in range(len(y.shape)) if axis not in (*y_sum, *y_pair)]
    paired, shape = len(x_pair), x.sizes([*x_pair, *x_free]) + y.sizes(y_free)
    if any(map(is_batch, x.sizes(x_sum))) or sum(map(is_batch, shape)) > 1:
        raise mixes_rows()
    if 0 in x.shape:
        return filled(0, shape)
    if any(map(is_batch, y.sizes(y_free))):
        swapped = dot(y, x, dimension_numbers=((y_sum, x_sum), (y_pair, x_pair)))
        middle = paired + len(y_free)
        return transpose(
            swapped, [*range(paired), *range(middle, len(shape)), *range(paired, middle)]
        )

    # The batch leads, whether it is paired or free.
    rows, pairs = batch_first(x_free, x.shape), batch_first(x_pair, x.shape)
    lone = rows[:1] if not paired or any(map(is_batch, x.sizes(rows))) else []
    order = [*lone, *pairs, *rows[len(lone) :]]
    inner, columns = math.prod(x.sizes(x_sum)), math.prod(y.sizes(y_free))
    outer = x.sizes([*lone, *pairs])
    if len(outer) > 2:
        outer = (outer[0], math.prod(outer[1:]))
    height = math.prod(x.sizes(rows[len(lone) :]))
    left = nodes.reshape(x.whole([*order, *x_sum]), (*outer, height, inner))
    right = y.whole([*(y_pair[x_pair.index(axis)] for axis in pairs), *y_sum, *y_free])
    stack = (1, *outer[1:]) if lone else outer
    right = nodes.reshape(right, (*(stack if paired else ()), inner, columns))
    if len(rows) == 1 and not paired and right.value is not None:
        weights, bias = nodes.transpose(right, (1, 0)), constant(np.zeros(columns))
        inputs = nodes.reshape(left, (*outer, inner)), weights, bias
        product = Node("Gemm", inputs, (*outer, columns), {"transB": 1})
    else:
        product = Node("MatMul", (left, right), (*outer, height, columns))
    layout: list[Any] = [[*x_pair, *x_free].index(axis) for axis in order]
    layout += range(len(layout), len(shape))
    if len(layout) == 1:  # Barracuda takes the one axis of a vector for its channels
        return Tensor(nodes.reshape(product, (*shape, 1)), shape, (0, None))
    return Tensor(nodes.reshape(product, [shape[axis] for axis in layout]), shape, layout)


def _convolve(x: Tensor, kernel: Tensor, *, shape: Any, **p: Any) -> Tensor:
    x_axes, kernel_axes, result_axes = p["dimension_numbers"]
    padding, groups = p["padding"], p["feature_group_count"]
    if p["batch_group_count"] != 1 or any(map(is_batch, kernel.shape + x.sizes(x_axes[1:]))):
        raise UnsupportedError("with a kernel for each row of the batch")
    if set(p["lhs_dilation"]) != {1} or np.min(padding) < 0:
        gaps = [(*ends, step - 1) for ends, step in zip(padding, p["lhs_dilation"], strict=True)]
        by_axis = dict(zip(x_axes[2:], gaps, strict=True))
        config = [by_axis.get(axis, (0, 0, 0)) for axis in range(len(shape))]
        x, padding = pad(x, filled(0), padding_config=config), [(0, 0)] * len(gaps)
    attributes = _window(kernel.sizes(kernel_axes[2:]), p["window_strides"], padding)
    attributes["dilations"] = _planar(p["rhs_dilation"], 1)
    # Barracuda takes any grouped Conv for a depthwise one, so other groups become separate layers.
    is_depthwise = groups == x.shape[x_axes[1]] == shape[result_axes[1]]
    attributes["group"], count = (groups, 1) if is_depthwise else (1, groups)
    inputs, filters = x.shape[x_axes[1]] // count, shape[result_axes[1]] // count
    parts = []
    for group in range(count):
        operands = (
            cut(x, x_axes[1], group * inputs, inputs).whole(_picture(x_axes)),
            cut(kernel, kernel_axes[0], group * filters, filters).whole(_picture(kernel_axes)),
            constant(np.zeros(filters)),
        )
        part = resized(shape, result_axes[1], filters)
        parts.append(_layer("Conv", operands, attributes, part, _picture(result_axes)))
    return concatenate(parts, result_axes[1])


def _pool(op: str, x: Tensor, *, shape: Any, **p: Any) -> Tensor:
    sizes, strides, padding = p["window_dimensions"], p["window_strides"], p["padding"]
    if {*p["base_dilation"], *p["window_dilation"]} != {1}:
        raise UnsupportedError("with dilation")
    axes = batch_first(range(len(shape)), x.shape)
    still = [a for a in axes if (sizes[a], strides[a], *padding[a]) == (1, 1, 0, 0)]
    if still[:1] != axes[:1]:
        raise mixes_rows()
    channel = x.layout[1] if x.layout[1:] and x.layout[1] in still[1:] else [None, *still[1:]][-1]
    sides = [axis for axis in axes[1:] if axis != channel]
    # Barracuda's average leaves the padding out, and ONNX Runtime refuses a window full of it.
    fits = all(0 <= end < size for size, ends in zip(sizes, padding, strict=True) for end in ends)
    if op == "AveragePool" or not fits:
        fill = filled(0 if op == "AveragePool" else -np.inf)
        x = pad(x, fill, padding_config=[(*ends, 0) for ends in padding])
        padding = [(0, 0)] * len(shape)
    attributes = _window(
        *([values[axis] for axis in sides] for values in (sizes, strides, padding))
    )
    layout = _picture([axes[0], channel, *sides])
    result = _layer(op, (x.whole(layout),), attributes, shape, layout)
    return mul(result, math.prod(sizes)) if op == "AveragePool" else result


def _layer(op: str, inputs: Any, attributes: Any, shape: Any, layout: Layout) -> Tensor:
    return Tensor(Node(op, inputs, filled(0, shape).sizes(layout), attributes), shape, layout)


def _planar(values: Sequence[Any], neutral: Any) -> list[Any]:
    """A value per side of a picture. A sequence is a picture of height 1."""
    return [neutral] * (2 - len(values)) + list(values)


def _picture(axes: Layout) -> Layout:
    return [*axes[:2], *_planar(axes[2:], None)]


def _window(sizes: Any, strides: Any, padding: Any) -> dict[str, Any]:
    pads = np.transpose(_planar(padding, (0, 0))).ravel().tolist()
    return {"kernel_shape": _planar(sizes, 1), "strides": _planar(strides, 1), "pads": pads}


def _gather(x: Tensor, indices: Tensor, *, shape: Any, slice_sizes: Any, **p: Any) -> Tensor:
    """Slices where it can be. Indices that depend on the input pick by a one-hot product."""
    numbers, places = p["dimension_numbers"], indices.shape[:-1]
    columns = dict(zip(numbers.start_index_map, unstack(indices, axis=len(places)), strict=True))
    moving = [
        a for a, column in columns.items() if column.node.number is None and slice_sizes[a] == 1
    ]
    paired, pairs = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    if any(map(is_batch, x.sizes(moving))):
        raise mixes_rows()
    axes = range(len(x.shape))
    sizes = [x.shape[axis] if axis in (*moving, *paired) else slice_sizes[axis] for axis in axes]
    x = window(x, *(columns.get(axis, filled(0)) for axis in axes), slice_sizes=sizes)
    index = filled(0, places)
    for axis in moving:
        index = add(mul(index, sizes[axis]), clamp(0, columns[axis], sizes[axis] - 1))

    count, offsets = math.prod(x.sizes(moving)), [shape[axis] for axis in numbers.offset_dims]
    x = transpose(x, [*paired, *moving, *(a for a in axes if a not in (*paired, *moving))])
    table = reshape(x, (*x.shape[: len(paired)], count, *offsets))
    if index.value is not None and not paired:
        picked = reshape(take(table, 0, index.value.astype(int).ravel()), (*places, *offsets))
    else:
        options = view(constant(np.arange(count))).relabelled((*places, count), [len(places)])
        one_hot = sub(1, differs(reshape(index, (*places, 1)), options))
        contraction = ([len(places)], [len(paired)]), (pairs, range(len(paired)))
        picked = dot(one_hot, table, dimension_numbers=contraction)
    targets = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    order = [*pairs, *(axis for axis in range(len(places)) if axis not in pairs)]
    return picked.relabelled(shape, [*(targets[axis] for axis in order), *numbers.offset_dims])


def _cumulative_sum(x: Tensor, *, axis: int, reverse: bool, **_: Any) -> Tensor:
    if is_batch(x.shape[axis]):
        raise mixes_rows()
    ones = np.tri(x.shape[axis]) if reverse else np.tri(x.shape[axis]).T
    sums = dot(x, view(constant(ones)), dimension_numbers=(([axis], [0]), ((), ())))
    return sums.relabelled(x.shape, [*(a for a in range(len(x.shape)) if a != axis), axis])


def _reduce(op: str, empty: float, x: Tensor, *, axes: Any, shape: Any, **_: Any) -> Tensor:
    return filled(empty, shape) if 0 in x.shape else reduce(op, x, axes)


RULES: dict[str, Callable[..., Any]] = {
    "argmax": lambda x, axes, **_: reduce("ArgMax", x, axes),
    "argmin": lambda x, axes, **_: reduce("ArgMax", mul(x, -1), axes),
    "conv_general_dilated": _convolve,
    "cumsum": _cumulative_sum,
    "dot_general": dot,
    "gather": _gather,
    "reduce_and": functools.partial(_reduce, "ReduceMin", 1),
    "reduce_max": functools.partial(_reduce, "ReduceMax", -np.inf),
    "reduce_min": functools.partial(_reduce, "ReduceMin", np.inf),
    "reduce_or": functools.partial(_reduce, "ReduceMax", 0),
    "reduce_prod": functools.partial(_reduce, "ReduceProd", 1),
    "reduce_sum": functools.partial(_reduce, "ReduceSum", 0),
    "reduce_window_max": functools.partial(_pool, "MaxPool"),
    "reduce_window_min": lambda x, **p: mul(_pool("MaxPool", mul(x, -1), **p), -1),
    "reduce_window_sum": functools.partial(_pool, "AveragePool"),
}

"""A graph rewritten, to the same effect, in the forms that all of Unity's importers get right."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from . import nodes
from .fusion import fused
from .graphs import in_order, rewritten
from .misreadings import TO_CHANNELS_LAST, fragile_links, mistaken_layouts
from .nodes import FLOAT, Dims, Node, arithmetic, cast, constant, resized
from .operators import POOLS, REDUCTIONS, is_square, overhangs
from .shape_rules import pad
from .tensors import filled, view


def portable(outputs: Mapping[str, Node]) -> dict[str, Node]:
    """What has no such form stays as it is, for the checker to refuse."""
    outputs = rewritten(outputs, lambda x, _: _RULES[x.op](x) if x.op in _RULES else x)
    mistaken = {node.key for node in mistaken_layouts(in_order(outputs.values()))}
    outputs = rewritten(outputs, lambda x, key: _in_two_steps(x) if key in mistaken else x)
    fragile = {
        (link.user.key, place)
        for link in fragile_links(in_order(outputs.values()))
        for place, source in enumerate(link.user.inputs)
        if source.key == link.source.key
    }

    def separated(node: Node, key: bytes) -> Node:
        inputs = [_fenced(x) if (key, i) in fragile else x for i, x in enumerate(node.inputs)]
        return replace(node, inputs=tuple(inputs)) if inputs else node

    return rewritten(outputs, separated)


def _fenced(x: Node) -> Node:
    """The same numbers, from an operator that no importer removes or merges."""
    return arithmetic("Max", x, x)


def _reduced(op: str, x: Node, axis: int) -> Node:
    return Node(op, (x,), resized(x.shape, axis, 1), {"axes": [axis], "keepdims": 1})


def _convolution(node: Node) -> Node:
    if len(node.shape) != 4 or node.inputs[1].value is None:
        return node
    if not is_square(node, "dilations"):
        node = _undilated(node)
    (x, *weights), old = node.inputs, node.attributes
    # The longest stride, the same on both sides, that visits every place that is wanted.
    wanted = list(zip(old["strides"], node.shape[2:], strict=True))
    step = math.gcd(*(stride for stride, size in wanted if size > 1)) or max(old["strides"])
    spans = (np.array(old["kernel_shape"]) - 1) * old["dilations"] + 1
    room = np.reshape(old["pads"], (2, 2)).sum(0) + x.shape[2:] - spans
    shape = nodes.dims((*node.shape[:2], *(room // step + 1)))
    node = Node("Conv", node.inputs, shape, old | {"strides": [step, step]})
    if overhangs(node):
        top, left, bottom, right = old["pads"]
        x = pad(view(x), filled(0), padding_config=[*[(0, 0, 0)] * 3, (left, right, 0)]).whole()
        node = Node("Conv", (x, *weights), shape, node.attributes | {"pads": [top, 0, bottom, 0]})
    for axis, (stride, size) in enumerate(wanted, 2):
        node = nodes.take(node, axis, np.arange(size) * (stride // step))
    return node


def _undilated(node: Node) -> Node:
    (x, kernel, bias), gaps = node.inputs, node.attributes["dilations"]
    spans = ((np.array(kernel.shape[2:]) - 1) * gaps + 1).tolist()
    spread = np.zeros((*kernel.shape[:2], *spans))
    spread[..., :: gaps[0], :: gaps[1]] = kernel.value
    attributes = node.attributes | {"kernel_shape": spans, "dilations": [1, 1]}
    return Node("Conv", (x, constant(spread), bias), node.shape, attributes)


def _pool(node: Node) -> Node:
    """One side at a time, from shifted copies. An average comes without padding."""
    if len(node.shape) == 4 and is_square(node, "kernel_shape", "strides"):
        return node
    x, is_max = node.inputs[0], node.op == "MaxPool"
    sizes, strides, pads = (node.attributes[name] for name in ("kernel_shape", "strides", "pads"))
    for axis, (size, stride, before) in enumerate(zip(sizes, strides, pads, strict=False), 2):
        starts = np.arange(node.shape[axis]) * stride - before
        if size == x.shape[axis] > 1 and starts.tolist() == [0]:
            x = _reduced("ReduceMax" if is_max else "ReduceSum", x, axis)
        else:  # the edge stands in for the padding, as it is in the same window
            places = np.clip(starts + np.arange(size)[:, None], 0, x.shape[axis] - 1)
            copies = [nodes.take(x, axis, indices) for indices in places]
            x = functools.reduce(functools.partial(arithmetic, "Max" if is_max else "Add"), copies)
    return x if is_max else arithmetic("Div", x, constant(math.prod(sizes)))


def _product(node: Node) -> Node:
    """Stacks of matrices get four axes each, since Barracuda 2.0 mixes up three."""
    if len(node.inputs[1].shape) == 2:
        return node
    stack = (*node.shape[:-2], 1)[:2]
    operands = []
    for x in node.inputs:
        x = nodes.reshape(x, (*(*x.shape[:-2], 1)[:2], *x.shape[-2:]))
        operands.append(nodes.expand(x, (*stack, *x.shape[2:])))
    return nodes.reshape(Node("MatMul", tuple(operands), (*stack, *node.shape[-2:])), node.shape)


def _gather(node: Node) -> Node:
    """Barracuda 2.0 mixes up three axes here too."""
    if len(node.shape) != 3:
        return node
    x, indices = node.inputs
    inputs = nodes.reshape(x, (*x.shape, 1)), indices
    return nodes.reshape(Node("Gather", inputs, (*node.shape, 1), node.attributes), node.shape)


def _choice(node: Node) -> Node:
    """Barracuda 2.0 gives the result the shape of the condition."""
    condition = cast(nodes.expand(cast(node.inputs[0], FLOAT), node.shape), bool)
    return replace(node, inputs=(condition, *node.inputs[1:]))


def _reduction(node: Node) -> Node:
    one_axis = functools.partial(_reduced, node.op)
    return functools.reduce(one_axis, node.attributes["axes"], node.inputs[0])


def _index(node: Node) -> Node:
    """An ArgMax that is computed with, as the count of the places before the first maximum."""
    if node.inputs[0].op != "ArgMax":
        return node
    x, axis = node.inputs[0].inputs[0], node.inputs[0].attributes["axis"]
    size = x.shape[axis]
    places = np.arange(size).reshape(resized((1,) * len(x.shape), axis, size))
    penalty = fused("Mul", fused("Less", x, _reduced("ReduceMax", x, axis)), constant(size))
    return _reduced("ReduceMin", arithmetic("Add", penalty, constant(places)), axis)


def _in_two_steps(node: Node) -> Node:
    """A Transpose or Reshape, by steps that do not look like a move of the channels."""
    x = node.inputs[0]
    if node.op == "Transpose":
        first, second = (1, 2) if tuple(node.attributes["perm"]) == TO_CHANNELS_LAST else (2, 1)
        return _swapped(_fenced(_swapped(x, first, first + 1)), second, second + 1)
    rows, sizes = node.shape[0], node.shape[1:]
    flat = nodes.reshape(x, (rows, count := math.prod(sizes)))
    if count == 1:
        return nodes.take(_unflattened(nodes.concat([flat, flat], 1), (2, 1, 1)), 1, np.arange(1))
    if count in sizes[1:]:
        return _swapped(_unflattened(flat, (count, 1, 1)), 1, 1 + sizes.index(count))
    return _unflattened(flat, sizes)


# These two build what they say, where those of `nodes` would look for a shorter way.
def _swapped(x: Node, a: int, b: int) -> Node:
    order = [{a: b, b: a}.get(axis, axis) for axis in range(4)]
    return Node("Transpose", (x,), tuple(x.shape[axis] for axis in order), {"perm": order})


def _unflattened(x: Node, sizes: Dims) -> Node:
    return Node("Reshape", (x, constant([-1, *sizes], np.int64)), (x.shape[0], *sizes))


_RULES: dict[str, Callable[[Node], Node]] = {
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(REDUCTIONS, _reduction),
    "Cast": _index,
    "Conv": _convolution,
    "Gather": _gather,
    "MatMul": _product,
    "Reshape": lambda node: nodes.reshape(node.inputs[0], node.shape),
    "Where": _choice,
}

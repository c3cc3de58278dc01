"""Arithmetic in the short forms that Unity's own models use: Relu, Clip, Softmax, a bias."""

import math

import numpy as np

from .nodes import Node, arithmetic, cast, constant

_LARGEST = float(np.finfo(np.float32).max)
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "Max": -math.inf, "Min": math.inf}


def fused(op: str, *inputs: Node) -> Node:
    """As `arithmetic`, with truth values as 0 and 1. Uniform constants must come as scalars."""
    if op == "Less":
        return cast(arithmetic(op, *inputs), np.float32)
    if op == "IsNumber":  # only NaN is neither below 1 nor above 0
        sides = fused("Less", *inputs, constant(1)), fused("Less", constant(0), *inputs)
        return fused("Less", constant(0), fused("Add", *sides))
    if op == "Where":
        return _choice(*inputs)
    if len(inputs) == 1 or all(node.value is not None for node in inputs):
        return arithmetic(op, *inputs)
    x, y = inputs
    if op in ("Add", "Mul", "Max", "Min") and x.value is not None:
        x, y = y, x
    if y.number == _NEUTRAL[op]:
        return x
    if op in ("Max", "Min") and y.number is not None:
        return _bounded(op, x, y.number)
    if op == "Div" and y.number and x.op == "Mul" and x.inputs[1].number == y.number:
        return x.inputs[0]
    return (
        (op == "Add" and _biased(x, y)) or (op == "Div" and _softmax(x, y)) or arithmetic(op, x, y)
    )


def _bounded(op: str, x: Node, bound: float) -> Node:
    if op == "Max" and bound == 0:
        return Node("Relu", (x,), x.shape)
    low, high = (bound, _LARGEST) if op == "Max" else (-_LARGEST, bound)
    if x.op == "Clip":
        low, high = np.clip([x.attributes["min"], x.attributes["max"]], low, high).tolist()
        x = x.inputs[0]
    return Node("Clip", (x,), x.shape, {"min": low, "max": high})


def _biased(x: Node, y: Node) -> Node | None:
    if x.op not in ("Gemm", "Conv") or y.value is None or x.inputs[2].number != 0:
        return None
    if y.shape[1:2] != x.shape[1:2] or y.value.size != x.shape[1]:
        return None
    return Node(x.op, (*x.inputs[:2], constant(y.value.ravel())), x.shape, x.attributes)


def _softmax(top: Node, bottom: Node) -> Node | None:
    if top.op != "Exp" or top.inputs[0].op != "Sub":
        return None
    x, peak = top.inputs[0].inputs
    last = len(x.shape) - 1  # opset 9's Softmax also covers all axes after the one it is given

    def is_reduction(node: Node, op: str, of: Node) -> bool:
        return node.op == op and node.attributes["axes"] == [last] and node.inputs[0].key == of.key

    if is_reduction(peak, "ReduceMax", x) and is_reduction(bottom, "ReduceSum", top):
        return Node("Softmax", (x,), x.shape, {"axis": last})
    return None


def _choice(condition: Node, chosen: Node, otherwise: Node) -> Node:
    if condition.op == "Sub" and condition.inputs[0].number == 1:
        return _choice(condition.inputs[1], otherwise, chosen)
    is_scaled = otherwise.op == "Mul" and otherwise.inputs[0].key == chosen.key
    if (
        is_scaled
        and condition.op == "Mul"
        and condition.inputs[1].key == fused("IsNumber", chosen).key
    ):
        return _choice(condition.inputs[0], chosen, otherwise)  # NaN comes out on either side
    zero, x = constant(0), otherwise
    if condition.key == fused("Less", x, zero).key and chosen.op == "Mul":
        scaled, slope = chosen.inputs
        if scaled.key == x.key and slope.number is not None:
            return Node("LeakyRelu", (x,), x.shape, {"alpha": slope.number})
    test, x = cast(condition, bool), chosen
    if condition.key == fused("Less", zero, x).key:
        below = fused("Sub", fused("Exp", arithmetic("Where", test, zero, x)), constant(1))
        if otherwise.key == below.key:
            return Node("Elu", (x,), x.shape, {"alpha": 1.0})
    return arithmetic("Where", test, chosen, otherwise)

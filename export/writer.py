"""Nodes as an ONNX model."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..utils.errors import require
from . import nodes
from .graphs import in_order
from .nodes import BATCH, Node

OPSET, _IR_VERSION = 9, 4


def write_model(inputs: Mapping[str, Node], outputs: Mapping[str, Node]) -> Any:
    """The `onnx.ModelProto` of all that `outputs` need, with each computation in it once."""
    onnx = require("onnx", "onnx")
    helper, code = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype
    names = {node.key: name for name, node in inputs.items()}
    # Barracuda reads a constant output from the stored weights, so each has its own.
    fixed = {name: node.value for name, node in outputs.items() if node.value is not None}
    computed = {name: node for name, node in outputs.items() if name not in fixed}
    weights = [onnx.numpy_helper.from_array(value, name) for name, value in fixed.items()]
    wanted, steps = {node.key: name for name, node in computed.items()}, []

    def emit(roots: Iterable[Node]) -> None:
        for node in in_order(roots):
            if node.key in names:
                continue
            name = wanted.get(node.key, f"{node.op}_{len(names)}")
            if node.op == "BatchOfZeros":
                zeros = _batch_of_zeros(inputs.values())
                emit([zeros])
                name = names[zeros.key]
            elif node.value is not None:
                weights.append(onnx.numpy_helper.from_array(node.value, name))
            else:
                pairs = node.attributes.items()
                attributes = {k: code(v) if isinstance(v, np.dtype) else v for k, v in pairs}
                sources = [names[source.key] for source in node.inputs]
                steps.append(helper.make_node(node.op, sources, [name], name, **attributes))
            names[node.key] = name

    emit(computed.values())
    for name, node in computed.items():
        if names[node.key] != name:
            steps.append(helper.make_node("Identity", [names[node.key]], [name], name))

    def declare(ports: Mapping[str, Node]) -> list[Any]:
        return [
            helper.make_tensor_value_info(
                name, code(node.dtype), [str(n) if nodes.is_batch(n) else n for n in node.shape]
            )
            for name, node in ports.items()
        ]

    return helper.make_model(
        helper.make_graph(steps, "policy", declare(inputs), declare(outputs), weights),
        producer_name="matinee",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )


def _batch_of_zeros(inputs: Iterable[Node]) -> Node:
    """[B, 1], from the first number of an input: this tells the batch size with no Shape node."""
    x = min((node for node in inputs if 0 not in node.shape), key=lambda node: len(node.shape))
    x = nodes.cast(x, np.float32)
    for axis in range(1, len(x.shape)):
        x = nodes.take(x, axis, np.arange(1))
    return nodes.arithmetic("Mul", nodes.reshape(x, (BATCH, 1)), nodes.constant(0))

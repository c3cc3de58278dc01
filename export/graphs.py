"""Whole graphs of nodes: in order, rewritten, and read back from a model."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..utils.errors import MatineeError, require
from .nodes import BATCH, Node, constant


def in_order(roots: Iterable[Node]) -> list[Node]:
    """Each computation once, after its inputs. Graphs are too deep for recursion."""
    pending = list(roots)[::-1]
    done: dict[bytes, Node] = {}
    while pending:
        if missing := [node for node in pending[-1].inputs if node.key not in done]:
            pending += missing[::-1]
        else:
            node = pending.pop()
            done.setdefault(node.key, node)
    return list(done.values())


def rewritten(outputs: Mapping[str, Node], rule: Callable[[Node, bytes], Node]) -> dict[str, Node]:
    """`rule` takes each node, with its inputs rewritten already, and the key that it had."""
    new: dict[bytes, Node] = {}
    for old in in_order(outputs.values()):
        inputs = tuple(new[node.key] for node in old.inputs)
        node = dataclasses.replace(old, inputs=inputs) if inputs else old
        new[old.key] = rule(node, old.key)
    return {name: new[node.key] for name, node in outputs.items()}


def stored_values(graph: Any) -> dict[str, np.ndarray]:
    """The tensors that can be read without running the graph."""
    to_array = require("onnx", "onnx").numpy_helper.to_array
    values = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            values[node.output[0]] = to_array(node.attribute[0].t)
        elif node.op_type == "Identity" and node.input[0] in values:
            values[node.output[0]] = values[node.input[0]]
    return values


def read_nodes(model: Any) -> list[Node]:
    """The nodes of anyone's model, in order. A shape that cannot be inferred is left empty."""
    onnx = require("onnx", "onnx")
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except onnx.shape_inference.InferenceError as error:
        raise MatineeError(f"The model's shapes contradict each other: {error}") from error
    shapes = {
        port.name: tuple(dim.dim_value or BATCH for dim in port.type.tensor_type.shape.dim)
        for port in (*graph.input, *graph.output, *graph.value_info)
    }
    known = {name: constant(x, x.dtype) for name, x in stored_values(graph).items()}

    def source(name: str) -> Node:
        return known.get(name) or Node("Input", (), shapes.get(name, ()), {"name": name})

    for step in graph.node:
        inputs = tuple(source(name) for name in step.input if name)
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in step.attribute}
        for name in step.output:
            known.setdefault(name, Node(step.op_type, inputs, shapes.get(name, ()), attributes))
    return in_order(known.values())

"""The operators that Unity's engines import, and the forms in which they are known to be right."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..envs.unity.versions import Engine
from ..utils.errors import require
from .graphs import read_nodes
from .misreadings import fragile_links, mistaken_layouts
from .nodes import Node
from .tensors import MOST_AXES

_OPSETS = range(7, 16)
_MOST_SENTIS_AXES = 8
_FUNCTIONS = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Floor Identity Log Neg Reciprocal Relu
    Sigmoid Sign Sin Sinh Sqrt Tan Tanh
"""
_BROADCASTING = ("Add", "Div", "Greater", "Less", "Max", "Min", "Mul", "Pow", "Sub", "Where")
REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
POOLS = ("AveragePool", "MaxPool")
_WINDOW = {"auto_pad": b"NOTSET", "kernel_shape": ..., "pads": ..., "strides": ...}
# All that Barracuda may be given: each attribute with its one value, or ... for any.
_BARRACUDA: dict[str, dict[str, Any]] = {
    **{op: {} for op in (*_FUNCTIONS.split(), *_BROADCASTING, "MatMul", "Reshape")},
    **{op: {"axes": ..., "keepdims": ...} for op in REDUCTIONS},
    **{op: {"alpha": ...} for op in ("Elu", "LeakyRelu")},
    **{op: {"axes": ...} for op in ("Squeeze", "Unsqueeze")},
    **{op: {"axis": ...} for op in ("Concat", "Gather", "Softmax")},
    "ArgMax": {"axis": ..., "keepdims": ..., "select_last_index": 0},
    "AveragePool": {**_WINDOW, "ceil_mode": 0, "count_include_pad": 0},
    "Cast": {"to": ...},
    "Clip": {"min": ..., "max": ...},
    "Conv": {**_WINDOW, "dilations": ..., "group": ...},
    "Flatten": {"axis": 1},
    "Gemm": {"alpha": 1, "beta": 1, "transA": 0, "transB": ...},
    "LSTM": {"hidden_size": ...},
    "MaxPool": {**_WINDOW, "ceil_mode": 0, "dilations": 1},
    "Multinomial": {"dtype": ..., "sample_size": ..., "seed": ...},
    "RandomNormalLike": {"dtype": ..., "mean": ..., "scale": ..., "seed": ...},
    "Slice": {"axes": ..., "starts": ..., "ends": ...},
    "Split": {"axis": ..., "split": ...},
    "Transpose": {"perm": ...},
}
# Barracuda imports these too, but only in some forms, which have not been established.
_SENTIS_ONLY = """
    And ArgMin BatchNormalization ConstantOfShape ConvTranspose DepthToSpace Dropout Equal Expand
    GlobalAveragePool GlobalMaxPool InstanceNormalization LRN LessOrEqual LogSoftmax Mean
    NonMaxSuppression NonZero Not OneHot Or PRelu Pad RandomNormal RandomUniform RandomUniformLike
    Range Resize Round Selu Softplus SpaceToDepth Sum Tile TopK Upsample Xor
"""
_STATED = {"Softmax": "axis", "Split": "split", "Transpose": "perm"}
_CONSTANT_AFTER_FIRST = ("Clip", "Conv", "Gemm", "Reshape")


def operator_faults(model: Any, engine: Engine | None) -> list[str]:
    """What `engine`, or either engine, is not known to compute as ONNX says."""
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if opset not in _OPSETS:
        return [f"The opset is {opset}, not {_OPSETS[0]} to {_OPSETS[-1]}."]
    if faults := list(dict.fromkeys(_unreadable(model, opset, engine))):
        return faults
    graph = read_nodes(model)
    steps = [node for node in graph if node.inputs]
    faults += (fault for node in steps for fault in _common_faults(node))
    if engine != "sentis":
        faults += (
            f"One {node.op} {form}, which only the engine 'sentis' is known to get right."
            for node in steps
            for form in _unknown_to_barracuda(node)
        )
        faults += (
            f"Barracuda would take a {node.op} for a change to channel-last images, and drop it."
            for node in mistaken_layouts(graph)
        )
    if engine != "barracuda":
        faults += _index_faults(graph)
    faults += (
        f"{link.engine.title()} would wrongly merge {link.source.op} and the next {link.user.op}."
        for link in fragile_links(graph)
        if engine in (None, link.engine)
    )
    return list(dict.fromkeys(faults))


def overhangs(conv: Node) -> bool:
    """Whether a column of the kernel lies further out in the padding than Barracuda allows for."""
    (x, kernel), attributes = conv.inputs[:2], conv.attributes
    left = attributes.get("pads", [0, 0])[1]
    stride, gap = (attributes.get(name, [1])[-1] for name in ("strides", "dilations"))
    right = (kernel.shape[3] - 1) * gap - left
    return right > x.shape[3] or left > (conv.shape[3] - 1) * stride + (stride == 1)


def is_square(node: Node, *names: str) -> bool:
    """Whether these attributes are the same along all sides of a picture."""
    return all(len(set(node.attributes.get(name, [1]))) == 1 for name in names)


def _unreadable(model: Any, opset: int, engine: Engine | None) -> Iterator[str]:
    known = {"Constant", *_BARRACUDA, *(_SENTIS_ONLY.split() if engine == "sentis" else ())}
    definitions = require("onnx", "onnx").defs
    for step in model.graph.node:
        op = step.op_type
        if op not in known or step.domain not in ("", "ai.onnx") or not definitions.has(op, opset):
            yield f"The operator {op} is not known to work in {engine or 'both engines'}."
        elif len(step.input) < definitions.get_schema(op, opset).min_input:
            yield f"A {op} lacks an input."


def _common_faults(node: Node) -> Iterator[str]:
    op, rank = node.op, len(node.shape)
    if op in _STATED and _STATED[op] not in node.attributes:
        yield f"A {op} does not state its {_STATED[op]}."
    elif op == "Softmax" and node.attributes["axis"] not in (-1, rank - 1):
        yield "A Softmax is not along the last axis, and the engines differ on what that means."
    if op in _CONSTANT_AFTER_FIRST and any(x.value is None for x in node.inputs[1:]):
        yield f"A {op} has computed parameters, but they must be constants."
    elif op == "Reshape" and node.inputs[0].value is None:
        target = node.inputs[-1].value.tolist()
        if target[:1] != [-1] or -1 in target[1:]:
            yield f"A Reshape has the target {target}, but the batch must be first, its only -1."
    if rank > {"Conv": 5, **dict.fromkeys(POOLS, 4)}.get(op, _MOST_SENTIS_AXES):
        yield f"A {op} has {rank} axes, which is too many for any of Unity's engines."


def _unknown_to_barracuda(node: Node) -> Iterator[str]:
    op, attributes, rank = node.op, node.attributes, len(node.shape)
    for name, value in attributes.items():
        allowed = _BARRACUDA[op].get(name)
        if allowed is not ... and np.any(np.asarray(value) != allowed):
            yield f"has {name}={value}"
    if rank > MOST_AXES:
        yield f"has {rank} axes"
    elif op in ("Conv", *POOLS):
        yield from _unknown_windows(node)
    elif op in _BROADCASTING:
        # It keeps each rank's axes in different places, and moves only those of constants.
        most = max(len(x.shape) for x in node.inputs)
        if any(len(x.shape) != most for x in node.inputs if x.value is None):
            yield "broadcasts between ranks"
        elif op == "Where" and node.inputs[0].shape != node.shape:
            yield "broadcasts its condition"
    elif op == "MatMul":
        left, right = (x.shape for x in node.inputs)
        is_stack = len(left) == len(right) == 4 and left[:2] == right[:2]
        if not is_stack and (len(left), len(right)) not in ((2, 2), (3, 2)):
            yield f"multiplies the shapes {left} and {right}"
    elif op == "Gather":
        indices = node.inputs[1].value
        if rank not in (2, 4) or indices is None or indices.ndim != 1 or np.any(indices < 0):
            yield "does not pick fixed places from two or four axes"
    elif op != "Slice" and len(attributes.get("axes", [0])) != 1:
        yield "covers several axes"
    elif op in REDUCTIONS and "axes" not in attributes:
        yield "does not state its axes"


def _unknown_windows(node: Node) -> Iterator[str]:
    if any(len(x.shape) != 4 for x in (node, *node.inputs[:2])):
        yield "is not two-dimensional"
        return
    # It reads strides, and a pool's window, as width and then height.
    for name in ("strides", "dilations" if node.op == "Conv" else "kernel_shape"):
        if not is_square(node, name):
            yield f"has {name}={node.attributes[name]}"
    if node.op == "Conv" and node.inputs[1].value is not None:
        if (groups := node.attributes.get("group", 1)) != 1 and not (
            groups == node.shape[1] == node.inputs[0].shape[1]
        ):
            yield f"has {groups} groups and is not depthwise"
        if overhangs(node):
            yield "has padding wider than its picture"


def _index_faults(graph: list[Node]) -> Iterator[str]:
    """Sentis 1.2 infers that an ArgMax gives floats, and so drops the Cast that makes them."""
    indices = set()
    for node in graph:
        is_fed = any(x.key in indices for x in node.inputs)
        if is_fed and node.op not in ("Concat", "Identity"):
            yield f"An ArgMax feeds {node.op}, but in Sentis 1.2 it can only be an output."
        elif is_fed or node.op in ("ArgMax", "ArgMin"):
            indices.add(node.key)

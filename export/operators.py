"""The operators that Unity's engines import, and their limits."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..envs.unity.versions import Engine
from ..utils.errors import require
from .tensors import MOST_AXES

# In every importer from Barracuda 2.0 to Inference Engine 2.4. So is Shape, but Barracuda fails on
# the targets of Reshape that are computed from it.
_IMPORTED = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast
    Ceil Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh DepthToSpace Div Dropout
    Elu Equal Exp Expand Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool Greater Identity
    InstanceNormalization LRN LSTM LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max MaxPool Mean
    Min Mul Multinomial Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow RandomNormal
    RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum Relu Reshape Resize Round Selu Shape Sigmoid Sign Sin Sinh Slice Softmax
    Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh Tile TopK Transpose Unsqueeze Upsample
    Where Xor
"""
_ALLOWED = frozenset(_IMPORTED.split()) - {"Shape"}
_OPSETS = range(7, 16)
# Barracuda's limits: attributes that may have one value only, and attributes that must be stated.
_FIXED: dict[str, dict[str, Any]] = {
    "ArgMax": {"select_last_index": 0},
    "Flatten": {"axis": 1},
    "Gemm": {"alpha": 1, "beta": 1},
    "MaxPool": {"ceil_mode": 0, "dilations": 1},
}
_STATED = {"Softmax": "axis", "Split": "split"}
_CONSTANT_AFTER_FIRST = ("Clip", "Conv", "Gemm", "Reshape")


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


def operator_faults(model: Any, stored: dict[str, Any], engine: Engine | None) -> list[str]:
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    faults = (
        [] if opset in _OPSETS else [f"The opset is {opset}, not {_OPSETS[0]} to {_OPSETS[-1]}."]
    )
    for node in model.graph.node:
        faults += _node_faults(node, stored, engine)
    return list(dict.fromkeys(faults))


def _node_faults(node: Any, stored: dict[str, Any], engine: Engine | None) -> Iterator[str]:
    op, read = node.op_type, require("onnx", "onnx").helper.get_attribute_value
    attributes = {attribute.name: read(attribute) for attribute in node.attribute}
    if op not in _ALLOWED or node.domain not in ("", "ai.onnx"):
        yield f"The operator {op} does not work in all of Unity's engines."
    for name, value in _FIXED.get(op, {}).items():
        if np.any(np.asarray(attributes.get(name, value)) != value):
            yield f"A {op} has {name}={attributes[name]}, but Barracuda takes only {value}."
    if op in _STATED and _STATED[op] not in attributes:
        yield f"A {op} does not state its {_STATED[op]}."
    if op in _CONSTANT_AFTER_FIRST and any(name and name not in stored for name in node.input[1:]):
        yield f"A {op} has computed parameters, but they must be constants."
    elif op == "Reshape" and node.input[0] not in stored:
        target = stored[node.input[1]].tolist()
        if target[:1] != [-1] or -1 in target[1:]:
            yield f"A Reshape has the target {target}, but the batch must be first, its only -1."
        if len(target) > MOST_AXES and engine != "sentis":
            yield f"A tensor has {len(target)} axes, which only the engine 'sentis' handles well."

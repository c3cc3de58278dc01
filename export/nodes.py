"""ONNX operators as an immutable graph, at opset 9. It is float32 but for the input of a Cast."""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

(BATCH,) = jax.export.symbolic_shape("batch")
type Dims = tuple[Any, ...]  # whole numbers, or multiples of BATCH
FLOAT = np.dtype("float32")

# The NumPy twin of each elementwise operator, which works it out where its inputs are constants.
_TWINS: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op.lower()) for op in "Abs Ceil Exp Floor Log Sign Sqrt Where".split()},  # noqa: SIM905
    **{op: getattr(np, op.lower()) for op in ("Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh")},
    **{
        op: getattr(np, f"arc{op[1:]}")
        for op in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh")
    },
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Max": np.maximum,
    "Min": np.minimum,
    "Less": np.less,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


class UnsupportedError(Exception):
    """A computation that has no ONNX form here. Its text completes "The policy uses X ..."."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operator's one result. "Input", "Constant" and "BatchOfZeros" start the graph."""

    op: str
    inputs: tuple[Node, ...]
    shape: Dims
    attributes: dict[str, Any] = field(default_factory=dict)
    dtype: np.dtype = FLOAT
    value: Any = None  # of a constant
    key: bytes = field(init=False)  # equal for nodes that compute the same in the same way

    def __post_init__(self) -> None:
        digest = hashlib.sha256(repr((self.op, self.shape, self.attributes, self.dtype)).encode())
        digest.update(b"".join(node.key for node in self.inputs))
        if self.value is not None:
            digest.update(self.value.tobytes())
        object.__setattr__(self, "key", digest.digest())

    @functools.cached_property
    def number(self) -> float | None:
        """The one value that fills a constant."""
        if self.value is None or not self.value.size or np.any(self.value != self.value.flat[0]):
            return None
        return float(self.value.flat[0])


def is_batch(size: Any) -> bool:
    return jax.export.is_symbolic_dim(size)


def dims(shape: Sequence[Any]) -> Dims:
    return tuple(size if is_batch(size) else int(size) for size in shape)


def constant(value: Any, dtype: Any = FLOAT) -> Node:
    array = np.asarray(value).astype(dtype, copy=False)
    return Node("Constant", (), array.shape, dtype=array.dtype, value=array)


def arithmetic(op: str, *inputs: Node) -> Node:
    """An elementwise operator on scalars, and on inputs of one rank that broadcast."""
    dtype = np.dtype(bool) if op == "Less" else FLOAT
    if all(node.value is not None for node in inputs):
        with np.errstate(all="ignore"):
            return constant(_TWINS[op](*(node.value for node in inputs)), dtype)
    sizes = zip(*(node.shape for node in inputs if node.shape), strict=True)
    shape = tuple(next((size for size in axis if size != 1), 1) for axis in sizes)
    return Node(op, inputs, shape, dtype=dtype)


def cast(x: Node, dtype: Any) -> Node:
    """Only for values that both types hold exactly, because Barracuda's Cast does nothing."""
    if x.dtype == dtype:
        return x
    if x.value is not None:
        return constant(x.value, dtype)
    parts = x.inputs if x.op == "Concat" else (x,)
    if all(part.op == "Cast" and part.inputs[0].dtype == dtype for part in parts):
        originals = [part.inputs[0] for part in parts]
        return concat(originals, x.attributes.get("axis", 0))
    return Node("Cast", (x,), x.shape, {"to": np.dtype(dtype)}, np.dtype(dtype))


def reshape(x: Node, shape: Sequence[Any]) -> Node:
    """With a constant target, in which -1 stands for the batch."""
    shape = dims(shape)
    if x.op == "Reshape":
        x = x.inputs[0]
    if x.shape == shape:
        return x
    if x.value is not None:
        return constant(x.value.reshape(shape))
    if sum(map(is_batch, shape)) > 1:
        raise mixes_rows()
    target = constant([-1 if is_batch(size) else size for size in shape], np.int64)
    return Node("Reshape", (x, target), shape)


def transpose(x: Node, order: Sequence[int]) -> Node:
    if x.op == "Transpose":
        x, order = x.inputs[0], [x.attributes["perm"][axis] for axis in order]
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if x.value is not None:
        return constant(x.value.transpose(order))
    return Node("Transpose", (x,), shape, {"perm": list(order)})


def concat(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    if all(part.value is not None for part in parts):
        return constant(np.concatenate([part.value for part in parts], axis))
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Node("Concat", tuple(parts), shape, {"axis": axis}, parts[0].dtype)


def take(x: Node, axis: int, indices: np.ndarray) -> Node:
    if x.value is not None:
        return constant(x.value.take(indices, axis))
    shape = resized(x.shape, axis, len(indices))
    if np.any(np.diff(indices) != 1):
        return Node("Gather", (x, constant(indices, np.int64)), shape, {"axis": axis})
    start, end = int(indices[0]), int(indices[-1]) + 1
    if shape == x.shape:
        return x
    if x.op == "Concat" and x.attributes["axis"] == axis:
        offset = 0
        for part in x.inputs:
            if offset <= start and end <= offset + part.shape[axis]:
                return take(part, axis, indices - offset)
            offset += part.shape[axis]
    return Node("Slice", (x,), shape, {"axes": [axis], "starts": [start], "ends": [end]})


def expand(x: Node, shape: Dims) -> Node:
    """Broadcast by adding zeros, which Barracuda handles better than Expand."""
    if x.shape == shape:
        return x
    wanted = [1 if have == size else size for have, size in zip(x.shape, shape, strict=True)]
    fixed = [1 if is_batch(size) else size for size in wanted]
    if math.prod(fixed) > 1:
        x = arithmetic("Add", x, constant(np.zeros(fixed)))
    for axis, size in enumerate(wanted):
        if is_batch(size):
            if is_batch(size // BATCH) or size % BATCH != 0:
                raise mixes_rows()
            zeros = expand(Node("BatchOfZeros", (), (BATCH, 1)), dims((BATCH, size // BATCH)))
            x = arithmetic("Add", reshape(zeros, resized((1,) * len(shape), axis, size)), x)
    return x


def resized(shape: Sequence[Any], axis: int, size: Any) -> Dims:
    return (*shape[:axis], size, *shape[axis + 1 :])


def mixes_rows() -> UnsupportedError:
    return UnsupportedError("across the batch, but an action must depend on its own row alone")

"""JAX arrays as views of ONNX nodes.

Transposing, broadcasting and adding or dropping axes of size 1 only relabel a view. Data moves
when an operator needs a certain layout, so images stay channel-first from one Conv to the next.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import nodes
from .fusion import fused
from .nodes import Dims, Node, is_batch, mixes_rows, resized

# For each axis of a node, the array's axis that it holds, or None for a spare one of size 1.
type Layout = Sequence[int | None]
MOST_AXES = 4  # beyond which Barracuda is unreliable


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array of `shape`, which repeats along the axes that `layout` leaves out."""

    node: Node
    shape: Dims
    layout: Layout

    def __post_init__(self) -> None:
        pairs = zip(self.layout, self.node.shape, strict=True)
        object.__setattr__(self, "layout", tuple(None if n == 1 else axis for axis, n in pairs))
        object.__setattr__(self, "shape", nodes.dims(self.shape))

    @property
    def axes(self) -> list[int]:
        """The axes along which it may vary, as they are stored."""
        return [axis for axis in self.layout if axis is not None]

    @property
    def value(self) -> np.ndarray | None:
        """The numbers, if they are constant and the batch has no part in the shape."""
        if self.node.value is None or any(map(is_batch, self.shape)):
            return None
        return np.broadcast_to(self.arranged(range(len(self.shape))).value, self.shape)

    def sizes(self, layout: Layout) -> Dims:
        return tuple(1 if axis is None else self.shape[axis] for axis in layout)

    def arranged(self, layout: Layout) -> Node:
        """The node in `layout`, with the size 1 where the array repeats."""
        layout = [axis if axis in self.axes else None for axis in layout]
        node, spare = self.node, (i for i, axis in enumerate(self.layout) if axis is None)
        if len(layout) == len(self.layout):
            order = [next(spare) if axis is None else self.layout.index(axis) for axis in layout]
        else:
            order = [self.layout.index(axis) for axis in layout if axis is not None] + list(spare)
        return nodes.reshape(nodes.transpose(node, order), self.sizes(layout))

    def whole(self, layout: Layout | None = None) -> Node:
        """The node in `layout`, by default the array's own, at its full size."""
        layout = range(len(self.shape)) if layout is None else layout
        return nodes.expand(self.arranged(layout), self.sizes(layout))

    def relabelled(self, shape: Sequence[Any], moves: Any) -> Tensor:
        """The view of `shape` in which axis i has become `moves[i]`."""
        layout = [None if axis is None else moves[axis] for axis in self.layout]
        return Tensor(self.node, tuple(shape), layout)


def view(node: Node) -> Tensor:
    return Tensor(node, node.shape, range(len(node.shape)))


def filled(number: float, shape: Sequence[Any] = ()) -> Tensor:
    return Tensor(nodes.constant(number), tuple(shape), ())


def batch_first(axes: Iterable[int], shape: Dims) -> list[int]:
    return sorted(axes, key=lambda axis: not is_batch(shape[axis]))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.relabelled(x.sizes(order), {old: new for new, old in enumerate(order)})


def reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    shape = nodes.dims(shape)
    old, new = ([i for i, size in enumerate(s) if size != 1] for s in (x.shape, shape))
    if list(x.sizes(old)) == [shape[axis] for axis in new]:
        return x.relabelled(shape, dict(zip(old, new, strict=True)))
    before, after = (batch_first(range(len(s)), s) for s in (x.shape, shape))
    ends = [math.prod(s[: order[0]]) for s, order in ((x.shape, before), (shape, after))]
    if ends[0] != ends[1] or x.shape[before[0]] != shape[after[0]]:  # the batch cannot move aside
        before, after = sorted(before), sorted(after)
    return Tensor(nodes.reshape(x.whole(before), [shape[axis] for axis in after]), shape, after)


def take(x: Tensor, axis: int, indices: Any) -> Tensor:
    shape = resized(x.shape, axis, len(indices))
    if axis not in x.axes:
        return Tensor(x.node, shape, x.layout)
    return Tensor(nodes.take(x.node, x.layout.index(axis), np.asarray(indices)), shape, x.layout)


def cut(x: Tensor, axis: int, start: Any, size: Any, stride: int = 1) -> Tensor:
    """Every `stride`th of `size` elements from `start`."""
    if size == x.shape[axis] and stride == 1:
        return x
    if is_batch(x.shape[axis]):
        raise mixes_rows()
    return take(x, axis, np.arange(start, start + size, stride))


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.shape[axis] != 0]
    if len(parts) == 1:
        return parts[0]
    if is_batch(size := sum(part.shape[axis] for part in parts)):
        raise mixes_rows()
    shape = resized(parts[0].shape, axis, size)
    needed = {axis}.union(*(part.axes for part in parts))
    layout = _common_layout(parts, shape, needed)
    layout = [axis if axis in needed else None for axis in layout]
    node = nodes.concat([part.whole(layout) for part in parts], layout.index(axis))
    return Tensor(node, shape, layout)


def elementwise(op: str, *operands: Tensor | float) -> Tensor:
    """An operator on numbers, and on tensors of one rank that broadcast."""
    tensors = [x if isinstance(x, Tensor) else filled(x) for x in operands]
    sizes = zip(*(x.shape for x in tensors if x.shape), strict=True)
    shape = tuple(next((size for size in axis if size != 1), 1) for axis in sizes)
    tensors = [x if x.node.number is None else filled(x.node.number, x.shape) for x in tensors]
    if op == "Where" and tensors[0].node.number is not None:
        chosen = tensors[1 if tensors[0].node.number else 2]
        return Tensor(chosen.node, shape, chosen.layout)
    layout = _common_layout(tensors, shape, set().union(*(x.axes for x in tensors)))
    inputs = [x.arranged(layout) if x.axes else nodes.reshape(x.node, ()) for x in tensors]
    varying = [node.shape for node in inputs if node.shape]
    if not varying:
        return Tensor(fused(op, *inputs), shape, ())
    full = [next((size for size in axis if size != 1), 1) for axis in zip(*varying, strict=True)]
    runs = _runs([tuple(size == 1 for size in axis) for axis in zip(*varying, strict=True)])
    result = fused(op, *(_merged(node, runs) if node.shape else node for node in inputs))
    return Tensor(nodes.reshape(result, full), shape, layout)


def reduce(op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A Reduce operator or ArgMax. The node keeps its rank, and the view drops `axes`."""
    if any(is_batch(x.shape[axis]) for axis in axes):
        raise mixes_rows()
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    reduced = [axis for axis in axes if x.shape[axis] != 1]
    if not reduced:
        return filled(0, x.sizes(kept)) if op == "ArgMax" else reshape(x, x.sizes(kept))
    layout = [*x.layout, *(axis for axis in reduced if axis not in x.axes)]
    runs = _runs([axis in reduced for axis in layout])
    node = _merged(x.whole(layout), runs)
    places = [i for i, run in enumerate(runs) if layout[run[0]] in reduced]
    shape = tuple(1 if i in places else size for i, size in enumerate(node.shape))
    if op == "ArgMax":
        node = Node(op, (node,), shape, {"axis": places[0], "keepdims": 1}, np.dtype("int64"))
    else:
        node = Node(op, (node,), shape, {"axes": places, "keepdims": 1})
    layout = [None if axis in reduced else axis for axis in layout]
    node = nodes.reshape(nodes.cast(node, np.float32), x.sizes(layout))
    return Tensor(node, x.shape, layout).relabelled(
        x.sizes(kept), {a: i for i, a in enumerate(kept)}
    )


def _common_layout(tensors: Sequence[Tensor], shape: Dims, needed: set[int]) -> Layout:
    """That of the largest computed operand, if it has room for all `needed` axes."""
    lead = max(tensors, key=lambda x: (x.node.value is None, len(x.axes)))
    missing = sorted(needed - set(lead.axes))
    if not missing:
        return lead.layout
    if lead.node.value is None and len(missing) == lead.layout.count(None):
        return [missing.pop(0) if axis is None else axis for axis in lead.layout]
    return batch_first(range(len(shape)), shape)


def _runs(roles: Sequence[Any]) -> list[list[int]]:
    """Each axis alone, or if they are too many, neighbours of one role together."""
    if len(roles) <= MOST_AXES:
        return [[axis] for axis in range(len(roles))]
    return [
        [0],
        *(list(run) for _, run in itertools.groupby(range(1, len(roles)), roles.__getitem__)),
    ]


def _merged(node: Node, runs: list[list[int]]) -> Node:
    return nodes.reshape(node, [math.prod(node.shape[axis] for axis in run) for run in runs])

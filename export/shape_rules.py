"""The primitives that move, join, pad and slice arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .nodes import UnsupportedError, constant, is_batch, mixes_rows, resized
from .tensors import Tensor, concatenate, cut, reshape, take, transpose, view


def pad(x: Tensor, fill: Tensor, *, padding_config: Sequence[Any], **_: Any) -> Tensor:
    """With Concat, because Barracuda's Pad serves the sides of an image only."""
    for axis, (before, after, between) in enumerate(padding_config):
        ends = [fill.relabelled(resized(x.shape, axis, n), ()) for n in (before, after, 1)]
        if min(before, after) >= 0 and not between:
            x = concatenate([ends[0], x, ends[1]], axis)
        else:
            size, x = x.shape[axis], concatenate([x, ends[2]], axis)
            source, gap = np.divmod(
                np.arange(-before, (size - 1) * (between + 1) + 1 + after), between + 1
            )
            x = take(x, axis, np.where((gap == 0) & (source >= 0) & (source < size), source, size))
    return x


def stack(*parts: Tensor, axis: int, **_: Any) -> Tensor:
    return concatenate([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def unstack(x: Tensor, *, axis: int, **_: Any) -> list[Tensor]:
    if is_batch(x.shape[axis]):
        raise mixes_rows()
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return [reshape(take(x, axis, [index]), shape) for index in range(x.shape[axis])]


def _reshape(x: Tensor, *, shape: Any, dimensions: Any, **_: Any) -> Tensor:
    return reshape(x if dimensions is None else transpose(x, dimensions), shape)


def _slice(x: Tensor, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Tensor:
    for axis, (start, end) in enumerate(zip(start_indices, limit_indices, strict=True)):
        x = cut(x, axis, start, end - start, strides[axis] if strides else 1)
    return x


def window(x: Tensor, *starts: Tensor, slice_sizes: Any, **_: Any) -> Tensor:
    """The block at constant `starts`, moved inside the array if it would stick out."""
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size == x.shape[axis]:
            continue
        if is_batch(x.shape[axis]):
            raise mixes_rows()
        if start.node.number is None:
            raise UnsupportedError("for a window that moves; index single elements instead")
        x = cut(x, axis, int(np.clip(start.node.number, 0, x.shape[axis] - size)), size)
    return x


def _split(x: Tensor, *, sizes: Any, axis: int, **_: Any) -> list[Tensor | None]:
    parts = enumerate(sizes)
    return [cut(x, axis, sum(sizes[:i]), size) if size != 0 else None for i, size in parts]


def _reverse(x: Tensor, *, dimensions: Any, **_: Any) -> Tensor:
    for axis in dimensions:
        if is_batch(x.shape[axis]):
            raise mixes_rows()
        x = take(x, axis, np.arange(x.shape[axis])[::-1])
    return x


def _tile(x: Tensor, *, reps: Any, **_: Any) -> Tensor:
    for axis, count in enumerate(reps):
        if x.shape[axis] == 1:
            x = Tensor(x.node, resized(x.shape, axis, count), x.layout)
        else:
            x = concatenate([x] * count, axis)
    return x


def _iota(*, shape: Any, dimension: int, **_: Any) -> Tensor:
    if is_batch(shape[dimension]):
        raise UnsupportedError("to number the rows of the batch; use jnp.take_along_axis instead")
    return view(constant(np.arange(shape[dimension]))).relabelled(shape, [dimension])


def _batch_size(**_: Any) -> Tensor:
    raise mixes_rows()


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": lambda x, shape, **p: x.relabelled(shape, p["broadcast_dimensions"]),
    "concatenate": lambda *parts, dimension, **_: concatenate(parts, dimension),
    "squeeze": lambda x, shape, **_: reshape(x, shape),
    "transpose": lambda x, permutation, **_: transpose(x, permutation),
    "dim_as_value": _batch_size,
    "dynamic_slice": window,
    "iota": _iota,
    "pad": pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "stack": stack,
    "tile": _tile,
    "unstack": unstack,
}

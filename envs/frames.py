"""Preallocated arrays for the observations and masks of host lanes."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tree

from ..utils.errors import MatineeError
from ..utils.specs import (
    CHOICE,
    MASK,
    OPTIONS,
    EnvSpec,
    Leaf,
    Tree,
    branch_sizes,
    branch_starts,
    leaves,
    map_leaves,
    stored_dtype,
)
from ..utils.values import conform, conform_mask
from .lanes import EMPTY_MASK

Writer = Callable[[Any], None]


class Frame:
    """An observation and a mask for each lane, with the reward that came with them.

    `write[lane](observation)` and `write_all(batch)` copy values in, and refuse misshapen ones.
    """

    def __init__(self, spec: EnvSpec, lanes: int) -> None:
        # All real numbers share one array, so that one call checks them, however many leaves.
        reals = [x for x in leaves(spec.observation).values() if stored_dtype(x) == np.float32]
        self._reals = np.zeros(lanes * (1 + sum(math.prod(x.shape) for x in reals)), np.float32)
        self.reward, free = self._reals[:lanes], self._reals[lanes:]

        def allocate(_: str, leaf: Leaf) -> np.ndarray:
            nonlocal free
            if stored_dtype(leaf) != np.float32:
                return np.zeros((lanes, *leaf.shape), stored_dtype(leaf))
            taken, free = np.split(free, [lanes * math.prod(leaf.shape)])
            return taken.reshape(lanes, *leaf.shape)

        self.observation = map_leaves(allocate, spec.observation)
        self.mask = np.ones((lanes, spec.mask_size), bool)
        self._fields = [self.reward, *leaves(self.observation).values()]
        self.arrays = [array for array in (self.mask, *self._fields) if array.size]
        self._branches = branch_starts(branch_sizes(spec.action)) if spec.masked else None
        self.write_all = _checked_writer(spec.observation, self.observation, (lanes,))
        self.write = [
            _checked_writer(spec.observation, _row(self.observation, lane), ())
            for lane in range(lanes)
        ]

    def write_mask(self, lane: int, mask: Any, optional: bool) -> None:
        """Copy a mask in. If it is `optional`, None allows every option."""
        size = self.mask.shape[1]
        if isinstance(mask, np.ndarray) and mask.shape == (size,):
            self.mask[lane] = mask
        elif mask is not None:
            self.mask[lane] = conform_mask(mask, size)
        elif optional:
            self.mask[lane] = True
        else:
            raise MatineeError(f"The environment gave an {MASK} at first, but now gives none.")

    def copy_from(self, other: "Frame", lanes: Any = ...) -> None:
        for array, source in zip(self.arrays, other.arrays, strict=True):
            array[lanes] = source[lanes]

    def is_sound(self) -> bool:
        """Whether every number is finite, and every branch has an option allowed."""
        # On small arrays, searching the bytes takes a fraction of the time of `all`.
        if 0 in np.isfinite(self._reals).tobytes():
            return False
        return self._branches is None or 0 not in self._open_branches().tobytes()

    def faults(self) -> np.ndarray:
        """For each lane, an index into `lanes.faults`: its first non-finite field, or its mask."""
        found = np.zeros(len(self.reward), np.int32)
        if self._branches is not None:
            found[~self._open_branches().all(1)] = EMPTY_MASK
        for index, array in reversed(list(enumerate(self._fields, EMPTY_MASK + 1))):
            found[~np.isfinite(array).all(tuple(range(1, array.ndim)))] = index
        return found

    def clear(self, lanes: Any) -> None:
        """Put harmless values in these lanes."""
        self.mask[lanes] = True
        for array in self._fields:
            array[lanes] = 0

    def _open_branches(self) -> np.ndarray:
        assert self._branches is not None
        return np.logical_or.reduceat(self.mask, self._branches, axis=1)


def byte_views(arrays: list[np.ndarray], lanes: slice) -> list[memoryview]:
    """The memory of these lanes of each array."""
    return [array[lanes].data.cast("B") for array in arrays]


def _row(arrays: Tree, lane: int) -> Tree:
    return tree.map_structure(lambda array: array[lane, ...], arrays)


def _checked_writer(spec: Tree, target: Tree, batch: tuple[int, ...]) -> Writer:
    write_quickly = _writer(target)

    def write(value: Any) -> None:
        try:
            write_quickly(value)
        except (TypeError, ValueError, LookupError):
            # `conform` either names the fault, or makes sense of an unusual form.
            try:
                write_quickly(conform(spec, value, batch))
            except MatineeError as error:
                raise MatineeError(f"The environment broke its own spaces: {error}") from None

    return write


def _writer(target: Tree) -> Writer:
    """A function that copies a value into the arrays of `target`, or raises if it does not fit."""
    if isinstance(target, np.ndarray):
        shape, asarray = target.shape, np.asarray

        def write_leaf(value: Any) -> None:
            array = asarray(value)
            if array.shape != shape or array.dtype.kind not in "fiub":
                raise ValueError
            target[...] = array

        return write_leaf

    is_tuple = isinstance(target, tuple)
    parts = [(k, _writer(x)) for k, x in (enumerate(target) if is_tuple else target.items())]

    def write_parts(value: Any) -> None:
        if is_tuple and len(value) != len(parts):
            raise ValueError
        for key, write in parts:
            write(value[key])

    return write_parts if is_tuple or CHOICE not in target else _one_of_writer(target, write_parts)


def _one_of_writer(target: Tree, write_parts: Writer) -> Writer:
    """Gymnasium gives a `OneOf` as (index, value), and a batch of them as a tuple of such pairs."""
    choice, arrays = target[CHOICE], tree.flatten(target[OPTIONS])
    options = dict(enumerate(map(_writer, target[OPTIONS])))
    rows = [_writer(_row(target, lane)) for lane in range(len(choice))] if choice.ndim else []

    def write(value: Any) -> None:
        if isinstance(value, Mapping):
            write_parts(value)
        elif rows:
            for write_row, pair in zip(rows, value, strict=True):
                write_row(pair)
        else:
            for array in arrays:
                array[...] = 0
            index, content = value
            options[operator.index(index)](content)
            choice[...] = index

    return write

"""Preallocated arrays for the observations and masks of host lanes."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tree

from ...utils.errors import MatineeError
from ...utils.specs import (
    CHOICE,
    MASK,
    OPTIONS,
    Category,
    EnvSpec,
    Leaf,
    Shape,
    Tree,
    branch_sizes,
    branch_starts,
    join,
    leaves,
    map_leaves,
    stored_dtype,
)
from ...utils.values import (
    allowed_values,
    as_given,
    bad_mask,
    breach,
    mask_as_given,
    misfit,
    narrow,
)
from ..common.info import read_entry
from ..lanes import EMPTY_MASK, INFO, faults

Writer = Callable[[Any], None]

# NumPy's codes of the types that can be copied without a look at the values.
_BYTES, _NUMBERS = "B?", np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"
_PLAIN_NUMBERS = frozenset({int, float, np.int64, np.float32, np.float64})


class StepBuffer:
    """An observation and a mask for each lane, with the reward and `info` that came with them.

    `write[lane](observation)` and `write_all(batch)` copy values in, and refuse misshapen ones.
    Categories and masks go into `arrays` as the numbers that they came as. `is_sound` checks them
    for all lanes at once, and only then are they in `observation` and `mask`.
    """

    def __init__(self, spec: EnvSpec, lanes: int, info: Mapping[str, Shape] | None = None) -> None:
        info, self._info_fault = info or {}, faults(spec).index(INFO)
        self._leaves = leaves(spec.observation)
        # All leaves of a kind share one array, so that one call checks any number of them.
        reals = {p: x for p, x in self._leaves.items() if stored_dtype(x) == np.float32}
        categories = {p: x for p, x in self._leaves.items() if isinstance(x, Category)}
        shapes = [(), *info.values(), *_shapes(reals)]
        self._reals, (self.reward, *rest) = _shared(shapes, lanes, np.float32)
        self.info, rest = dict(zip(info, rest, strict=False)), rest[len(info) :]
        self._codes, narrowed = _shared(_shapes(categories), lanes, np.int32)
        self._given_codes, given = _shared(_shapes(categories), lanes, np.float64)
        self._first_codes, firsts = _shared(_shapes(categories), lanes, np.float64)
        self._last_codes, lasts = _shared(_shapes(categories), lanes, np.float64)
        for (path, leaf), first, last in zip(categories.items(), firsts, lasts, strict=True):
            first[:], last[:] = allowed_values(leaf, path)

        arrays = dict(zip([*reals, *categories], [*rest, *narrowed], strict=True))
        for path in self._leaves.keys() - arrays.keys():
            arrays[path] = np.zeros((lanes, *self._leaves[path].shape), np.uint8)
        self.observation = map_leaves(lambda path, _: arrays[path], spec.observation)
        self._given = dict(zip(categories, given, strict=True))
        targets = map_leaves(lambda path, _: self._given.get(path, arrays[path]), spec.observation)
        self._targets, self._blanks = leaves(targets), dict(zip(categories, firsts, strict=True))
        self.mask = np.ones((lanes, spec.mask_size), bool)
        self._given_mask = np.ones((lanes, spec.mask_size), np.float32)
        self._fields = [self.reward, *leaves(self.observation).values()]
        self.arrays = [
            x for x in (self._given_mask, self.reward, *self._targets.values()) if x.size
        ]
        self._branches = branch_starts(branch_sizes(spec.action)) if spec.masked else None
        self.write_all = _checked_writer(spec.observation, targets, (lanes,))
        self.write = [
            _checked_writer(spec.observation, _row(targets, lane), ()) for lane in range(lanes)
        ]

    def write_mask(self, lane: Any, mask: Any, optional: bool) -> None:
        """Copy a mask in. If it is `optional`, None allows every option."""
        size = self.mask.shape[1]
        if isinstance(mask, np.ndarray) and mask.shape == (size,) and mask.dtype.char in _NUMBERS:
            self._given_mask[lane] = mask
        elif mask is not None:
            self._given_mask[lane] = mask_as_given(mask, size)
        elif optional:
            self._given_mask[lane] = 1
        else:
            raise MatineeError(f"The environment gave an {MASK} at first, but now gives none.")

    def write_final(self, lane: int, observation: Any) -> None:
        """Copy in the observation of a termination. Nothing depends on it, so any will do."""
        try:
            self.write[lane](observation)
        except MatineeError:
            self._clear_observation(lane)

    def write_info(self, lane: int, info: Mapping[Any, Any]) -> None:
        """Copy in the entries that were asked for."""
        for path, array in self.info.items():
            value = info.get(path)
            is_plain = type(value) in _PLAIN_NUMBERS and array.ndim == 1
            array[lane] = value if is_plain else read_entry(info, path, array.shape[1:])

    def copy_from(self, other: StepBuffer, lanes: Any = ...) -> None:
        for array, source in zip(self.arrays, other.arrays, strict=True):
            array[lanes] = source[lanes]

    def is_sound(self) -> bool:
        """Whether numbers are finite, categories in range, and an option open in each branch."""
        # On small arrays, searching the bytes takes a fraction of the time of `all`.
        is_sound = 0 not in np.isfinite(self._reals).tobytes()
        if self._given:
            given = self._given_codes
            self._codes[:] = np.fmin(np.fmax(given, self._first_codes), self._last_codes)
            is_sound &= 0 not in (self._codes == given).tobytes()
        if self._branches is not None:
            np.greater(self._given_mask, 0, out=self.mask)
            is_sound &= 0 not in (self._given_mask >= 0).tobytes() + self._open_branches().tobytes()
        return is_sound

    def faults(self, unused: Any = False) -> np.ndarray:
        """For each lane, an index into `lanes.faults`: its first non-finite field, or its mask.

        A stray category or mask entry is an error, except in a lane that is faulty or `unused`.
        """
        found = np.zeros(len(self.reward), np.int32)
        if self._branches is not None:
            found[~self._open_branches().all(1)] = EMPTY_MASK
        for array in self.info.values():
            found[_lanes_with(~np.isfinite(array))] = self._info_fault
        for index, array in reversed(list(enumerate(self._fields, EMPTY_MASK + 1))):
            found[_lanes_with(~np.isfinite(array))] = index
        counts = ~(unused | (found > EMPTY_MASK))
        narrowed = leaves(self.observation)
        for path, given in self._given.items():
            for lane in np.flatnonzero(counts & _lanes_with(given != narrowed[path])):
                name = join("observation", path)
                raise breach(misfit(self._leaves[path], given[lane, ...], name))
        for lane in np.flatnonzero(counts & _lanes_with(~(self._given_mask >= 0))):
            raise bad_mask(self._given_mask[lane])
        self._given_codes[:], self._given_mask[:] = self._codes, self.mask
        return found

    def clear(self, lanes: Any) -> None:
        """Put harmless values in these lanes."""
        self._given_mask[lanes] = self.mask[lanes] = True
        for array in (self.reward, *self.info.values()):
            array[lanes] = 0
        self._clear_observation(lanes)

    def _clear_observation(self, lanes: Any) -> None:
        for path, array in self._targets.items():
            array[lanes] = self._blanks[path][lanes] if path in self._blanks else 0

    def _open_branches(self) -> np.ndarray:
        assert self._branches is not None
        return np.logical_or.reduceat(self.mask, self._branches, axis=1)


def byte_views(arrays: list[np.ndarray], lanes: slice) -> list[memoryview]:
    """The memory of these lanes of each array."""
    return [array[lanes].data.cast("B") for array in arrays]


def _shapes(named: Mapping[str, Leaf]) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in named.values()]


def _shared(
    shapes: list[tuple[int, ...]], lanes: int, dtype: type
) -> tuple[np.ndarray, list[np.ndarray]]:
    """One flat array, and a view of it for each of `shapes`, with the lanes in front."""
    ends = np.cumsum([0, *(lanes * math.prod(shape) for shape in shapes)])
    whole: np.ndarray = np.zeros(ends[-1], dtype)
    spans = zip(ends, ends[1:], shapes, strict=False)
    return whole, [whole[start:end].reshape(lanes, *shape) for start, end, shape in spans]


def _lanes_with(marks: np.ndarray) -> Any:
    return marks.any(tuple(range(1, marks.ndim)))


def _row(arrays: Tree, lane: int) -> Tree:
    return tree.map_structure(lambda array: array[lane, ...], arrays)


def _checked_writer(spec: Tree, target: Tree, batch: tuple[int, ...]) -> Writer:
    write_quickly = _writer(target)

    def write(value: Any) -> None:
        try:
            write_quickly(value)
        except TypeError, ValueError, LookupError, OverflowError, RuntimeError:
            # The slow way either names the fault, or makes sense of an unusual form.
            try:
                given = as_given(spec, value, batch)
                write_quickly(map_leaves(_as_bytes_if_image, spec, given, path="observation"))
            except MatineeError as error:
                raise breach(error) from None

    return write


def _as_bytes_if_image(path: str, leaf: Leaf, array: np.ndarray) -> np.ndarray:
    return narrow(leaf, array, path) if stored_dtype(leaf) == np.uint8 else array


def _writer(target: Tree) -> Writer:
    """A function that copies a value into the arrays of `target`, or raises if it does not fit."""
    if isinstance(target, np.ndarray):
        shape, asarray = target.shape, np.asarray
        types = _BYTES if target.dtype == np.uint8 else _NUMBERS

        def write_leaf(value: Any) -> None:
            array = asarray(value)
            if array.shape != shape or array.dtype.char not in types:
                raise ValueError
            target[...] = array

        def write_number(value: Any) -> None:
            if type(value) in _PLAIN_NUMBERS:  # which saves making an array of it
                target[()] = value
            else:
                write_leaf(value)

        return write_leaf if shape or target.dtype == np.uint8 else write_number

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

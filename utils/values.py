"""Values on their way between a simulator's own form and the form that a spec describes.

Functions with an `xp` argument serve NumPy and, given `jax.numpy`, compiled code.
"""

import reprlib
from collections.abc import Mapping
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np
import tree

from .errors import MatineeError
from .specs import (
    CHOICE,
    MASK,
    MASK_ALIASES,
    OPTIONS,
    Category,
    Image,
    Leaf,
    Tree,
    category_bounds,
    describe_categories,
    join,
    map_leaves,
    stored_dtype,
    zeros,
)


def conform(spec: Tree, value: Any, batch: tuple[int, ...] = ()) -> Tree:
    """An observation as NumPy arrays of the stored types. Arrays may be shared, not copied.

    A value that the stored type would change, or that is none of its categories, is an error.
    """
    given = as_given(spec, value, batch)
    return map_leaves(lambda path, leaf, x: narrow(leaf, x, path), spec, given, path="observation")


def as_given(
    spec: Tree,
    value: Any,
    batch: tuple[int, ...] = (),
    xp: ModuleType = np,
    path: str = "observation",
) -> Tree:
    """`value` with the containers and shapes of `spec`, as arrays of the types that it came in.

    Keys that the spec lacks are left out; anything missing or misshapen is an error.
    """
    if spec is None:
        return None
    if isinstance(spec, dict):
        if CHOICE in spec and batch and isinstance(value, tuple | list):  # a pair for each lane
            rows = [as_given(spec, pair, batch[1:], xp, path) for pair in value]
            value = map_leaves(lambda _, leaf, *x: xp.stack(x), spec, *rows)
        if CHOICE in spec and not isinstance(value, Mapping):
            options = list(zeros(spec[OPTIONS]))
            is_pair = isinstance(value, tuple | list) and len(value) == 2
            if not is_pair or np.ndim(value[0]) or value[0] not in range(len(options)):
                raise MatineeError(
                    f"{path} should be an index below {len(options)} and a value, not {value!r}."
                )
            options[int(value[0])] = value[1]
            value = {CHOICE: value[0], OPTIONS: options}
        if not isinstance(value, Mapping):
            raise MatineeError(f"{path} should be a dict of {list(spec)}, not {describe(value)}.")
        if missing := [key for key in spec if key not in value]:
            raise MatineeError(f"{path} lacks the keys {missing}; it has {list(value)}.")
        return {k: as_given(part, value[k], batch, xp, join(path, k)) for k, part in spec.items()}
    if isinstance(spec, tuple):
        needed = max((i + 1 for i, part in enumerate(spec) if part is not None), default=0)
        is_sequence = isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
        if not is_sequence or not needed <= len(value) <= len(spec):
            raise MatineeError(f"{path} should be a tuple of {len(spec)}, not {describe(value)}.")
        return tuple(
            as_given(part, value[i] if i < needed else None, batch, xp, join(path, i))
            for i, part in enumerate(spec)
        )
    return numbers(value, batch + spec.shape, path, xp)


def numbers(value: Any, shape: tuple[int, ...] | None, name: str, xp: ModuleType = np) -> Any:
    """`value` as an array of real numbers. Axes of length 1 are fitted to `shape`."""
    try:
        array = _as_array(value, xp)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        wanted = "one real number" if shape == () else "real numbers"
        raise MatineeError(f"{name} should be {wanted}, not {describe(value)}.") from error
    if shape is None or array.shape == shape:
        return array
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        wanted = "it should be one number" if shape == () else f"{shape} was declared"
        raise MatineeError(f"{name} has the shape {array.shape}, but {wanted}.")
    return array.reshape(shape)


def narrow(leaf: Leaf, array: np.ndarray, path: str) -> np.ndarray:
    """An array from `numbers` in the leaf's stored type, if it `fits`."""
    if not np.all(fits(leaf, array, path)):
        raise misfit(leaf, array, path)
    return array.astype(stored_dtype(leaf), copy=False)


def fits(leaf: Leaf, array: Any, path: str, xp: ModuleType = np) -> Any:
    """Whether the values keep their meaning as categories or as bytes. Real numbers always do."""
    if isinstance(leaf, Category):
        first, last = allowed_values(leaf, path)
        return ((array >= first) & (array <= last) & _is_whole(array, xp)).all()
    if not isinstance(leaf, Image) or stored_dtype(leaf) != np.uint8:
        return True
    if array.dtype in (np.uint8, bool) or not array.size:
        return True
    darkest, brightest = (xp.asarray(x, np.float32) for x in (array.min(), array.max()))
    # Fractions of a grey level are no loss, unless the whole picture lies within one level.
    is_graded = (brightest > 1) & (leaf.scale == 255)
    return (darkest > -0.5) & (brightest < 256) & (is_graded | xp.all(_is_whole(array, xp)))


def misfit(leaf: Leaf, array: np.ndarray, path: str) -> MatineeError:
    """The error for an array that does not fit."""
    if isinstance(leaf, Category):
        return MatineeError(
            f"{path} should be within its categories {describe_categories(leaf)}, "
            f"not {_show(array)}."
        )
    return MatineeError(
        f"{path} should hold the whole numbers from 0 to 255 of a {leaf.dtype} image, not "
        f"{array.dtype} values from {array.min():g} to {array.max():g}. "
        "Declare it as float32, or convert it."
    )


def breach(error: MatineeError) -> MatineeError:
    """An error about a value, as the environment's."""
    return MatineeError(f"The environment broke its own spaces: {error}")


def allowed_values(leaf: Category, path: str) -> tuple[np.ndarray, np.ndarray]:
    """The bounds of each element. The unchosen options of a `OneOf` are 0, whatever their start."""
    first, last = category_bounds(leaf)
    return (np.minimum(first, 0), np.maximum(last, 0)) if OPTIONS in path else (first, last)


def is_flag(array: Any, xp: ModuleType = np) -> Any:
    """Where a number is clearly true or false: a count is, and a fraction or a NaN is not."""
    return xp.isfinite(array) & _is_whole(array, xp)


def is_nothing(value: Any) -> bool:
    """Whether this is None or an empty container, which stand for a false flag or an empty info."""
    return value is None or (isinstance(value, tuple | list | dict) and not value)


def mask_in(observation: Any) -> Any:
    """The entry of an observation that holds a mask, or None."""
    names = (MASK, *MASK_ALIASES) if isinstance(observation, Mapping) else ()
    return next((observation[name] for name in names if name in observation), None)


def conform_mask(mask: Any, size: int, batch: tuple[int, ...] = ()) -> np.ndarray:
    """One boolean array [*batch, size], true where an option is allowed."""
    joined = mask_as_given(mask, size, batch)
    if not (joined >= 0).all():
        raise bad_mask(joined)
    return joined > 0


def bad_mask(mask: np.ndarray) -> MatineeError:
    return MatineeError(
        f"The {MASK} should be true or positive where an option is allowed, and false or 0 "
        f"elsewhere, not {_show(mask)}."
    )


def mask_as_given(mask: Any, size: int, batch: tuple[int, ...] = (), xp: ModuleType = np) -> Any:
    """One array of numbers [*batch, size].

    `mask` is that array already, or a tree with an array per branch in the action's order.
    """
    given = [x for x in tree.flatten(mask) if x is not None]
    is_flat = isinstance(mask, list) and len(mask) == len(given) == size
    if (batch or is_flat) and not any(getattr(x, "ndim", 0) for x in given):  # plain lists
        given = [mask]
    arrays = [numbers(x, None, f"The {MASK}", xp) for x in given]
    for array in arrays:
        if array.shape[: len(batch)] != batch:
            raise MatineeError(f"The {MASK} has the shape {array.shape}, in a batch of {batch}.")
    parts = [array.reshape(*batch, -1) for array in arrays]
    width = sum(part.shape[-1] for part in parts)
    if width != size:
        raise MatineeError(
            f"The {MASK} has {width} entries, but the discrete actions have {size} options in all."
        )
    return xp.concatenate(parts, axis=-1)


def in_declared_types(spec: Tree, action: Tree) -> Tree:
    """A tree of actions, batched or not, as NumPy arrays of the types that the simulator takes."""
    return map_leaves(lambda _, leaf, x: np.array(x, leaf.dtype), spec, action)


def pick_lane(spec: Tree, actions: Tree, lane: int) -> Any:
    """One environment's action, in its own form, out of a batch from `in_declared_types`."""
    if isinstance(spec, dict):
        if CHOICE in spec:
            choice = actions[CHOICE][lane]
            return choice, pick_lane(spec[OPTIONS][choice], actions[OPTIONS][choice], lane)
        return {key: pick_lane(part, actions[key], lane) for key, part in spec.items()}
    if isinstance(spec, tuple):
        return tuple(pick_lane(part, actions[i], lane) for i, part in enumerate(spec))
    # Gymnasium wants a 0-dimensional array for a scalar Box, and a NumPy integer for a Discrete.
    return (
        actions[lane] if isinstance(spec, Category) and spec.dtype != "bool" else actions[lane, ...]
    )


def describe(value: Any) -> str:
    """What came, briefly: its type, its size and how it begins."""
    if value is None:
        return "None"
    kind = type(value).__name__
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with the shape {value.shape}: {_show(value)}"
    if isinstance(value, tuple | list | Mapping):
        return f"a {kind} of length {len(value)}: {reprlib.repr(value)}"
    return f"the {kind} {reprlib.repr(value)}"


def _show(array: np.ndarray) -> str:
    return np.array2string(array, threshold=12, formatter={"float": "{:.12g}".format})


def _as_array(value: Any, xp: ModuleType) -> Any:
    if value is None:
        raise TypeError
    if hasattr(value, "detach"):  # PyTorch's tensors, which may carry gradients or lie on a GPU
        value = value.detach().cpu()
    array = xp.asarray(value)
    if array.dtype.kind in "fiub":
        return array
    if array.dtype == object and all(isinstance(x, Number | np.bool_) for x in array.flat):
        return array.astype(float)
    if np.can_cast(array.dtype, np.float32):  # such as bfloat16
        return array.astype(np.float32)
    raise TypeError


def _is_whole(array: Any, xp: ModuleType) -> Any:
    return xp.floor(array) == array if array.dtype.kind == "f" else True

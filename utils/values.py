"""Values on their way between a simulator's own form and the form that a spec describes.

Functions with an `xp` argument serve NumPy and, given `jax.numpy`, compiled code.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import tree

from .errors import MatineeError
from .specs import CHOICE, MASK, OPTIONS, Category, Tree, join, map_leaves, stored_dtype, zeros


def conform(
    spec: Tree,
    value: Any,
    batch: tuple[int, ...] = (),
    xp: ModuleType = np,
    path: str = "observation",
) -> Tree:
    """`value` with the containers and stored types of `spec`. Arrays may be shared, not copied.

    Keys that the spec lacks are left out; anything missing or misshapen is an error.
    """
    if spec is None:
        return None
    if isinstance(spec, dict):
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
            raise MatineeError(f"{path} should be a dict of {list(spec)}, not {_describe(value)}.")
        if missing := [key for key in spec if key not in value]:
            raise MatineeError(f"{path} lacks the keys {missing}; it has {list(value)}.")
        return {k: conform(part, value[k], batch, xp, join(path, k)) for k, part in spec.items()}
    if isinstance(spec, tuple):
        needed = max((i + 1 for i, part in enumerate(spec) if part is not None), default=0)
        is_sequence = isinstance(value, tuple | list) or np.ndim(value) > 0
        if not is_sequence or not needed <= len(value) <= len(spec):
            raise MatineeError(f"{path} should be a tuple of {len(spec)}, not {_describe(value)}.")
        return tuple(
            conform(part, value[i] if i < needed else None, batch, xp, join(path, i))
            for i, part in enumerate(spec)
        )
    try:
        if value is None:  # NumPy would read it as NaN
            raise TypeError
        array = xp.asarray(value, stored_dtype(spec))
    except (TypeError, ValueError, OverflowError) as error:
        raise MatineeError(f"{path} should be numbers, not {_describe(value)}.") from error
    if array.shape != batch + spec.shape:
        raise MatineeError(
            f"{path} has the shape {array.shape}, but {batch + spec.shape} was declared."
        )
    return array


def conform_mask(mask: Any, size: int, batch: tuple[int, ...] = (), xp: ModuleType = np) -> Any:
    """One boolean array [*batch, size], true where an option is allowed.

    `mask` is that array already, or a tree with an array per branch in the action's order.
    """
    given = [x for x in tree.flatten(mask) if x is not None]
    if batch and not any(np.ndim(x) for x in given):  # nested lists, with the batch outermost
        given = [mask]
    arrays = [xp.asarray(x) for x in given]
    for array in arrays:
        if array.shape[: len(batch)] != batch:
            raise MatineeError(f"The {MASK} has the shape {array.shape}, in a batch of {batch}.")
    parts = [array.reshape(*batch, -1) for array in arrays]
    width = sum(part.shape[-1] for part in parts)
    if width != size:
        raise MatineeError(
            f"The {MASK} has {width} entries, but the discrete actions have {size} options in all."
        )
    return xp.concatenate(parts, axis=-1) != 0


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


def _describe(value: Any) -> str:
    size = f" of length {len(value)}" if isinstance(value, tuple | list | Mapping) else ""
    return f"a {type(value).__name__}{size}"

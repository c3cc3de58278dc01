"""Many small arrays as a few wide ones, so that a program does not grow with their number."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .specs import Tree

# Joining costs a copy, which only more than this many arrays, of up to this many elements, repay.
_FEW, _SMALL = 8, 1024  # checkpoints depend on them


class Joining:
    """For trees like `example`, whose first `batch_axes` axes are a batch.

    Small leaves of one type become columns of one array, if there are many. Others stay as they
    are. The trees that are joined may have any batch, and any types.
    """

    def __init__(self, example: Tree, batch_axes: int = 0) -> None:
        arrays = jax.tree.leaves(example)
        self._structure: Any = jax.tree.structure(example)
        self._shapes = [jnp.shape(x)[batch_axes:] for x in arrays]
        alike: dict[Any, list[int]] = {}
        for index, (x, shape) in enumerate(zip(arrays, self._shapes, strict=True)):
            if 0 < math.prod(shape) <= _SMALL:
                alike.setdefault(jnp.result_type(x), []).append(index)
        self._groups = [group for group in alike.values() if len(group) > _FEW]
        self._apart = sorted(set(range(len(arrays))).difference(*self._groups))

    @property
    def owners(self) -> list[list[int]]:
        """For each joined array, the number of each column's leaf; for a leaf apart, its own."""
        sizes = [*map(math.prod, self._shapes)]
        columns = [
            [index for index in group for _ in range(sizes[index])] for group in self._groups
        ]
        return [[index] for index in self._apart] + columns

    def join(self, values: Tree) -> list[jax.Array]:
        arrays = self._structure.flatten_up_to(values)

        def columns(index: int) -> jax.Array:
            x, shape = arrays[index], self._shapes[index]
            batch = jnp.shape(x)[: jnp.ndim(x) - len(shape)]
            return x if len(shape) == 1 else jax.lax.reshape(x, (*batch, math.prod(shape)))

        joined = [jnp.concatenate([*map(columns, group)], axis=-1) for group in self._groups]
        return [arrays[index] for index in self._apart] + joined

    def split(self, joined: list[Any], to_keep: bool = False) -> Tree:
        """NumPy arrays give views. XLA undoes a split whose parts are joined again.

        Parts that are `to_keep`, such as a program's results, compile sooner in another way.
        """
        arrays = dict(zip(self._apart, joined, strict=False))
        for group, wide in zip(self._groups, joined[len(self._apart) :], strict=True):
            widths = [math.prod(self._shapes[index]) for index in group]
            cut: Any = _views if isinstance(wide, np.ndarray) else _copies if to_keep else _slices
            for index, x in zip(group, cut(wide, widths), strict=True):
                shape = self._shapes[index]
                arrays[index] = x if len(shape) == 1 else x.reshape(wide.shape[:-1] + shape)
        return self._structure.unflatten([arrays[index] for index in range(len(arrays))])

    def map(self, function: Callable[..., jax.Array], *trees: Tree) -> Tree:
        """`jax.tree.map`, for a function that treats each element of a leaf alike and alone."""
        return self.split([*map(function, *map(self.join, trees), strict=True)])


def _views(wide: np.ndarray, widths: list[int]) -> list[np.ndarray]:
    return np.split(wide, np.cumsum(widths)[:-1], axis=-1)


def _slices(wide: jax.Array, widths: list[int]) -> Sequence[jax.Array]:
    return jax.lax.split(wide, widths, wide.ndim - 1)


def _copies(wide: jax.Array, widths: list[int]) -> list[jax.Array]:
    # XLA compiles a kernel for each slice, but none for a plain copy from a place that it does not
    # know. The scatter keeps it from fusing earlier arithmetic into each of those.
    known = np.arange(sum(widths)), *np.cumsum([0, *widths[:-1]], dtype=np.uint32)
    places, *starts = jax.lax.optimization_barrier(known)
    wide = jnp.zeros_like(wide).at[..., places].set(wide, unique_indices=True)
    pairs = zip(starts, widths, strict=True)
    return [jax.lax.dynamic_slice_in_dim(wide, *pair, axis=wide.ndim - 1) for pair in pairs]

"""Dealing a block into minibatches, without sorting and whatever the number of devices."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ..utils.axes import Axis, device_count, own_part
from ..utils.backend import on_accelerator
from ..utils.specs import Tree
from ..utils.trees import take

_NARROW = 16  # numbers in each item of a field


def as_sequences(rows: Tree, length: int, multiple: int) -> Tree:
    """[T, L, ...] to [N, length, ...], lane after lane. N is a multiple of `multiple`.

    Rows of zeros fill each lane's last sequence and the last few sequences.
    """

    def pad(x: jax.Array, size: int) -> jax.Array:
        return jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))

    def split(x: jax.Array) -> jax.Array:
        x = pad(x, length).swapaxes(0, 1)
        return pad(x.reshape(x.shape[0] * x.shape[1] // length, length, *x.shape[2:]), multiple)

    return jax.tree.map(split, rows)


def picker(items: Tree) -> Callable[[jax.Array], Tree]:
    """A function from indices [B] to those `items` [N, ...].

    An accelerator reads memory in wide lines, so there the narrow fields are read as one matrix.
    """
    fields, structure = jax.tree.flatten(items)
    widths = {i: math.prod(x.shape[1:]) for i, x in enumerate(fields) if x.dtype == jnp.float32}
    widths = {i: width for i, width in widths.items() if 0 < width <= _NARROW}
    if not (widths and on_accelerator()):
        return lambda indices: take(items, indices)
    matrix = jnp.concatenate([fields[i].reshape(-1, width) for i, width in widths.items()], axis=1)

    def pick(indices: jax.Array) -> Tree:
        columns = jnp.split(matrix[indices], np.cumsum([*widths.values()])[:-1], axis=1)
        picked = take([None if i in widths else x for i, x in enumerate(fields)], indices)
        for i, part in zip(widths, columns, strict=True):
            picked[i] = part.reshape(len(indices), *fields[i].shape[1:])
        return jax.tree.unflatten(structure, picked)

    return pick


def deal(key: jax.Array, count: int, epochs: int, minibatches: int, axis: Axis = None) -> jax.Array:
    """Indices [epochs * minibatches, count / minibatches] that use each item once per epoch.

    Every run of `minibatches` neighbours is dealt round, starting at a random minibatch. So the
    most alike items never meet, and any other two meet as often as in a uniform shuffle.
    """
    runs = count // minibatches
    starts = jax.random.randint(key, (epochs, 1, runs * device_count(axis)), 0, minibatches)
    offsets = (own_part(starts, axis, 2) + jnp.arange(minibatches)[:, None]) % minibatches
    return (offsets + jnp.arange(runs) * minibatches).reshape(epochs * minibatches, runs)

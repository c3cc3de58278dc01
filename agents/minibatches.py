"""Dealing a block into minibatches, without sorting and whatever the number of devices."""

import jax
import jax.numpy as jnp

from ..utils.axes import Axis, device_count, own_part
from ..utils.specs import Tree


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


def deal(key: jax.Array, count: int, epochs: int, minibatches: int, axis: Axis = None) -> jax.Array:
    """Indices [epochs * minibatches, count / minibatches] that use each item once per epoch.

    Every run of `minibatches` neighbours is dealt round, starting at a random minibatch. So the
    most alike items never meet, and any other two meet as often as in a uniform shuffle.
    """
    runs = count // minibatches
    starts = jax.random.randint(key, (epochs, 1, runs * device_count(axis)), 0, minibatches)
    offsets = (own_part(starts, axis, 2) + jnp.arange(minibatches)[:, None]) % minibatches
    return (offsets + jnp.arange(runs) * minibatches).reshape(epochs * minibatches, runs)

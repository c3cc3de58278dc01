"""Every random key derives from the seed, the iteration and the lane, and from nothing else."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..utils.axes import Axis

INIT, RESET, COLLECT, LEARN, EVALUATE = range(5)


def key_for(seed: ArrayLike, purpose: ArrayLike, iteration: ArrayLike = 0) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), iteration)


def lane_keys(key: jax.Array, lanes: int, axis: Axis = None, start: ArrayLike = 0) -> jax.Array:
    """A key for each of this device's lanes, by their number among all devices' lanes."""
    if axis is not None:
        start = jax.lax.axis_index(axis) * lanes
    return jax.vmap(jax.random.fold_in, (None, 0))(key, start + jnp.arange(lanes))

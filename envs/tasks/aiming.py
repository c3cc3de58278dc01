"""The score of the tasks in which an action points at a target."""

import jax
import jax.numpy as jnp


def closeness(aim: jax.Array, target: jax.Array, tolerance: float, miss: float) -> jax.Array:
    """1 within `tolerance` of the target, falling linearly to 0 at the distance `miss`."""
    return jnp.clip((miss - jnp.linalg.norm(aim - target, axis=-1)) / (miss - tolerance), 0, 1)

"""Lowering the learning rate while a learning phase moves the policy too far."""

import jax
import jax.numpy as jnp

_FASTEST_FALL, _FASTEST_RISE = 1 / 1.5, 1.2  # in one phase
_LEAST_SHARE = 0.02


def steered(share: jax.Array, kl: jax.Array, wanted: float) -> jax.Array:
    """The share of the scheduled rate for the next phase, after one that had this `kl`.

    The divergence grows as the square of a small step.
    """
    change = jnp.sqrt(wanted / jnp.maximum(jax.lax.stop_gradient(kl), 1e-12))
    return jnp.clip(share * change.clip(_FASTEST_FALL, _FASTEST_RISE), _LEAST_SHARE, 1)

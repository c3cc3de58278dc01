"""Reductions that take an optional device axis, so that one update serves any number of devices."""

import jax
import jax.numpy as jnp

from .specs import Tree

type Axis = str | None


def total(values: Tree, axis: Axis) -> Tree:
    """The sum over devices."""
    return values if axis is None else jax.lax.psum(values, axis)


def greatest(values: jax.Array, axis: Axis) -> jax.Array:
    """The maximum over devices."""
    return values if axis is None else jax.lax.pmax(values, axis)


def device_count(axis: Axis) -> int:
    return 1 if axis is None else jax.lax.axis_size(axis)


def own_part(whole: jax.Array, axis: Axis, dimension: int = 0) -> jax.Array:
    """This device's slice of an array that all hold: random draws then ignore the device count."""
    if axis is None:
        return whole
    size = whole.shape[dimension] // device_count(axis)
    return jax.lax.dynamic_slice_in_dim(whole, jax.lax.axis_index(axis) * size, size, dimension)


def shares(valid: jax.Array, axis: Axis) -> jax.Array:
    """Weights that sum to 1 over the valid entries of all devices; all 0 if there are none."""
    weights = valid.astype(jnp.float32)
    return weights / jnp.maximum(total(weights.sum(), axis), 1)


def moments(x: jax.Array, weights: jax.Array, axis: Axis) -> tuple[jax.Array, jax.Array]:
    """The mean and population variance over the axes of `weights`, which sum to 1."""
    batch = tuple(range(weights.ndim))
    weights = jnp.expand_dims(weights, range(weights.ndim, x.ndim))
    x = x.astype(jnp.float32)
    rough = total((weights * x).sum(batch), axis)
    # A second pass removes the first one's rounding error, so a constant has variance 0.
    offset = x - rough
    error, square = total(((weights * offset).sum(batch), (weights * offset**2).sum(batch)), axis)
    return rough + error, jnp.maximum(square - error**2, 0)

"""Running statistics of a tree, and the observation metrics that both agents log."""

from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

from .axes import Axis, moments, total
from .specs import Tree
from .trees import batch_concat

# A float32 count stalls at 2^24 and an int32 wraps at 2^31, so the count has two digits.
_BASE = 2.0**16
_SMALLEST_STD = 1e-6


@struct.dataclass
class RunningStatistics:
    """The mean and population variance of all the values seen so far, in float32."""

    digits: jax.Array  # [2]: the count is digits[0] * 2^16 + digits[1]
    mean: Tree
    variance: Tree

    @classmethod
    def init(cls, example: Tree, count: int = 0) -> Self:
        """Mean 0 and variance 1, shaped like the unbatched `example`."""
        return cls(
            digits=jnp.array(divmod(count, _BASE), jnp.float32),
            mean=jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.float32), example),
            variance=jax.tree.map(lambda x: jnp.ones(jnp.shape(x), jnp.float32), example),
        )

    @property
    def count(self) -> float:
        """The exact count, outside compiled code."""
        high, low = self.digits.tolist()
        return high * _BASE + low

    @property
    def std(self) -> Tree:
        def root(variance: jax.Array) -> jax.Array:
            # The derivative of the root of 0 is infinite, even where the floor then applies.
            return jnp.maximum(jnp.sqrt(jnp.maximum(variance, 1e-30)), _SMALLEST_STD)

        return jax.tree.map(root, self.variance)

    def update(self, batch: Tree, weights: jax.Array | None = None, axis: Axis = None) -> Self:
        """Take in a batch with any number of leading axes. `weights` act as repeat counts."""
        means: list[jax.Array] = jax.tree.leaves(self.mean)
        structure: Any = jax.tree.structure(self.mean)
        if not means:
            return self
        arrays = structure.flatten_up_to(batch)
        shape = arrays[0].shape[: arrays[0].ndim - means[0].ndim]
        weights = jnp.ones(shape) if weights is None else jnp.asarray(weights, jnp.float32)
        chex.assert_shape(weights, shape)
        added = total(weights.sum(), axis)
        carried, low = jnp.divmod(self.digits[1] + added, _BASE)
        digits = jnp.stack([self.digits[0] + carried, low])
        tiny = jnp.finfo(jnp.float32).tiny
        share = added / jnp.maximum(digits[0] * _BASE + low, tiny)

        merged = []
        for x, mean, variance in zip(arrays, means, jax.tree.leaves(self.variance), strict=True):
            chex.assert_shape(x, shape + mean.shape)
            new_mean, new_variance = moments(x, weights / jnp.maximum(added, tiny), axis)
            shift = new_mean - mean
            variance = (1 - share) * (variance + share * shift**2) + share * new_variance
            merged.append((mean + share * shift, variance))
        return type(self)(
            digits, *(structure.unflatten(part) for part in zip(*merged, strict=True))
        )

    def normalize(self, values: Tree, limit: float | None = None) -> Tree:
        """(x - mean) / std, clipped to ±`limit`. Integer and boolean leaves pass unchanged."""

        def scale(x: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
            if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
                return x
            x = (x - mean) * (1 / std)
            return x if limit is None else jnp.clip(x, -limit, limit)

        return jax.tree.map(scale, values, self.mean, self.std)

    def denormalize(self, values: Tree) -> Tree:
        return jax.tree.map(lambda x, mean, std: x * std + mean, values, self.mean, self.std)


def observation_metrics(
    observation: Tree, weights: jax.Array, axis: Axis = None
) -> dict[str, jax.Array]:
    """The absolute mean and the deviation of each element over a batch, averaged over elements.

    `weights` have the shape of the batch and sum to 1.
    """
    pairs = [moments(x, weights, axis) for x in jax.tree.leaves(observation)]
    means, variances = (batch_concat(part, num_batch_dims=0) for part in zip(*pairs, strict=True))
    return {
        "observations_mean": jnp.abs(means).mean(),
        "observations_std": jnp.sqrt(variances).mean(),
    }

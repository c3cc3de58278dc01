"""The unit in which an agent learns from rewards: exactly 1, unless they are of extreme size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..utils.axes import Axis, greatest, total
from ..utils.block import Block

# Rewards are small if none has reached the first, and large if those that are not 0 average over
# the second. So neither a long tail of crumbs nor a rare penalty makes a task extreme.
_SMALL, _LARGE = 0.01, 100.0


class RewardScale(NamedTuple):
    """Of the sizes of all the rewards so far that were not 0."""

    largest: jax.Array
    mean: jax.Array
    seen: jax.Array  # float32; where it stalls, the mean becomes a moving one
    unit: jax.Array

    @classmethod
    def init(cls) -> RewardScale:
        return cls(*map(jnp.float32, (0, 0, 0, 1)))

    def after(self, block: Block, axis: Axis) -> RewardScale:
        sizes = jax.lax.stop_gradient(jnp.where(block.valid, jnp.abs(block.reward), 0))
        largest = jnp.maximum(self.largest, greatest(sizes.max(), axis))
        seen = self.seen + total((sizes > 0).sum(), axis)
        pulls = jnp.where(sizes > 0, sizes - self.mean, 0) / jnp.maximum(seen, 1)
        mean = self.mean + total(pulls.sum(), axis)
        # The unit leaves 1 gradually, since a critic would suffer from a jump, and reaches the
        # rewards' own size where that is a hundred times further out.
        small, large = jnp.maximum((largest / _SMALL) ** 2, largest), (mean / _LARGE) ** 2
        unit = jnp.where(mean > _LARGE, jnp.minimum(large, mean), jnp.minimum(small, 1))
        return RewardScale(largest, mean, seen, jnp.where(seen > 0, unit, 1))

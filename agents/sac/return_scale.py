"""The unit in which SAC learns from rewards: about the deviation of the discounted return."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ...utils.axes import Axis, greatest, own_part
from ...utils.block import Block
from ...utils.statistics import RunningStatistics

# No return so far is more than this many units, which is the range of a categorical critic.
MOST_UNITS = 5.0


class ReturnScale(NamedTuple):
    """Of each episode's discounted sum of the rewards so far, G <- gamma * G + reward."""

    gamma: jax.Array
    sums: jax.Array  # [lanes], of all devices
    statistics: RunningStatistics
    largest: jax.Array
    unit: jax.Array

    @classmethod
    def init(cls, gamma: ArrayLike, lanes: int) -> ReturnScale:
        zero, one = jnp.float32(0), jnp.float32(1)
        return cls(jnp.float32(gamma), jnp.zeros(lanes), RunningStatistics.init(0.0), zero, one)

    def after(self, block: Block, axis: Axis) -> ReturnScale:
        def add(earlier: tuple, later: tuple) -> tuple:
            return earlier[0] * later[0], earlier[1] * later[0] + later[1]

        kept = jnp.where(block.first, 0, self.gamma)
        rewards = jax.lax.stop_gradient(jnp.where(block.valid, block.reward, 0))
        kept, added = jax.lax.associative_scan(add, (kept, rewards))
        sums = kept * own_part(self.sums, axis) + added
        statistics = self.statistics.update(sums, block.valid, axis)
        largest = jnp.maximum(self.largest, greatest(jnp.abs(sums).max(), axis))
        std = jnp.minimum(statistics.std, largest)  # one that never varied is only a floor
        unit = jnp.where(largest > 0, jnp.maximum(std, largest / MOST_UNITS), 1)
        last = sums[-1] if axis is None else jax.lax.all_gather(sums[-1], axis, tiled=True)
        return ReturnScale(self.gamma, last, statistics, largest, unit)

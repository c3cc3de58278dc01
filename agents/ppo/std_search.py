"""Finding a deviation at which the policy earns any reward.

Many robot tasks clip their reward at 0, and noisy actions earn exactly that, so no gradient says
that less noise would pay. If an early rollout is nearly without reward, the next few are collected
with the deviation halved each time. If none earns steadily, the reward is merely sparse, and the
deviation is restored. If one does, it is kept, unless one more rollout with the first deviation now
earns too: then the reward was merely late.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...utils.axes import Axis, total
from ...utils.block import Block
from ...utils.trees import select

_EARLY_PHASES, _MOST_HALVINGS = 10, 4
_STARVED, _STEADY = 0.02, 0.1  # shares of the steps that have a reward
_CURRENT = 0.5  # the share of a block that must have been collected with the present deviation


class StdSearch(NamedTuple):
    phases_left: jax.Array  # int32: in which a search may still begin
    halvings: jax.Array  # int32: made by the search under way
    candidate: (
        jax.Array
    )  # int32: the halvings that earned, while the first deviation is tried again

    @classmethod
    def init(cls) -> StdSearch:
        return cls(jnp.int32(_EARLY_PHASES), jnp.int32(0), jnp.int32(0))

    def after(self, block: Block, axis: Axis) -> tuple[StdSearch, jax.Array]:
        """The search after this rollout, and what to add to the logarithm of the deviation."""
        # Rows can wait in a collector for several phases, and tell nothing of a later deviation.
        current = block.valid & (
            (block.extras or {}).get("halvings", self.halvings) == self.halvings
        )
        rewarded, steps = ((block.reward != 0) & current).sum(0), current.sum(0)
        # Most lanes must earn, since a few may just have started in a lucky place.
        votes = jnp.where(rewarded > _STEADY * steps, 1, -1)
        sums = rewarded.sum(), steps.sum(), votes.sum(), block.valid.sum()
        rewarded, steps, votes, rows = total(sums, axis)
        begins = (self.phases_left > 0) & (rewarded < _STARVED * steps)
        earned = votes >= 0
        halves = begins | (~earned & (self.halvings > 0) & (self.halvings < _MOST_HALVINGS))
        search = StdSearch(
            phases_left=jnp.where(halves, 0, jnp.maximum(self.phases_left - 1, 0)),
            halvings=jnp.where(halves, self.halvings + 1, 0),
            candidate=earned * self.halvings,
        )
        can_tell = steps >= _CURRENT * rows
        search, kept = select(can_tell, search, self), (can_tell & ~earned) * self.candidate
        return search, math.log(2) * (self.halvings - search.halvings - kept)

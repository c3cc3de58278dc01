"""An exploration bonus: a reward for the error that a network still makes on a step."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ...utils.axes import Axis, shares, total
from ...utils.block import Block
from ...utils.settings import Positive
from ...utils.specs import Tree
from ...utils.statistics import RunningStatistics
from ..descent import Metrics, Weights
from ..model import Model
from ..parts import Stream
from .learned_reward import LearnedReward

_LEAST_ERROR = 1e-12


@dataclass(frozen=True, kw_only=True)
class Bonus(LearnedReward):
    """Its return does not end at a termination. Otherwise it would pay to avoid the goal."""

    normalize_rewards: bool = True
    """Divide the error by its usual size in the run so far, so that it suits any network."""
    reward_limit: Positive | None = None
    """The most that one step can earn, after `strength`."""

    def error(self, own: Weights, model: Model, rows: Block) -> jax.Array:
        """[...], like `rows.valid`."""
        raise NotImplementedError

    def streams(self) -> dict[str, Stream]:
        return {self.name: Stream(self.strength, self.gamma, episodic=False)}

    def first_statistics(self, model: Model) -> dict[str, Tree]:
        return super().first_statistics(model) | {"log_errors": RunningStatistics.init(0.0)}

    def learn(
        self, own: Weights, model: Model, rows: Block, key: jax.Array, axis: Axis
    ) -> tuple[Weights, Metrics]:
        own, metrics = super().learn(own, model, rows, key, axis)
        if not self.normalize_rewards:
            return own, metrics
        # A geometric mean over the phases. The untrained network's errors can be 10,000 times the
        # later ones, and would dominate a plain mean for the whole run.
        error = total((shares(rows.valid, axis) * self.error(own, model, rows)).sum(), axis)
        log_error, steps = jnp.log(jnp.maximum(error, _LEAST_ERROR)), total(rows.valid.sum(), axis)
        logs = own.statistics["log_errors"].update(log_error[None], steps[None])
        return own._replace(statistics=own.statistics | {"log_errors": logs}), metrics

    def transform(self, own: Weights, model: Model, rows: Block, key: jax.Array) -> Block:
        reward = self.error(own, model, rows)
        if self.normalize_rewards:
            reward /= jnp.exp(own.statistics["log_errors"].mean)
        if self.reward_limit:
            reward = jnp.minimum(reward, self.reward_limit / self.strength)
        return rows.with_stream(self.name, reward)

"""One policy in a JAX game, with its opponents and their ratings inside the compiled loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...agents.agent import Agent, State
from ...agents.model import Model
from ...networks.actor_critic import next_memory
from ...utils.axes import total
from ...utils.block import Block, Groups, Members
from ...utils.errors import MatineeError
from ..hardware.placement import WHOLE, Placement
from ..learners.carry import Carry, Learned, SeedSetup
from ..learners.compiled import CompiledLearner, DeviceTotals
from ..learners.compiled_collector import LaneState
from ..self_play import SelfPlay
from ..settings import RunSettings
from .lanes import GameLanes, Opponents
from .pool import Pool


class CompiledGameLearner(CompiledLearner):
    """`settings.num_envs` counts lanes, and the run records games. A group has `group_size` lanes.

    Without self-play, the other players of a turn-based game have the learner's present weights.
    """

    def __init__(
        self,
        agent: Agent,
        env: GameLanes,
        settings: RunSettings,
        placement: Placement,
        group_size: int,
    ) -> None:
        self._self_play = SelfPlay.of(settings.self_play)
        self._group_size, self._has_opponents = group_size, env.opponents > 0
        self._opponents_each = env.opponents // env.width  # teams are of one size
        super().__init__(agent, env, settings, placement)
        self.settings = dataclasses.replace(settings, num_envs=settings.num_envs // env.width)
        if self._self_play and self.host_replay:
            raise MatineeError(
                "Self-play in a JAX game needs its replay on the device. Lower capacity, or leave "
                "out replay_on."
            )

    def create(self, setup: SeedSetup) -> Carry:
        carry = super().create(setup)
        return carry._replace(opponents=self._new_pool(carry.state.model))

    def start(self, models: Callable[[Model], Model] | None = None) -> None:
        super().start(models)
        if models is not None and self._self_play:
            pool = self.placement.run(self._new_pool, (WHOLE,), WHOLE)(self.carry.state.model)
            self.carry = self.carry._replace(opponents=pool)

    def learn(
        self, carry: Carry, setup: SeedSetup, block: Block, iteration: Any, progress: Any
    ) -> tuple[Carry, Learned]:
        if self.agent.needs_groups:
            block = in_groups(block, self._group_size, carry.state.model)
        return super().learn(carry, setup, block, iteration, progress)

    def _new_pool(self, model: Model) -> Pool | None:
        return Pool.init(model, self._self_play) if self._self_play else None

    def _collection(self, state: State, lanes: LaneState, *rest: Any) -> tuple:
        if self._self_play or not self._has_opponents:
            return super()._collection(state, lanes, *rest)
        lanes, *results = super()._collection(state, _lend(lanes, Opponents((state.model,))), *rest)
        return _lend(lanes, None), *results

    def _iteration(
        self, carry: Carry, setup: SeedSetup, iteration: Any, line: Any
    ) -> tuple[Carry, DeviceTotals]:
        if not (settings := self._self_play):
            return super()._iteration(carry, setup, iteration, line)
        pool = carry.opponents
        lanes = _lend(carry.lanes, Opponents(pool.playing, pool.slot, pool.rating))
        carry = carry._replace(lanes=lanes, opponents=None)
        carry, totals = super()._iteration(carry, setup, iteration, line)
        results, model = carry.lanes.state.results, carry.state.model
        gains = pool.gains(pool, total(results.sum(0), self.placement.axis))
        pool = pool.gaining(gains).paying(gains)
        pool = pool._replace(
            since_save=pool.since_save + self.block_steps,
            since_swap=pool.since_swap + self.block_steps * self._opponents_each,
        )
        pool = pool.saved(model, pool.since_save >= settings.save_every)
        is_due = pool.since_swap >= settings.swap_every
        pool = pool.swapped(model, setup.seed, settings.latest, is_due)
        games = carry.lanes.state._replace(results=jnp.zeros_like(results), opponents=None)
        return carry._replace(lanes=carry.lanes._replace(state=games), opponents=pool), totals


def in_groups(block: Block, size: int, model: Model) -> Block:
    """The block as a group critic needs it, where each run of `size` lanes is one group."""
    shape, memory = block.valid.shape, block.memory
    if memory.size:
        memory = next_memory(model.features(block.observation, memory))
        memory = jnp.where(block.valid[..., None], memory, 0)
    goes_on = block.discount > 0  # also in the invalid row after which an agent joins
    now = Members(block.observation, block.memory, block.valid, block.valid)
    after = Members(block.next_observation, memory, goes_on, goes_on)
    now, action, after, reward = jax.tree.map(
        lambda x: x.reshape(block.valid.size // size, size, *x.shape[2:]),
        (now, block.action, after, jnp.where(block.valid, block.reward, 0)),
    )
    place = jnp.arange(block.valid.size).reshape(shape)
    return block._replace(
        reward=jnp.repeat(reward.sum(1), size).reshape(shape),
        discount=jnp.repeat(after.present.any(1), size).reshape(shape).astype(jnp.float32),
        groups=Groups(now, action, after, place, place // size),
    )


def _lend(lanes: LaneState, opponents: Opponents | None) -> LaneState:
    return lanes._replace(state=lanes.state._replace(opponents=opponents))

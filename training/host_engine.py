"""Environments outside JAX: a Python collector, and one compiled call per learning phase."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..agents.agent import Agent
from ..envs.lanes import HostLanes
from ..utils.block import Block
from ..utils.specs import EnvSpec
from .engine import CARRY, Carry, Engine, Learned, Member
from .host_collector import HostCollector
from .placement import BLOCK, COMMON, WHOLE, Placement, agree
from .settings import RunSettings
from .tally import Tally


class BlockEngine(Engine):
    """Learns from blocks that arrive as NumPy arrays, wherever they come from."""

    def __init__(
        self, agent: Agent, spec: EnvSpec, settings: RunSettings, placement: Placement
    ) -> None:
        super().__init__(agent, spec, settings, placement)
        self._learn = placement.run(
            self._learn_one, (CARRY, WHOLE, BLOCK, COMMON, COMMON), (CARRY, WHOLE), donate_argnums=0
        )

    def restore(self, carries: Sequence[Carry], iteration: int) -> None:
        # The simulator starts new episodes, which do not continue those in replay.
        sealed = [c._replace(replay=c.replay and c.replay.interrupted()) for c in carries]
        super().restore(sealed, iteration)

    def learn_from(self, block: Block, step: int, tallies: list[Tally]) -> None:
        """One learning phase on this machine's block [T, all seeds' lanes], begun at `step`."""
        if seeds := self.placement.seeds:
            block = jax.tree.map(lambda x: np.stack(np.split(x, seeds, axis=1)), block)
        if jax.process_count() > 1:
            block = self.placement.put(block, BLOCK, local=True)
        clock = np.uint32(self.iteration), np.float32(step / self.settings.steps)
        self.carry, learned = self._learn(self.carry, self._member, block, *clock)
        self.iteration += 1
        learned = Learned(*map(np.asarray, learned))
        for index, tally in enumerate(tallies):
            self.note(self.placement.member(learned, index), tally)

    def _learn_one(
        self, carry: Carry, member: Member, block: Block, iteration: Any, progress: Any
    ) -> tuple[Carry, Learned]:
        state = carry.state.replace(replay=carry.replay)
        state, learned = self.learn(member, state, block, iteration, progress)
        return Carry(state.replace(replay=None), state.replay, None), learned


class HostEngine(BlockEngine):
    def __init__(
        self, agent: Agent, env: HostLanes, settings: RunSettings, placement: Placement
    ) -> None:
        super().__init__(agent, env.spec, settings, placement)
        stacked = (placement.seeds,) if placement.seeds else ()
        state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(stacked + x.shape, x.dtype), self.shapes.state
        )
        seed, first_lane = placement.stack(self.members).seed, jax.process_index() * env.num_envs
        drop = bool(settings.drop_nonfinite)
        self._collector = HostCollector(agent, env, state, seed, first_lane, drop)

    def advance(
        self, count: int, step: int, tallies: list[Tally], should_stop: Callable[[], bool]
    ) -> None:
        if jax.process_count() > 1:  # one machine must not leave the others waiting
            should_stop = bool
        for _ in range(count):
            collected = self._collector.collect(
                self.carry.state, self.iteration, self._member.settings, should_stop
            )
            if collected is None:
                break
            block, latest = collected
            self.learn_from(block, step + tallies[0].steps, latest)
            for tally, addition in zip(tallies, latest, strict=True):
                tally.absorb(addition)
            if any(agree(all(tally.fault for tally in tallies))):
                break

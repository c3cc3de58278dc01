"""Environments outside JAX: a Python collector, and one compiled call per learning phase."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from ..agents.agent import Agent
from ..envs.lanes import HostLanes
from ..utils.block import Block
from ..utils.specs import EnvSpec
from .engine import CARRY, Carry, Engine, Learned
from .host_collector import HostCollector
from .machines import gather
from .placement import BLOCK, COMMON, WHOLE, Placement
from .settings import RunSettings
from .tally import Fault, Tally


class BlockEngine(Engine):
    """Learns from blocks that arrive as NumPy arrays, wherever they come from."""

    def __init__(
        self, agent: Agent, spec: EnvSpec, settings: RunSettings, placement: Placement
    ) -> None:
        super().__init__(agent, spec, settings, placement)
        self._learn = placement.run(
            self.learn, (CARRY, WHOLE, BLOCK, COMMON, COMMON), (CARRY, WHOLE), donate_argnums=0
        )

    def restore(self, carries: Sequence[Carry], iteration: int) -> None:
        # The simulator starts new episodes, which do not continue those in replay.
        sealed = [c._replace(replay=c.replay and c.replay.interrupted()) for c in carries]
        super().restore(sealed, iteration)

    def learn_from(self, block: Block, step: int, tallies: list[Tally]) -> None:
        """One learning phase on this machine's block [T, all seeds' lanes], begun at `step`."""
        learn = self.host_replay.learn if self.host_replay else self._learn
        self.carry, learned = learn(self.carry, *self._arguments(block, step))
        self.iteration += 1
        learned = Learned(*map(np.asarray, learned))
        for index, tally in enumerate(tallies):
            self.note(self.placement.member(learned, index), tally)

    def compile_for(self, carry: Carry, block: Block) -> None:
        """Compile the learning phase for blocks like this one, and learn nothing."""
        if not self.host_replay:
            self._learn.lower(carry, *self._arguments(block, 0)).compile()

    def _arguments(self, block: Block, step: int) -> tuple:
        if seeds := self.placement.seeds:
            block = jax.tree.map(lambda x: np.stack(np.split(x, seeds, axis=1)), block)
        if jax.process_count() > 1:
            block = self.placement.put(block, BLOCK, local=True)
        clock = np.uint32(self.iteration), np.float32(step / self.settings.steps)
        return self._member, block, *clock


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
        if not count:
            self.compile_for(
                self.carry, self._collector.rehearse(self.carry.state, self._member.settings)
            )
        if jax.process_count() > 1:  # one machine must not leave the others waiting
            should_stop = bool
        for _ in range(count):
            collected = self._collector.collect(
                self.carry.state, self.iteration, self._member.settings, should_stop
            )
            if collected is None:
                break
            block, latest = collected
            if jax.process_count() > 1:  # so that all count, schedule and stop alike
                latest = [self._on_all_machines(tally) for tally in latest]
            self.learn_from(block, step + tallies[0].steps, latest)
            for tally, addition in zip(tallies, latest, strict=True):
                tally.absorb(addition)
            if all(tally.fault for tally in tallies):
                break

    def _on_all_machines(self, own: Tally) -> Tally:
        whole, parts = Tally(), gather(vars(own))
        for part in parts:
            whole.absorb(Tally(**part | {"fault": None}))
        for field, after, lane in filter(None, (part["fault"] for part in parts)):
            time = (after - 1) // (self.num_envs // len(parts))
            fault = Fault(field, time * self.num_envs + lane + 1, lane)
            whole.fault = min(whole.fault or fault, fault, key=lambda first: first.after)
        return whole

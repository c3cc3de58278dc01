"""JAX environments: collection and learning as one compiled loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..agents.agent import Agent
from ..envs.lanes import EMPTY_MASK, CompiledLanes, faults
from .compiled_collector import Report, collect, start_lanes
from .engine import CARRY, Carry, Engine, Learned, Member
from .host_replay import HostReplay
from .keys import COLLECT, RESET, key_for
from .placement import BLOCK, COMMON, LANES, WHOLE, Placement
from .settings import RunSettings
from .tally import Fault, Tally

_NEVER = np.iinfo(np.int32).max


class Collected(NamedTuple):
    """What some blocks held, per lane."""

    episodes: dict[str, Any]  # name: [L, 2], a sum and a count
    dropped: Any
    fault: Any  # the lane's step at the first fault times the number of kinds, plus the kind

    def then(self, later: "Collected") -> "Collected":
        episodes = optax.tree.add(self.episodes, later.episodes)
        fault = jnp.minimum(self.fault, later.fault)
        return Collected(episodes, self.dropped + later.dropped, fault)


class CompiledEngine(Engine):
    def __init__(
        self, agent: Agent, env: CompiledLanes, settings: RunSettings, placement: Placement
    ) -> None:
        self.env, self._faults = env, faults(env.spec)
        super().__init__(agent, env.spec, settings, placement)
        self.loop = placement.run(
            self._loop, (CARRY, WHOLE, COMMON, COMMON, COMMON), (CARRY, WHOLE), donate_argnums=0
        )
        self._collect = placement.run(
            self.collect, (CARRY, WHOLE, COMMON, COMMON), (CARRY, BLOCK, LANES), donate_argnums=0
        )

    def create(self, member: Member) -> Carry:
        carry, key = super().create(member), key_for(member.seed, RESET)
        return carry._replace(lanes=start_lanes(self.env, carry.state, key, self.num_envs))

    def arguments(self, count: int, step: int) -> tuple:
        """For `loop`, after the carry."""
        # Progress depends on the iteration alone, not on how the run is cut into calls.
        line = step - self.iteration * self.block_steps, self.block_steps
        progress = np.array([x / self.settings.steps for x in line], np.float32)
        return self._member, np.uint32(self.iteration), np.int32(count), progress

    def advance(
        self, count: int, step: int, tallies: list[Tally], should_stop: Callable[[], bool]
    ) -> None:
        if self.host_replay:
            return self._advance_in_steps(self.host_replay, count, step, tallies[0])
        self.finish_compiling()
        self.carry, results = self.loop(self.carry, *self.arguments(count, step))
        self.iteration += count
        results = jax.device_get(results)
        for index, tally in enumerate(tallies):
            collected, learned = self.placement.member(results, index)
            tally.absorb(self.tally(collected, count))
            self.note(learned, tally)

    def tally(self, collected: Collected, count: int) -> Tally:
        tally = Tally(steps=count * self.block_steps, dropped=int(collected.dropped.sum()))
        for name, pairs in collected.episodes.items():
            tally.add(name, *pairs.sum(0, dtype=float))
        lane = int((collected.fault // len(self._faults)).argmin())
        if collected.fault[lane] != _NEVER:
            time, kind = divmod(int(collected.fault[lane]), len(self._faults))
            tally.fault = Fault(self._faults[kind], time * self.num_envs + lane + 1, lane)
        return tally

    def collect(self, carry: Carry, member: Member, iteration: Any, index: Any) -> tuple:
        """The carry, block and `Collected` of a call's `index`-th iteration."""
        agent, key = (
            self.agent.with_traced(member.settings),
            key_for(member.seed, COLLECT, iteration),
        )
        axes = self.placement.axis, self.placement.batch_axis
        lanes, block, report = collect(agent, self.env, carry.state, carry.lanes, key, *axes)
        return carry._replace(lanes=lanes), block, self._digest(report, index)

    def _compile(self, carry: Carry) -> None:
        self.loop.lower(carry, *self.arguments(0, 0)).compile()

    def _advance_in_steps(self, replay: HostReplay, count: int, step: int, tally: Tally) -> None:
        for _ in range(count):
            member, iteration, _, line = self.arguments(1, step + tally.steps)
            moving, block, collected = self._collect(
                self.carry._replace(replay=None), member, iteration, np.int32(0)
            )
            carry = moving._replace(replay=self.carry.replay)
            progress = line[0] + line[1] * np.float32(iteration)
            self.carry, learned = replay.learn(carry, member, block, iteration, progress)
            self.iteration += 1
            latest = self.tally(jax.device_get(collected), 1)
            self.note(jax.device_get(learned), latest)
            tally.absorb(latest)

    def _loop(self, carry: Carry, member: Member, start: Any, count: Any, line: Any) -> tuple:
        @jax.jit  # traced once, for the results' shapes and for the loop
        def iterate(carry: Carry, index: jax.Array) -> tuple[Carry, Collected, Learned]:
            iteration = start + index.astype(jnp.uint32)
            carry, block, collected = self.collect(carry, member, iteration, index)
            carry, learned = self.phase(
                carry, member, block, iteration, line[0] + line[1] * iteration
            )
            return carry, collected, learned

        def body(index: jax.Array, loop: tuple[Carry, Collected, Learned]) -> tuple:
            carry, collected, learned = iterate(loop[0], index)
            return carry, loop[1].then(collected), loop[2].then(learned)

        shapes = jax.eval_shape(iterate, carry, jnp.int32(0))[1:]
        collected, learned = jax.tree.map(jnp.zeros_like, shapes)
        collected = collected._replace(fault=collected.fault + _NEVER)
        carry, collected, learned = jax.lax.fori_loop(
            jnp.int32(0), count, body, (carry, collected, learned)
        )
        if self.placement.axis:
            collected = jax.lax.all_gather(collected, self.placement.axis, tiled=True)
        return carry, (collected, learned)

    def _digest(self, report: Report, index: jax.Array) -> Collected:
        episodes = {}
        for name, values in report.scalars.items():
            counted = report.finished & jnp.isfinite(values)
            pairs = jnp.stack([jnp.where(counted, values, 0), counted], -1, dtype=jnp.float32)
            episodes[name] = pairs.sum(0)
        dropped = (report.fault > EMPTY_MASK) & bool(self.settings.drop_nonfinite)
        steps = len(report.fault)
        when = (index * steps + jnp.arange(steps))[:, None] * len(self._faults) + report.fault
        fault = jnp.where((report.fault > 0) & ~dropped, when, _NEVER).min(0)
        return Collected(episodes, dropped.sum(0), fault)

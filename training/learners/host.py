"""Environments outside JAX: a Python collector, and one compiled call per learning phase."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...agents.agent import Agent, State
from ...envs.lanes import HostLanes
from ...envs.parameters import Parameter
from ...utils.block import Block
from ...utils.specs import EnvSpec
from ..hardware.machines import gather
from ..hardware.placement import BLOCK, COMMON, LANES, WHOLE, Placement
from ..interrupts import Interrupts
from ..settings import RunSettings
from .base import Learner
from .carry import CARRY, Carry, Learned
from .host_collector import HostCollector
from .summary import Fault, Summary

_Outcome = tuple[State, list[bool]]  # of a learning phase: the state, and which seeds have failed


class BlockLearner(Learner):
    """Learns from blocks that arrive as NumPy arrays, wherever they come from."""

    def __init__(
        self, agent: Agent, spec: EnvSpec, settings: RunSettings, placement: Placement
    ) -> None:
        super().__init__(agent, spec, settings, placement)
        parts = WHOLE, WHOLE, LANES, WHOLE, BLOCK, COMMON, COMMON
        # The weights are not donated, so they can go on acting during the phase.
        self._learn = placement.run(self._phase, parts, (CARRY, WHOLE), donate=(1, 2))

    def restore(self, carries: Sequence[Carry], iteration: int) -> None:
        # The simulator starts new episodes, which do not continue those in replay.
        sealed = [c._replace(replay=c.replay and c.replay.interrupted()) for c in carries]
        super().restore(sealed, iteration)

    def learn_from(self, block: Block, step: int, summaries: list[Summary]) -> None:
        """One learning phase on this machine's block [T, all seeds' lanes], begun at `step`."""
        self.finish_compiling()
        arguments = self._arguments(block, step)
        if self.host_replay:
            self.carry, learned = self.host_replay.learn(self.carry, *arguments)
        else:
            self.carry, learned = self._learn(*_apart(self.carry), *arguments)
        self.iteration += 1
        learned = Learned(*map(np.asarray, learned))
        for index, summary in enumerate(summaries):
            self.note(self.placement.of_seed(learned, index), summary)

    def programs(self, carry: Carry) -> Iterator[tuple[Any, tuple]]:
        if self.host_replay:  # which compiles its own functions
            return
        lanes = self.num_envs * len(self.setups) // jax.process_count()
        row = jax.eval_shape(functools.partial(_blank_row, self.agent), self.shapes.state)
        shape = self.block_steps // self.num_envs, lanes
        block = jax.tree.map(lambda x: np.zeros(shape + x.shape[1:], x.dtype), row)
        yield self._learn, (*_apart(carry), *self._arguments(block, 0))

    def _phase(self, state: State, optimizer: Any, replay: Any, *rest: Any) -> tuple:
        return self.phase(Carry(state.replace(optimizer=optimizer), replay, None), *rest)

    def _arguments(self, block: Block, step: int) -> tuple:
        if seeds := self.placement.seeds:
            block = jax.tree.map(lambda x: np.stack(np.split(x, seeds, axis=1)), block)
        if jax.process_count() > 1:
            block = self.placement.put(block, BLOCK, local=True)
        clock = np.uint32(self.iteration), np.float32(self.progress(step))
        return self._setup, block, *clock


class HostLearner(BlockLearner):
    """An off-policy agent learns on a second thread, while its weights of before go on acting."""

    def __init__(
        self, agent: Agent, env: HostLanes, settings: RunSettings, placement: Placement
    ) -> None:
        super().__init__(agent, env.spec, settings, placement)
        seed, first_lane = placement.stack(self.setups).seed, jax.process_index() * env.num_envs
        drop = bool(settings.drop_nonfinite)
        state, options = self.placed_shapes().state, placement.exact_options
        self._collector = HostCollector(
            agent, env, state, seed, first_lane, drop, options, settings.stagger
        )
        self._acting: State | None = None
        # One thread for good: each new one would have the allocator fetch fresh memory.
        self._thread = ThreadPoolExecutor(1)

    def advance(
        self, count: int, step: int, summaries: list[Summary], interrupts: Interrupts
    ) -> None:
        """Make up to `count` iterations from `step`. A `count` of 0 only compiles.

        Each seed's empty summary is filled on the way, and is right even if an environment raises.
        """
        if not count:
            self._collector.rehearse(self.carry.state, self._setup.settings)
            self.finish_compiling()
        is_alone = jax.process_count() == 1
        learn = functools.partial(self._learn_after, step, summaries)
        self._acting = self._acting or self.carry.state
        phase: Future[_Outcome] = Future()
        phase.set_result((self.carry.state, [False] * len(summaries)))
        with contextlib.ExitStack() as ending:
            ending.callback(lambda: phase.result())
            for iteration in range(self.iteration, self.iteration + count):
                if (collected := self._collect(iteration, interrupts)) is None:
                    break
                block, latest = collected
                broken = [bool(summary.fault) for summary in latest]
                if is_alone and self.agent.off_policy:
                    earlier, phase = phase, self._thread.submit(learn, block, latest, phase)
                    self._acting, failed = earlier.result()
                else:
                    self._acting, failed = learn(block, latest, phase)
                if all(map(operator.or_, broken, failed, strict=True)):
                    break

    def restore(self, carries: Sequence[Carry], iteration: int) -> None:
        super().restore(carries, iteration)
        self._acting = None

    def set_parameters(self, values: Mapping[str, Parameter]) -> None:
        self._collector.set_parameters(values)

    def _collect(
        self, iteration: int, interrupts: Interrupts
    ) -> tuple[Block, list[Summary]] | None:
        """None if a signal came, to any machine, even while an environment hangs."""
        assert self._acting
        arguments = self._acting, iteration, self._setup.settings, interrupts
        collect = functools.partial(self._collector.collect, *arguments)
        collected = interrupts.unless_stopped(collect, is_patient=True)
        if jax.process_count() == 1:
            return collected
        parts = gather(collected and vars(collected[1][0]))  # so that all count and stop alike
        return (collected[0], [self._on_all_machines(parts)]) if all(parts) else None

    def _learn_after(
        self,
        step: int,
        summaries: list[Summary],
        block: Block,
        latest: list[Summary],
        earlier: Future[_Outcome],
    ) -> _Outcome:
        """Learn from `block`, and add its `latest` summaries to those of the call from `step`."""
        earlier.result()  # raises if that phase did, since this block would leave a gap
        self.learn_from(block, step + summaries[0].steps, latest)
        steps = max(addition.steps for addition in latest)  # the seeds share one clock
        for summary, addition in zip(summaries, latest, strict=True):
            summary.absorb(dataclasses.replace(addition, steps=steps))
        return self.carry.state, [bool(summary.fault) for summary in summaries]

    def _on_all_machines(self, parts: list[Any]) -> Summary:
        whole = Summary()
        for part in parts:
            whole.absorb(Summary(**part | {"fault": None}))
        for field, after, lane in filter(None, (part["fault"] for part in parts)):
            time = (after - 1) // (self.num_envs // len(parts))
            fault = Fault(field, time * self.num_envs + lane + 1, lane)
            whole.fault = min(whole.fault or fault, fault, key=lambda first: first.after)
        return whole


def _blank_row(agent: Agent, state: State) -> Block:
    """One lane's row, with the shapes and types that a collector gives."""
    row = jax.tree.map(lambda x: jnp.asarray(x)[None], agent.blank_row(state.model))
    noise = agent.noise(state, jax.random.key(0), 1)
    action, extras, _ = agent.act(state, row.observation, row.mask, row.memory, noise)
    return row._replace(
        action=action, extras=extras, next_observation=row.observation, next_mask=row.mask
    )


def _apart(carry: Carry) -> tuple:
    return carry.state.replace(optimizer=None), carry.state.optimizer, carry.replay

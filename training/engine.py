"""What the two ways of running an agent share: its state on the devices, and one learning step."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from ..agents.agent import Agent, State
from ..agents.model import Model
from ..utils.backend import on_accelerator
from ..utils.block import Block
from ..utils.errors import MatineeError
from ..utils.specs import EnvSpec, Tree
from .host_replay import HostReplay
from .interrupts import Interrupts
from .keys import INIT, LEARN, key_for
from .placement import LANES, WHOLE, Placement
from .settings import RunSettings
from .tally import Fault, Tally

_RESERVED = (
    *("step", "seed", "updates", "dropped", "seconds", "steps_per_second"),
    *("episodes", "episode_return", "episode_length", "eval_return", "eval_length"),
)


class Member(NamedTuple):
    """What sets one seed of a program apart."""

    seed: Any
    settings: dict[str, Any]


class Carry(NamedTuple):
    """All that changes during a run, and so all that a checkpoint holds."""

    state: Any  # the agent's, less its replay
    replay: Any
    lanes: Any  # None for host environments


CARRY = Carry(WHOLE, LANES, LANES)


class Learned(NamedTuple):
    """The metrics of some learning phases. Each vector has an entry per name."""

    sums: Any  # weighted
    weight: Any  # the gradient steps, or the phases of an agent that counts none
    updates: Any
    spoiled: Any  # bool: not finite in the first phase where any was not
    sound_phases: Any  # how many came before that one

    def then(self, later: "Learned") -> "Learned":
        was_spoiled = self.spoiled.any()
        return Learned(
            self.sums + later.sums,
            self.weight + later.weight,
            self.updates + later.updates,
            jnp.where(was_spoiled, self.spoiled, later.spoiled),
            self.sound_phases + later.sound_phases * ~was_spoiled,
        )


class Engine(ABC):
    """Advances a run by whole iterations: one block collected, then one learning phase."""

    runs_ahead = False  # whether it can `queue`

    def __init__(
        self, agent: Agent, spec: EnvSpec, settings: RunSettings, placement: Placement
    ) -> None:
        assert agent.rollout and settings.num_envs and settings.steps
        self.agent, self.spec, self.settings, self.placement = agent, spec, settings, placement
        self.num_envs, self.block_steps = settings.num_envs, agent.rollout * settings.num_envs
        self.steps, self.iteration = settings.steps, 0
        self.metric_names: list[str] = []  # known once `learn` has been traced
        self.members = [
            Member(
                np.uint32(settings.seed + index),
                {name: np.float32(values[index]) for name, values in settings.sweep.items()},
            )
            for index in range(settings.seeds or 1)
        ]
        self._member = placement.put(placement.stack(self.members), WHOLE)
        self._create = jax.jit(self.create)  # traced once, for the shapes and for the arrays
        self.shapes: Carry = jax.eval_shape(self._create, self.members[0])
        self.host_replay = HostReplay.if_needed(self)
        self._compiling: dict[Any, Future[Any]] | None = None

    def create(self, member: Member) -> Carry:
        """One seed's first carry, without lanes."""
        agent = self.agent.with_traced(member.settings)
        state = agent.init(self.spec, key_for(member.seed, INIT), self.num_envs)
        return Carry(state.replace(replay=None), state.replay, None)

    def start(self, models: Model | None = None) -> None:
        """Begin a run, perhaps from the weights and statistics of `models` in every seed."""

        self.compile_early()  # while the weights are drawn

        def on_devices(member: Member) -> Carry:
            carry = self._create(member)
            return carry._replace(replay=None) if self.host_replay else carry

        self.carry: Carry = self.placement.create(on_devices, CARRY)(self._member)
        if self.host_replay:
            self.carry = self.carry._replace(replay=self.host_replay.create())
        if models is not None:
            model = self.placement.put(self.placement.stack([models] * len(self.members)), WHOLE)
            self.carry = self.carry._replace(state=self.agent.adopt(self.carry.state, model))

    def restore(self, carries: Sequence[Carry], iteration: int) -> None:
        """Continue a run from each seed's host arrays."""
        carry = self.placement.stack(carries)
        if self.host_replay:
            replay = jax.device_put(carry.replay, self.host_replay.device, may_alias=False)
            carry = self.placement.put(carry._replace(replay=None), CARRY)._replace(replay=replay)
        self.carry = carry if self.host_replay else self.placement.put(carry, CARRY)
        self.iteration = iteration

    def placed_shapes(self) -> Carry:
        """The carry's shapes with their places on the devices, to compile without any array."""
        seeds = (self.placement.seeds,) if self.placement.seeds else ()
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(seeds + x.shape, x.dtype), self.shapes)
        return self.placement.placed(shapes, CARRY)

    def compile_early(self, *first: tuple[Any, tuple]) -> None:
        """Begin to compile the programs, after any that come `first`, if that is still to do.

        They are traced here, since a user's code may not bear two threads. XLA works on others.
        """
        if self._compiling is not None:
            return
        pool, compiling = ThreadPoolExecutor(), {}
        for program, arguments in itertools.chain(first, self.programs(self.placed_shapes())):
            compiling[program] = pool.submit(program.lower(*arguments).compile)
            if jax.process_count() > 1:  # machines must compile in the same order
                compiling[program].result()
        pool.shutdown(wait=False)
        self._compiling = compiling

    def finish_compiling(self) -> None:
        self.compile_early()
        for program in self._compiling or ():
            self.compiled(program)

    def compiled(self, program: Any) -> Callable:
        self.compile_early()
        assert self._compiling
        return self._compiling[program].result()

    @abstractmethod
    def programs(self, carry: Carry) -> Iterator[tuple[Any, tuple]]:
        """The jitted functions that take long to compile, each with arguments for this carry."""

    def snapshot(self, index: int) -> Carry:
        return self.placement.member(self.carry, index)

    def model(self, index: int) -> Model:
        """A copy on the host, which later updates leave alone."""
        return jax.tree.map(np.array, self.placement.member(self.carry.state.model, index))

    def figures(self) -> dict[str, float]:
        """Whatever else belongs in the row of metrics that is being written."""
        return {}

    @abstractmethod
    def advance(self, count: int, step: int, tallies: list[Tally], interrupts: Interrupts) -> None:
        """Make up to `count` iterations from environment step `step`.

        Each seed's empty tally is filled on the way, so it is right even if an environment raises.
        A `count` of 0 only compiles.
        """

    def queue(self, count: int, step: int, iteration: int) -> None:
        """Begin the work of a later `advance`. Until all of those are made, leave `carry` alone."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Wait for the work that was begun, and give it up."""

    def learn(
        self, carry: Carry, member: Member, block: Block, iteration: Any, progress: Any
    ) -> tuple[Carry, Learned]:
        """One seed's learning phase on one device."""
        agent, key = self.agent.with_traced(member.settings), key_for(member.seed, LEARN, iteration)
        before = carry.state.replace(replay=carry.replay)
        state, metrics = agent.learn(before, block, key, progress, self.placement.axis)
        learned = self.summarize(metrics, before, state)
        return Carry(state.replace(replay=None), state.replay, carry.lanes), learned

    @property
    def phase(self) -> Callable[..., tuple[Carry, Learned]]:
        """`learn`, in the form that is quickest here."""
        # One seed's update fits a CPU's cache, and all seeds' at once does not. Replay would be
        # copied on its way through the loop over seeds.
        in_turn = not on_accelerator() and self.placement.seeds and self.shapes.replay is None
        return sequential_vmap(self.learn) if in_turn else self.learn

    def summarize(self, metrics: dict[str, Tree], before: State, after: State) -> Learned:
        for name, value in metrics.items():
            if name in _RESERVED:
                raise MatineeError(f"Each row has its own {name}. Give the metric another name.")
            if shape := jnp.shape(value):
                raise MatineeError(f"The metric {name} has the shape {shape}. Report one number.")
        self.metric_names = sorted(metrics)
        values = jnp.array([metrics[name] for name in self.metric_names], jnp.float32)
        updates = (after.updates - before.updates).astype(jnp.int32)
        # Only while replay fills does a phase without gradient steps have nothing to report.
        can_idle = before.replay is not None and after.updates is not before.updates
        weight = updates if can_idle else jnp.maximum(updates, 1)
        values = jnp.where(weight > 0, values, 0)
        spoiled = ~jnp.isfinite(values)
        sound = (~spoiled.any()).astype(jnp.int32)
        return Learned(values * weight, weight, updates, spoiled, sound)

    def note(self, learned: Learned, tally: Tally) -> None:
        """Enter one seed's metrics, given as host arrays, in its tally."""
        tally.updates += int(learned.updates)
        for name, total in zip(self.metric_names, learned.sums.tolist(), strict=True):
            tally.add(name, total, int(learned.weight))
        after = (int(learned.sound_phases) + 1) * self.block_steps
        if learned.spoiled.any() and not (tally.fault and tally.fault.after <= after):
            names = [
                name for name, bad in zip(self.metric_names, learned.spoiled, strict=True) if bad
            ]
            tally.fault = Fault(", ".join([n for n in names if "loss" in n] or names), after)

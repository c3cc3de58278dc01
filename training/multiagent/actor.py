"""Acting for however many agents ask, through one compiled call of a fixed width."""

import copy
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ...agents.agent import Agent, State
from ...agents.model import Model
from ...agents.policy import Policy
from ...envs.records import Records
from ...networks.distributions import Hybrid
from ...utils.actions import Action
from ...utils.specs import EnvSpec, Tree, has_images, map_leaves
from ..learners.host_actor import HostActor
from .pool import actor_of

_NOISE_CALLS = 256
# A padded row of numbers costs next to nothing, but on a CPU a padded image costs a whole one.
_LEAST_WIDTH, _MOST_WIDTH, _CPU_IMAGE_WIDTH = 16, 256, 8


class Choice(NamedTuple):
    """A row for each decision."""

    for_game: Tree
    memory: np.ndarray  # as it was before the step
    action: Action
    extras: Tree
    next_memory: Any = None


@dataclass(frozen=True, kw_only=True)
class _Frozen(Agent):
    """Needs only the actor's weights. If it `is_random`, it takes any legal action instead."""

    is_random: bool = False

    def act(
        self, state: State, observation: Tree, mask: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> tuple[Action, Tree, jax.Array]:
        if self.is_random:
            return Hybrid.uniform_sample(state.model.layout, mask, noise), None, memory
        distribution, own = Policy(state.model).distribution(observation, mask, memory)
        return distribution.sample(noise), None, jnp.tile(own, 2)


class Actor:
    """Keeps each agent's memory. `crowd` is about how many agents decide at once.

    Noise follows from `seed` and `start`. With `deterministic` there is none.
    """

    def __init__(
        self, agent: Agent, state: State, crowd: int, seed: int, start: int, deterministic: bool
    ) -> None:
        self._width = min(_LEAST_WIDTH * -(-max(crowd, 1) // _LEAST_WIDTH), _MOST_WIDTH)
        if has_images(state.model.spec) and jax.default_backend() == "cpu":
            self._width = _CPU_IMAGE_WIDTH
        self._actor = HostActor(agent, state, self._width)
        self._inputs, outputs = jax.tree.map(lambda x: x[0], self._actor.buffers(1))
        self._outputs, self._structure = jax.tree.flatten(outputs)
        self._deterministic, self._blank = deterministic, np.zeros_like(self._inputs.memory[0])
        self.restart(seed, start)
        self.use(state)

    @classmethod
    def of_model(cls, model: Model, crowd: int, seed: int, deterministic: bool) -> Self:
        """For a policy that no longer learns."""
        return cls(_Frozen(rollout=_NOISE_CALLS), _state(model), crowd, seed, 0, deterministic)

    @classmethod
    def random(cls, spec: EnvSpec, crowd: int, seed: int) -> Self:
        """For a player to whom all legal actions are alike."""
        agent = _Frozen(rollout=_NOISE_CALLS, hidden=(), is_random=True)
        shapes = jax.eval_shape(lambda: agent.init_model(spec, jax.random.key(0)))
        model = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        return cls(agent, _state(model), crowd, seed, 0, deterministic=False)

    def twin(self, model: Model, seed: int) -> Self:
        """One like an actor `of_model`, with other weights, that shares its compiled code."""
        other = copy.copy(self)
        other._actor = copy.copy(self._actor)
        other.restart(seed)
        other.use_model(model)
        return other

    def restart(self, seed: int, start: int = 0) -> None:
        """Forget all agents, and draw the noise of this seed."""
        self._seed, self._draws = np.uint32(seed), start
        self._noise: np.ndarray = np.zeros(0)
        self._memories: dict[int, np.ndarray] = {}

    def use_model(self, model: Model) -> None:
        self.use(_state(model))

    def use(self, state: State) -> None:
        self._actor.use(state, {})

    def act(self, records: Records) -> Choice:
        decisions, inputs = records.decisions, self._inputs
        count, memory = len(decisions.agent), self._recall(records)
        seen = map_leaves(lambda _, view, x: x, inputs.observation, decisions.observation)
        pairs = list(zip(*map(jax.tree.leaves, (inputs.observation, seen)), strict=True))
        pairs += (inputs.mask, decisions.mask), (inputs.memory, memory)
        results = [np.empty((count, *x.shape[1:]), x.dtype) for x in self._outputs]
        for start in range(0, count, self._width):
            size = min(self._width, count - start)
            for view, values in pairs:
                view[:size] = values[start : start + size]
            if not self._deterministic:
                inputs.noise[:] = self._next_noise()
            self._actor.act(0)
            for result, view in zip(results, self._outputs, strict=True):
                result[start : start + size] = view[:size]
        outputs = jax.tree.unflatten(self._structure, results)
        if memory.size:
            self._memories.update(zip(decisions.agent.tolist(), outputs.memory, strict=True))
        for_game, action, extras, next_memory = outputs
        return Choice(for_game, memory, action, extras, next_memory)

    def _recall(self, records: Records) -> np.ndarray:
        agents, size = records.decisions.agent, len(self._blank)
        if not size:
            return np.empty((len(agents), 0), np.float32)
        fresh = records.lost, records.terminals.agent, agents[records.decisions.first]
        for agent in np.concatenate(fresh).tolist():
            self._memories.pop(agent, None)
        rows = [self._memories.get(agent, self._blank) for agent in agents.tolist()]
        return np.array(rows, np.float32).reshape(-1, size)

    def _next_noise(self) -> np.ndarray:
        if not len(self._noise):
            self._noise = self._actor.noise(self._seed, self._draws % 2**32, _NOISE_CALLS)
            self._draws += 1
        noise, self._noise = self._noise[0], self._noise[1:]
        return noise


def share_out(records: Records, actors: Sequence[Actor], chosen: np.ndarray) -> Tree:
    """The game's actions, where `chosen` [decisions] has the index of each one's actor.

    A row with any other number is left as zeros.
    """
    actions = None
    for index, actor in enumerate(actors):
        rows = chosen == index
        own = actor.act(records._replace(decisions=records.decisions.take(rows))).for_game
        if actions is None:
            actions = jax.tree.map(lambda x: np.zeros((len(chosen), *x.shape[1:]), x.dtype), own)
        for whole, part in zip(jax.tree.leaves(actions), jax.tree.leaves(own), strict=True):
            whole[rows] = part
    return actions


def actor_seed(seed: int, role: str) -> int:
    """Two players with the same noise would make their random choices together."""
    return zlib.crc32(role.encode(), seed)


def _state(model: Model) -> State:
    return jax.device_put(State(actor_of(model), (), jnp.uint32(0)))

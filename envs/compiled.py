"""The protocol for an environment written in JAX, and the lanes that run any such environment."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete, Space

from ..utils.backend import on_accelerator
from ..utils.errors import MatineeError
from ..utils.settings import Count, check
from ..utils.specs import MASK, EnvSpec, Tree, branch_sizes, leaves, map_leaves
from ..utils.trees import select
from ..utils.values import conform, conform_mask
from . import restarts
from .cost import count_operations
from .declare import declare
from .lanes import CACHE, EMPTY_MASK, CompiledLanes, Physics, Step
from .settings import EnvSettings
from .spaces import from_space, from_spaces
from .state_layout import StateLayout, as_arrays

# `fold_in(key, i)` equals `split(key)[i]`, so this must exceed any split that a step makes.
_RESET_STREAM = 2**31 - 1
# In operations. Classic control has under 200 in a step or a reset, and physics over 6,000.
_CHEAP_RESET, _SLOW_STEP = 500, 5000
_STEPS_PER_CHEAP_RESET = 20


@runtime_checkable
class JaxEnv(Protocol):
    """One environment, unbatched, as two pure functions. It needs no base class.

    It may also have:

    - `max_episode_steps`, a time limit;
    - `action_masks(state)`, unless the observation or `info` has an `action_mask` entry;
    - `render(state)`, which gets NumPy arrays and returns a uint8 picture [H, W, 3];
    - `restart(key, state)`, used in place of `reset` after a lane's first episode, to carry
      something over from the last state;
    - `restarts_early = True`, if `restart` reads nothing that `step` changes;
    - `images`, `entities`, `privileged`, `arguments` and `action_bounds`, as in `EnvSettings`.
    """

    @property
    def observation_spec(self) -> Tree:
        """A spec tree or a Gymnasium space."""

    @property
    def action_spec(self) -> Tree:
        """A spec tree or a Gymnasium space."""

    def reset(self, key: jax.Array) -> tuple[Any, ...]:
        """`(state, observation)`, and optionally `info`. The state is any tree of numbers."""

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        """`(state, observation, reward, terminated, info)`, without resetting.

        `info["truncated"]` ends the episode as a time limit does. The other scalars in the `info`
        of an episode's last step are logged.
        """


class JaxLanes(CompiledLanes):
    """Copies of a `JaxEnv`, with the time limit, resets and guards added.

    The state holds the environment's `arrays`, each episode's `steps`, the `key` of each lane's
    next start, and perhaps a cache of those starts. A start that was faulty is marked by the
    negated fault in `steps`, and is reported by the following step.
    """

    def __init__(self, env: JaxEnv, settings: EnvSettings | None = None) -> None:
        settings = settings or EnvSettings()
        if missing := [n for n in vars(JaxEnv) if not n.startswith("_") and not hasattr(env, n)]:
            raise MatineeError(f"A JAX environment needs {missing}; {type(env).__name__} has none.")
        self.env = env
        limit = settings.max_episode_steps or getattr(env, "max_episode_steps", None)
        self.max_episode_steps = check("max_episode_steps", limit, Count | None)

        key = jax.eval_shape(jax.random.key, 0)
        state, _, mask = _trace("reset", self._begin, key, None).out_info
        self.spec = declare(_spec(env, masked=mask is not None), settings, env)
        self._layout = StateLayout.of(state)
        self._step_cost, self._restart_cost = map(count_operations, self._settle_types(key))
        if isinstance(physics := getattr(env, "physics", None), Physics):
            self.physics = physics
        self.is_slow = bool(self.physics) or self._step_cost > _SLOW_STEP
        cheap = max(_CHEAP_RESET, self._step_cost // _STEPS_PER_CHEAP_RESET)
        self._restart_is_cheap = self._restart_cost <= cheap
        self.is_light = self._restart_is_cheap and not self.is_slow
        can_keep = getattr(env, "restarts_early", not hasattr(env, "restart"))
        self._keeps_spares = can_keep and not self._restart_is_cheap

    def reset(self, keys: jax.Array) -> tuple[Tree, Tree, jax.Array]:
        episode, observation, mask = starts = jax.vmap(self._start)(keys)
        cache = {CACHE: restarts.no_spares(starts)} if self._keeps_spares else {}
        return episode | cache | {"key": jax.random.key_data(keys)}, observation, mask

    def step(
        self, keys: jax.Array, state: Tree, action: Tree, batch_axis: str | None = None
    ) -> tuple[Tree, Step]:
        episode, step = jax.vmap(self._advance)(keys, _episode(state), action)
        ended, going_on, cache = step.ended, (episode, step.observation, step.mask), {}

        def draw() -> Tree:
            own = jax.random.wrap_key_data(state["key"], impl=jax.random.key_impl(keys))
            return jax.vmap(self._restart)(own, episode)

        if self._keeps_spares:
            now, cache[CACHE] = restarts.from_spares(
                ended, draw, going_on, batch_axis, state[CACHE]
            )
        elif self._restart_is_cheap and on_accelerator():
            now = restarts.on_every_step(ended, draw, going_on)
        else:
            now = restarts.on_demand(ended, draw, going_on, batch_axis)
        key = jnp.where(ended[:, None], jax.random.key_data(keys), state["key"])
        return now[0] | cache | {"key": key}, step._replace(observation=now[1], mask=now[2])

    def step_within_episode(self, keys: jax.Array, state: Tree, action: Tree) -> tuple[Tree, Step]:
        episode, step = jax.vmap(self._advance)(keys, _episode(state), action)
        # An environment need not be able to step on from its end, so the last step is repeated.
        return state | select(step.ended, _episode(state), episode), step

    def staggered(self, state: Tree) -> Tree:
        steps, limit = state["steps"], self.max_episode_steps
        if limit is None:
            return state
        groups = len(steps)
        if not (self._keeps_spares or self._restart_is_cheap):  # each group pays for a restart
            affordable = limit * self._step_cost // (_STEPS_PER_CHEAP_RESET * self._restart_cost)
            groups = min(max(affordable, 1), groups)
        head_starts = np.arange(len(steps)) % groups * limit // groups
        return state | {"steps": jnp.where(steps < 0, steps, head_starts.astype(np.int32))}

    def elapsed(self, state: Tree) -> jax.Array:
        return state["steps"]

    def render(self, state: Tree) -> np.ndarray:
        if not hasattr(self.env, "render"):
            raise MatineeError(f"To be recorded, {type(self.env).__name__} needs render(state).")
        first = [np.asarray(x)[0] for x in state["arrays"]]
        picture = np.asarray(self.env.render(self._layout.unpack(first)))
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
            raise MatineeError(
                f"render must return uint8[H, W, 3], not {picture.dtype}{list(picture.shape)}."
            )
        return picture

    def _settle_types(self, key: jax.ShapeDtypeStruct) -> tuple[Any, Any]:
        """Widen the state's types until they stay the same, and check all else that is returned.

        Returns the jaxprs of a step and of a restart.
        """
        action = map_leaves(
            lambda _, leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.int32), self.spec.action
        )
        previous = None
        while previous != self._layout:
            previous = self._layout
            state = previous.structure.unflatten(previous.leaves)
            step = _trace("step", self._transition, key, state, action)
            restart = _trace("restart", self._begin, key, state)
            self._layout = previous.widened(step.out_info[0]).widened(restart.out_info[0])
        _trace("reset", self._start, key)
        return step.jaxpr, restart.jaxpr

    def _begin(self, key: jax.Array, last: Tree) -> tuple[Tree, Tree, Any]:
        """The state, observation and mask of a new episode, as the environment gives them."""
        env: Any = self.env
        carries_over = last is not None and hasattr(env, "restart")
        result = env.restart(key, last) if carries_over else env.reset(key)
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            raise MatineeError("reset must return (state, observation), and optionally info.")
        state, observation = result[:2]
        info = result[2] if len(result) == 3 else {}
        return as_arrays(state), observation, self._find_mask(state, observation, info)

    def _find_mask(self, state: Tree, observation: Tree, info: Any) -> Any:
        if not isinstance(info, Mapping):
            raise MatineeError(f"info must be a dict, not a {type(info).__name__}.")
        for source in (observation, info):
            if isinstance(source, Mapping) and MASK in source:
                return source[MASK]
        return self.env.action_masks(state) if hasattr(self.env, "action_masks") else None

    def _conform(self, observation: Tree, mask: Any) -> tuple[Tree, jax.Array]:
        if self.spec.masked != (mask is not None):
            raise MatineeError(
                f"Only one of reset and step gives an {MASK}. To give it in info, "
                "let reset return (state, observation, info)."
            )
        observation = conform(self.spec.observation, observation, xp=jnp)
        if mask is None:
            return observation, jnp.zeros(0, bool)
        return observation, conform_mask(mask, sum(branch_sizes(self.spec.action)), xp=jnp)

    def _start(self, key: jax.Array, last: Tree = None) -> tuple[Tree, Tree, jax.Array]:
        state, observation, mask = self._begin(key, last)
        observation, mask = self._conform(observation, mask)
        fault = self._fault(observation, mask, decides=True)
        state = {"arrays": self._layout.pack(state), "steps": -fault}
        return state, jax.tree.map(_finite, observation), mask

    def _restart(self, key: jax.Array, last: Tree) -> tuple[Tree, Tree, jax.Array]:
        inner = self._layout.unpack(last["arrays"])
        return self._start(jax.random.fold_in(key, _RESET_STREAM), inner)

    def _transition(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Tree, Step]:
        """One step of the environment as it reports it, before the time limit and the guards."""
        action = map_leaves(
            lambda _, leaf, x: x.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)),
            self.spec.action,
            action,
        )
        result = self.env.step(key, state, action)
        if not isinstance(result, tuple) or len(result) != 5:
            raise MatineeError("step must return (state, observation, reward, terminated, info).")
        state, observation, reward, terminated, info = result
        observation, mask = self._conform(observation, self._find_mask(state, observation, info))
        terminated = _scalar("terminated", terminated, bool)
        others = leaves({name: x for name, x in info.items() if name not in (MASK, "truncated")})
        return as_arrays(state), Step(
            observation=observation,
            mask=mask,
            reward=_scalar("reward", reward, jnp.float32),
            discount=1 - terminated.astype(jnp.float32),
            ended=terminated | _scalar("truncated", info.get("truncated", False), bool),
            next_observation=observation,
            next_mask=mask,
            valid=True,
            fault=0,
            scalars={name: jnp.float32(x) for name, x in others.items() if _is_number(x)},
        )

    def _advance(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Tree, Step]:
        inner, step = self._transition(key, self._layout.unpack(state["arrays"]), action)
        steps, ended = state["steps"], step.ended
        if self.max_episode_steps is not None:
            ended |= steps + 1 >= self.max_episode_steps
        fault = self._fault(step.observation, step.mask, decides=~ended, reward=step.reward)
        fault = jnp.where(steps < 0, -steps, fault)
        valid = fault == 0
        observation = jax.tree.map(_finite, step.observation)
        return {"arrays": self._layout.pack(inner), "steps": steps + 1}, step._replace(
            observation=observation,
            reward=_finite(step.reward),
            ended=ended | ~valid,
            next_observation=observation,
            valid=valid,
            fault=fault,
            scalars={name: jnp.where(valid, x, jnp.nan) for name, x in step.scalars.items()},
        )

    def _fault(
        self, observation: Tree, mask: jax.Array, decides: Any, reward: Any = None
    ) -> jax.Array:
        """The index into `faults`. An empty mask counts only if a decision is to be made on it."""
        fault = jnp.int32(0)
        if self.spec.masked:
            for branch in jnp.split(mask, np.cumsum(branch_sizes(self.spec.action))[:-1]):
                fault = jnp.where(decides & ~branch.any(), EMPTY_MASK, fault)
        fields = [reward, *leaves(observation).values()]
        codes = range(EMPTY_MASK + 1, EMPTY_MASK + 1 + len(fields))
        for code, x in zip(codes[::-1], fields[::-1], strict=True):  # so that the first is named
            if x is not None and x.dtype == jnp.float32:
                fault = jnp.where(jnp.isfinite(x).all(), fault, code)
        return fault


def _episode(state: Tree) -> Tree:
    return {"arrays": state["arrays"], "steps": state["steps"]}


def _spec(env: JaxEnv, masked: bool) -> EnvSpec:
    observation, action = env.observation_spec, env.action_spec
    if isinstance(observation, Space):
        observation = from_space(observation)
    if masked and isinstance(observation, Mapping) and len(observation) > 1:
        observation = {key: part for key, part in observation.items() if key != MASK}
    if isinstance(action, Space):  # a OneOf brings its arguments along
        spec = from_spaces(Discrete(1), action)
        return dataclasses.replace(spec, observation=observation, masked=masked)
    return EnvSpec(observation, action, masked)


def _trace(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """A function's jaxpr, and the shapes and types of its results, without running it."""
    try:
        return jax.jit(function).trace(*arguments)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise MatineeError(
            f"The environment's {name} cannot be compiled: use jax.numpy throughout, and "
            f"jnp.where in place of `if`. JAX says: {error}"
        ) from error


def _scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    if not _is_number(value):
        shape = getattr(value, "shape", None)
        found = f"a {type(value).__name__}" if shape is None else f"of shape {shape}"
        raise MatineeError(f"The environment's {name} must be one number, not {found}.")
    return jnp.asarray(value, dtype)


def _is_number(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        is_numeric = value.dtype == bool or jnp.issubdtype(value.dtype, jnp.number)
        return value.shape == () and is_numeric
    return isinstance(value, int | float)


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0) if x.dtype == jnp.float32 else x

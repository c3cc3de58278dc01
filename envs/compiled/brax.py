"""Brax environments, bare: its own wrappers lose the last observation and replay one start."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.errors import MatineeError, require, unknown
from ...utils.signatures import signature
from ...utils.specs import Real
from ..lanes import Physics
from ..settings import EnvSettings

_TRAINING_WRAPPERS = ("AutoResetWrapper", "EpisodeWrapper", "VmapWrapper")


def maker(task: str, num_envs: int | None, settings: EnvSettings) -> Callable[..., Any]:
    return partial(make, task)


def make(name: str, **env_args: Any) -> BraxEnv:
    """The registered environment. `env_args` go to its constructor; `backend` defaults to "mjx"."""
    envs = require("brax.envs", "brax")
    if name not in envs._envs:
        raise unknown("Brax environment", name, envs._envs)
    # Brax's other backends are no longer maintained, and fail on MuJoCo 4.
    if "backend" in signature(envs._envs[name]).parameters:
        env_args.setdefault("backend", "mjx")
    try:
        env = envs.get_environment(name, **env_args)
    except ValueError as error:
        raise MatineeError(
            f"Brax cannot make {name} with {env_args=}. {error} "
            "Its backends are mjx, generalized, spring and positional."
        ) from error
    return adapt(env)


def adapt(env: Any) -> BraxEnv:
    """From an environment such as `brax.envs.get_environment` returns."""
    try:
        return BraxEnv(env)
    except AttributeError as error:
        if "MjModel" not in str(error):
            raise
        raise MatineeError(
            f"Brax's {env.backend!r} backend does not work with this MuJoCo ({error}). "
            'Use backend="mjx", or run: pip install "mujoco<4" "mujoco-mjx<4"'
        ) from error


class State(NamedTuple):
    inner: Any  # the simulator's own state
    totals: dict[str, jax.Array]  # its metrics, summed over the episode
    model: dict[int, jax.Array]  # the physical parameters that differ between lanes


class BraxEnv:
    """An environment with Brax's interface, which MuJoCo Playground shares, as a `JaxEnv`.

    `episode_length` counts the environment's steps, of which an action takes `action_repeat`.
    """

    physics = Physics()
    restarts_early = True  # a restart keeps only the lane's physical parameters

    def __init__(self, env: Any, episode_length: int = 1000, action_repeat: int = 1) -> None:
        _refuse_training_wrappers(env)
        self.env, self.action_repeat = env, action_repeat
        self.max_episode_steps = math.ceil(episode_length / action_repeat)
        self._begin = self._traced_once(self._reset_inner)
        self._advance = self._traced_once(self._step_inner)
        _, observation = jax.eval_shape(lambda: self.reset(jax.random.key(0)))
        self.observation_spec = jax.tree.map(lambda x: Real(x.shape), observation)
        self.action_spec = Real((env.action_size,), -1, 1)

    def reset(self, key: jax.Array) -> tuple[State, Any]:
        return self._start(key, {})

    def restart(self, key: jax.Array, state: State) -> tuple[State, Any]:
        return self._start(key, state.model)

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[Any, ...]:
        def once(state: State) -> State:
            inner = self._advance(state.inner, action, state.model)
            return State(inner, jax.tree.map(jnp.add, state.totals, inner.metrics), state.model)

        def unless_done(state: State, _: None) -> tuple[State, jax.Array]:
            after, done = once(state), state.inner.done != 0
            kept = jax.tree.map(lambda old, new: jnp.where(done, old, new), state, after)
            return kept, jnp.where(done, 0, after.inner.reward)

        if self.action_repeat == 1:
            state = once(state)
            rewards = state.inner.reward
        else:
            state, rewards = jax.lax.scan(unless_done, state, length=self.action_repeat)
        return state, state.inner.obs, jnp.sum(rewards), state.inner.done, state.totals

    def step_with_info(self, key: jax.Array, state: State, action: jax.Array) -> tuple[Any, ...]:
        """`step`, and then this action's own entries, where `step` gives the episode's sums."""
        afresh = state._replace(totals=jax.tree.map(jnp.zeros_like, state.totals))
        after, observation, reward, done, metrics = self.step(key, afresh, action)
        totals = jax.tree.map(jnp.add, state.totals, metrics)
        entries = {**after.inner.info, **metrics}
        return after._replace(totals=totals), observation, reward, done, totals, entries

    def render(self, state: State) -> np.ndarray:
        return self.env.render([state.inner.pipeline_state])[0]

    def _start(self, key: jax.Array, model: dict[int, jax.Array]) -> tuple[State, Any]:
        # Both libraries are written for raw keys.
        inner = self._begin(jax.random.key_data(key), model)
        totals = jax.tree.map(lambda x: jnp.zeros(x.shape), inner.metrics)
        return State(inner, totals, model), inner.obs

    def _traced_once(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)  # physics is slow to trace

    def _reset_inner(self, key: jax.Array, model: dict[int, jax.Array]) -> Any:
        return self.env.reset(key)

    def _step_inner(self, inner: Any, action: jax.Array, model: dict[int, jax.Array]) -> Any:
        return self.env.step(inner, action)


def _refuse_training_wrappers(env: Any) -> None:
    while env is not None:
        if type(env).__name__.endswith(_TRAINING_WRAPPERS):
            raise MatineeError(
                f"Pass the environment without its {type(env).__name__}, as from "
                "brax.envs.get_environment or registry.load: matinee batches and resets it."
            )
        env = vars(env).get("env")

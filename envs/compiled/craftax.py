"""Craftax and Craftax-Classic, through `reset_env` and `step_env`, which never reset an episode."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.errors import require, unknown
from ...utils.specs import Category
from ..common.spaces import from_bounds
from ..registry import comes_from
from ..settings import EnvSettings

_NAMES = [
    f"Craftax{game}-{view}-v1" for game in ("", "-Classic") for view in ("Symbolic", "Pixels")
]
_NO_LIMIT = np.iinfo(np.int32).max


def maker(task: str, num_envs: int | None, settings: EnvSettings) -> Callable[..., Any]:
    return partial(make, task)


def make(name: str, **env_args: Any) -> CraftaxEnv:
    """The named game. `env_args` set fields of its `EnvParams` or its `StaticEnvParams`."""
    if name not in _NAMES:
        raise unknown("Craftax environment", name, _NAMES)
    env = require("craftax.craftax_env", "craftax").make_craftax_env_from_name(name, False)
    defaults = env.default_params, env.static_env_params
    known = [field.name for part in defaults for field in dataclasses.fields(part)]
    if strangers := env_args.keys() - known:
        raise unknown(f"parameter of {name}", min(strangers), known)
    given = {key: tuple(x) if isinstance(x, list) else x for key, x in env_args.items()}
    params, static = (
        part.replace(**{key: x for key, x in given.items() if hasattr(part, key)})
        for part in defaults
    )
    return CraftaxEnv(type(env)(static), params)


def adapt(env: Any) -> CraftaxEnv:
    """From an environment, or from an `(env, params)` pair."""
    return CraftaxEnv(*env) if isinstance(env, tuple) else CraftaxEnv(env, env.default_params)


class CraftaxEnv:
    """A Craftax environment and its params as a `JaxEnv`."""

    def __init__(self, env: Any, params: Any) -> None:
        # Craftax reports its time limit as a death, so the limit is kept here instead.
        self.env, self.params = env, params.replace(max_timesteps=_NO_LIMIT)
        self.max_episode_steps = params.max_timesteps
        space = env.observation_space(params)
        self.observation_spec = from_bounds(space.shape, space.low, space.high, space.dtype)
        self.action_spec = Category(env.num_actions)
        is_classic = comes_from(env, "craftax.craftax_classic")
        self._game = "craftax.craftax_classic" if is_classic else "craftax.craftax"
        common = require(f"{self._game}.envs.common", "craftax")
        self._achievements = common.compute_score if is_classic else common.log_achievements_to_info

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        observation, state = self.env.reset_env(key, self.params)
        return state, observation

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        observation, state, reward, done, given = self.env.step_env(key, state, action, self.params)
        # Craftax's own figures are 0 until the game is over, and so would be at a time limit.
        info = given | self._achievements(state, True)
        return state, observation, reward, done, {k: x for k, x in info.items() if k != "discount"}

    def render(self, state: Any) -> np.ndarray:
        return np.asarray(jnp.clip(self._draw(state), 0, 255), np.uint8)

    @cached_property
    def _draw(self) -> Callable[[Any], jax.Array]:
        renderer = require(f"{self._game}.renderer", "craftax")
        return jax.jit(renderer.make_craftax_pixel_renderer(renderer.BLOCK_PIXEL_SIZE_IMG))

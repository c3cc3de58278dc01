"""gymnax environments, through `reset_env` and `step_env`, which neither reset nor count time."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from ...utils.errors import MatineeError, require, unknown
from ...utils.specs import Image
from ..settings import EnvSettings
from .pictures import figure_pixels


def maker(task: str, num_envs: int | None, settings: EnvSettings) -> Callable[..., Any]:
    return partial(make, task)


def make(name: str, **env_args: Any) -> GymnaxEnv:
    """The registered environment. `env_args` set fields of its params, or go to its constructor."""
    gymnax = require("gymnax", "gymnax")
    if name not in gymnax.registered_envs:
        raise unknown("gymnax environment", name, gymnax.registered_envs)
    fields = {field.name for field in dataclasses.fields(gymnax.make(name)[1])}
    for_params = {key: env_args.pop(key) for key in fields & env_args.keys()}
    env, params = gymnax.make(name, **env_args)
    return GymnaxEnv(env, dataclasses.replace(params, **for_params))


def adapt(env: Any) -> GymnaxEnv:
    """From an environment, or from the `(env, params)` pair that `gymnax.make` returns."""
    return GymnaxEnv(*env) if isinstance(env, tuple) else GymnaxEnv(env, env.default_params)


class GymnaxEnv:
    """A gymnax environment and its params as a `JaxEnv`."""

    def __init__(self, env: Any, params: Any) -> None:
        base = require("gymnax.environments.environment", "gymnax").Environment
        if not hasattr(base, "is_truncated"):
            raise MatineeError(
                "This gymnax is older than 1.0, and reports a time limit as a termination. Run: "
                'pip install "gymnax>=1.0" (pip may have to lower JAX and Gymnasium for it).'
            )
        if not isinstance(env, base):
            raise MatineeError(
                f"{type(env).__name__} wraps a gymnax environment's step, which is never called. "
                "Pass the bare environment, or a subclass that overrides step_env and reset_env."
            )
        self.env, self.params = env, params
        self.max_episode_steps = int(params.max_steps_in_episode)
        self._has_own_truncation = type(env).is_truncated is not base.is_truncated
        convert = require("gymnax.environments.spaces", "gymnax").gymnax_space_to_gym_space
        self.action_spec = convert(env.action_space(params))
        observation = env.observation_space(params)
        self.observation_spec = (
            Image(observation.shape, "bool")
            if any(".minatar." in kind.__module__ for kind in type(env).__mro__)
            else convert(observation)
        )

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        observation, state = self.env.reset_env(key, self.params)
        return state, observation

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        return self.step_with_info(key, state, action)[:5]

    def step_with_info(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        """`step`, and then all of gymnax's info, of which the discount is not worth logging."""
        observation, state, reward, terminated, given = self.env.step_env(
            key, state, action, self.params
        )
        info = {name: value for name, value in given.items() if name != "discount"}
        if self._has_own_truncation:
            info["truncated"] = self.env.is_truncated(state, self.params)
        return state, observation, reward, terminated, info, {**given, **info}

    def render(self, state: Any) -> np.ndarray:
        classic = require("gymnax.visualize.vis_gym", "gymnax")
        if self.env.name in classic.SUPPORTED_GYM_ENVS:
            require("pygame", "video")
            return classic.render_gym_frame(self.env.name, state, self.params)
        if isinstance(self.observation_spec, Image):
            return _paint_channels(np.asarray(self.env.get_obs(state)))
        if not hasattr(self.env, "render"):
            raise MatineeError(f"gymnax cannot draw {self.env.name}.")
        return figure_pixels(self.env.render(state, self.params)[0])


def _paint_channels(grid: np.ndarray) -> np.ndarray:
    """MinAtar's [H, W, kinds of object], enlarged, with a colour for each kind."""
    from matplotlib import colormaps

    colours = colormaps["tab10"](np.arange(grid.shape[-1]), bytes=True)[:, :3]
    cells = ((grid != 0)[..., None] * colours).max(axis=2)
    return cells.repeat(24, axis=0).repeat(24, axis=1)

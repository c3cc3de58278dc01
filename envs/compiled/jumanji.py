"""Jumanji's environments, bare. One policy controls all the agents of those that have several."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.errors import MatineeError, require, unknown
from ...utils.specs import MASK, Category, Leaf, Real, Tree
from ..common.spaces import from_bounds
from ..settings import EnvSettings
from .pictures import figure_pixels

_TRAINING_WRAPPERS = "AutoResetWrapper", "VmapWrapper", "VmapAutoResetWrapper"
# The time limit of these sizes the state or scales the reward, and they observe the time.
_LIMIT_IS_A_RULE = "MMST", "SearchAndRescue"
_NO_LIMIT = np.iinfo(np.int32).max
_MOST_SYMBOLS = 32  # a grid of whole numbers with more values than this holds amounts
_DOTS_PER_INCH = 50  # the viewers' figures are 10 inches wide


def maker(task: str, num_envs: int | None, settings: EnvSettings) -> Callable[..., Any]:
    return partial(make, task)


def make(name: str, **env_args: Any) -> JumanjiEnv:
    """The registered environment. `env_args` go to its constructor."""
    jumanji = require("jumanji", "jumanji")
    if name not in jumanji.registered_environments():
        raise unknown("Jumanji environment", name, jumanji.registered_environments())
    return JumanjiEnv(jumanji.make(name, **env_args))


def adapt(env: Any) -> JumanjiEnv:
    """From an environment such as `jumanji.make` returns, which is left as it is."""
    _refuse_training_wrappers(env)
    return JumanjiEnv(copy.deepcopy(env))


class JumanjiEnv:
    """A Jumanji environment as a `JaxEnv`. It takes over `env`, and lifts its time limit."""

    def __init__(self, env: Any) -> None:
        self.env, bare = env, env.unwrapped
        self._observed = _spec_tree(env.observation_spec)
        mask = self._observed.get(MASK) if isinstance(self._observed, dict) else None
        self.observation_spec = jax.tree.map(_observation_leaf, self._observed)
        self.action_spec = _action_leaf(env.action_spec)
        self._is_masked, self._joint_shape = mask is not None, None
        if mask is not None:
            if mask.shape == tuple(np.ravel(env.action_spec.maximum) + 1) and len(mask.shape) > 1:
                # It allows combinations, such as a row and a column, so they become one choice.
                self.action_spec, self._joint_shape = Category(math.prod(mask.shape)), mask.shape
            elif mask.shape[:-1] == env.action_spec.shape:
                # The mask's width counts, since MultiCVRP declares one option too many.
                self.action_spec = Category(
                    mask.shape[-1], mask.shape[:-1], dtype=env.action_spec.dtype
                )
        self.max_episode_steps = getattr(bare, "time_limit", None)
        is_built_in = type(bare).__module__.startswith("jumanji.")
        if self.max_episode_steps and is_built_in and type(bare).__name__ not in _LIMIT_IS_A_RULE:
            bare.time_limit = _NO_LIMIT  # most would report it as a termination

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state, timestep = self.env.reset(jax.random.key_data(key))  # it is written for raw keys
        return state, self._observation(timestep)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        if self._joint_shape:
            action = jnp.stack(jnp.unravel_index(action, self._joint_shape))
        state, timestep = self.env.step(state, action)
        terminated = timestep.last() & jnp.all(timestep.discount == 0)
        info = {**(timestep.extras or {}), "truncated": timestep.last() & ~terminated}
        return state, self._observation(timestep), jnp.sum(timestep.reward), terminated, info

    def render(self, state: Any) -> np.ndarray:
        from matplotlib import pyplot

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is non-interactive")
            self.env.render(jax.tree.map(jnp.asarray, state))  # into a figure of pyplot's
        return figure_pixels(pyplot.gcf(), _DOTS_PER_INCH)

    def _observation(self, timestep: Any) -> Tree:
        observation = _as_dicts(self._observed, timestep.observation)
        if not self._is_masked:
            return observation
        mask = observation[MASK].astype(bool)
        mask = mask.ravel() if self._joint_shape else mask
        # A trapped snake or a finished agent has no legal move, yet is asked for one.
        return observation | {MASK: mask | ~mask.any(axis=-1, keepdims=True)}


def _spec_tree(spec: Any) -> Tree:
    """A nested spec as dicts, with Jumanji's array specs as leaves."""
    specs = require("jumanji.specs", "jumanji")
    if isinstance(spec, specs.Array):
        return spec
    return {key: _spec_tree(x) for key, x in vars(spec).items() if isinstance(x, specs.Spec)}


def _as_dicts(tree: Tree, value: Any) -> Tree:
    """A value made of named tuples and dataclasses, in the form of its `_spec_tree`."""
    if not isinstance(tree, dict):
        return value
    return {
        key: _as_dicts(part, value[key] if isinstance(value, Mapping) else getattr(value, key))
        for key, part in tree.items()
    }


def _bounds(spec: Any) -> tuple[np.ndarray, np.ndarray]:
    low, high = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    return np.asarray(low, float), np.asarray(high, float)


def _observation_leaf(spec: Any) -> Leaf:
    """Whole numbers are symbols on a board, and amounts anywhere else."""
    (low, high), is_whole = _bounds(spec), np.issubdtype(spec.dtype, np.integer)
    if is_whole and len(spec.shape) > 1 and np.all(high - low < _MOST_SYMBOLS):
        return Category(high - low + 1, spec.shape, low, spec.dtype)
    return from_bounds(spec.shape, low, high, spec.dtype)


def _action_leaf(spec: Any) -> Leaf:
    low, high = _bounds(spec)
    if np.issubdtype(spec.dtype, np.floating) or np.isinf(high).any():
        return Real(spec.shape, low, high, spec.dtype)
    return Category(high - low + 1, spec.shape, low, spec.dtype)


def _refuse_training_wrappers(env: Any) -> None:
    while env is not None:
        if type(env).__name__ in _TRAINING_WRAPPERS:
            raise MatineeError(
                f"Pass the environment without its {type(env).__name__}, as from jumanji.make: "
                "matinee batches and resets it."
            )
        env = vars(env).get("_env")

"""dm_env environments, and dm_control's suite, behind Gymnasium's interface."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import tree
from gymnasium import spaces

from ...utils.errors import MatineeError, require, unknown
from ...utils.specs import join
from ...utils.values import describe, numbers
from ..common.declare import DECLARATIONS
from ..common.masks import MASK_METHOD
from ..common.results import read_info
from ..settings import EnvSettings
from .limits import SIMULATOR_LIMIT
from .single import DISCOUNT, STEP_INFO

_NO_LIMIT = 1e10  # MuJoCo's largest number, which dm_control gives to unlimited actuators
_WRAPPED = ("_env", "_environment", "env")  # where wrappers keep what they wrap


def maker(task: str, num_envs: int | None, settings: EnvSettings) -> Callable[..., Any]:
    return partial(make, task, bool(settings.max_episode_steps))


def make(name: str, unlimited: bool = False, **env_args: Any) -> Any:
    """The suite's task "domain-task". If `unlimited`, it has no time limit of its own."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="glfw")  # only rendering needs a display
        suite = require("dm_control.suite", "dm-control")
    tasks = {f"{domain}-{task}": (domain, task) for domain, task in suite.ALL_TASKS}
    if name not in tasks:
        raise unknown("dm_control task", name, tasks)
    # Some tasks draw their very model at random, and all lanes must get the same one.
    options = {"random": 0, **env_args.pop("task_kwargs", {})}
    if unlimited:
        options["time_limit"] = math.inf
    return suite.load(*tasks[name], task_kwargs=options, **env_args)


def adapt(env: Any) -> FromDmEnv:
    return FromDmEnv(env)


class FromDmEnv(gymnasium.Env):
    """A dm_env environment. Its discount travels in `info`, and terminates if it ends on 0."""

    render_mode = "rgb_array"

    def __init__(self, env: Any) -> None:
        self._env, self._action_spec = env, env.action_spec()
        self.observation_space = _space(env.observation_spec(), "observation")
        self.action_space = _space(self._action_spec, "action")
        for name in (*DECLARATIONS, MASK_METHOD):
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))
        setattr(self, SIMULATOR_LIMIT, _step_limit(env))
        setattr(self, STEP_INFO, self._step_info)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # dm_env has no seeding. These are the generators of dm_control's suite and composer.
        task = getattr(self._env, "task", None)
        for generator in (getattr(task, "random", None), getattr(self._env, "random_state", None)):
            if seed is not None and isinstance(generator, np.random.RandomState):
                generator.seed(seed % 2**32)
        return _time_step("reset", self._env.reset()).observation, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if tree.is_nested(self._action_spec):  # back into lists and named tuples
            parts = dict(tree.flatten_with_path(action))
            action = tree.map_structure_with_path(lambda path, _: parts[path], self._action_spec)
        step = self._last_step = _time_step("step", self._env.step(action))
        discount, last = numbers(step.discount, (), "The discount").item(), bool(step.last())
        if not 0 <= discount <= 1:
            raise MatineeError(f"A discount must be a number from 0 to 1, not {step.discount!r}.")
        return step.observation, step.reward, last and not discount, last, {DISCOUNT: discount}

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        holder = next((layer for layer in _layers(self._env) if name in dir(layer)), None)
        if holder is not None:
            setattr(holder, name, value)
        return holder is not None

    def __dir__(self) -> list[str]:
        return [name for layer in _layers(self._env) for name in dir(layer)]

    def render(self) -> Any:
        if not hasattr(self._env, "physics"):
            raise MatineeError("Of dm_env environments, only dm_control's can be rendered.")
        physics = self._env.physics
        try:
            return physics.render(camera_id=0 if physics.model.ncam else -1)
        except (RuntimeError, require("mujoco", "dm-control").FatalError) as error:
            raise MatineeError(
                "MuJoCo cannot render here. Without a display, install EGL or OSMesa, and set the "
                f"environment variable MUJOCO_GL to egl or osmesa. It said: {error}"
            ) from error

    def close(self) -> None:
        self._env.close()

    def _step_info(self) -> dict[Any, Any]:
        """dm_env has no info. An `info` of the environment stands in, or else the observation."""
        step, own = self._last_step, getattr(self._env, "info", None)
        entries = step.observation if own is None else read_info(own() if callable(own) else own)
        if hasattr(entries, "_asdict"):
            entries = entries._asdict()
        if not isinstance(entries, Mapping):
            entries = {"observation": entries}
        return {"discount": step.discount, **entries}


def _layers(env: Any) -> list[Any]:
    """The wrappers, the environment and its task. A wrapper passes on reads, but not writes."""
    for name in _WRAPPED:
        if (inner := getattr(env, "__dict__", {}).get(name)) is not None:
            return [env, *_layers(inner)]
    return [env, env.task] if hasattr(env, "task") else [env]


def _time_step(method: str, result: Any) -> Any:
    if not hasattr(result, "observation"):
        raise MatineeError(
            f"The environment's `{method}` should return a dm_env.TimeStep, not {describe(result)}."
        )
    return result


def _step_limit(env: Any) -> int | None:
    """The time limit of dm_control's suite, in steps, or of its composer, in seconds."""
    steps = getattr(env, "_step_limit", math.inf)
    if hasattr(env, "_time_limit") and hasattr(env, "control_timestep"):
        steps = env._time_limit / env.control_timestep()
    is_ours = hasattr(env, "physics") and math.isfinite(steps)
    return math.ceil(steps) if is_ours else None


def _space(spec: Any, path: str) -> spaces.Space:
    if isinstance(spec, Mapping):
        return spaces.Dict({key: _space(part, join(path, key)) for key, part in spec.items()})
    if isinstance(spec, tuple | list):
        return spaces.Tuple(_space(part, join(path, index)) for index, part in enumerate(spec))
    if not (hasattr(spec, "dtype") and hasattr(spec, "shape")):
        raise MatineeError(f"The spec at {path} should be from dm_env.specs, not {describe(spec)}.")
    kind, shape = spec.dtype.kind, spec.shape
    if kind not in "fiub":
        raise MatineeError(f"The spec at {path} is a {type(spec).__name__}, not numbers.")
    if kind == "b":
        return spaces.Box(0, 1, shape, spec.dtype)
    if not hasattr(spec, "minimum"):
        if kind == "f":
            return spaces.Box(-np.inf, np.inf, shape, spec.dtype)
        return spaces.Box(np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max, shape, spec.dtype)
    low, high = (np.broadcast_to(bound, shape).copy() for bound in (spec.minimum, spec.maximum))
    # dm_env has no spec for several choices at once, other than bounded whole numbers.
    if hasattr(spec, "num_values") or (kind != "f" and path.startswith("action")):
        return spaces.MultiDiscrete(high.astype(int) - low + 1, spec.dtype, start=low)
    if kind == "f":
        low[low <= -_NO_LIMIT], high[high >= _NO_LIMIT] = -np.inf, np.inf
    return spaces.Box(low, high, shape, spec.dtype)

"""From a name, a function or an instance to lanes."""

import contextlib
import importlib
import inspect
import logging
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from ..utils.errors import MatineeError
from ..utils.lazy import keeping_random_state
from ..utils.settings import Count, check, hints
from ..utils.specs import EnvSpec
from . import registry
from .host import Borrowed
from .lanes import CompiledLanes, HostLanes
from .parts import refuse_shared
from .registry import construct
from .settings import EnvSettings, TrainedSettings
from .single import SingleLanes

# The adapter of each JAX simulator, by its prefix and by the package that its classes come from.
_JAX_PREFIXES = {"matinee": "tasks", "gymnax": "gymnax", "brax": "brax", "playground": "playground"}
_JAX_PACKAGES = {"mujoco_playground": "playground", "brax": "brax", "gymnax": "gymnax"}


def make_env(
    env: Any, num_envs: int | None = None, *, trained: EnvSpec | None = None, **settings: Any
) -> Any:
    """`HostLanes`, `CompiledLanes` or a Unity game, from a name, a function or an instance.

    `settings` are the fields of `EnvSettings`. `num_envs` is by default the instance's own number,
    or 1. Compiled lanes serve any number, and a function that makes a vector environment decides
    its own. Closing the result leaves an instance that was passed in open.

    `trained` is the spec of an agent that is to act here. If it describes the same spaces, they are
    read as it read them, wherever `settings` do not say otherwise.
    """
    options = EnvSettings(**settings)
    if trained and not (is_unity(env) or isinstance(env, HostLanes | CompiledLanes)):
        options = TrainedSettings(**settings, trained=trained)
    num_envs = check("num_envs", num_envs, Count | None)
    if isinstance(env, str):
        may_be_users = _split(env)[0] == "gymnasium"
        with contextlib.nullcontext() if may_be_users else _leaving_no_trace():
            return _from_name(env, num_envs, options)
    if _is_function(env):
        return _from_function(env, num_envs or 1, options, named=False)
    if options.env_args or options.workers:
        raise MatineeError(
            "env_args and workers need a name, or a function that makes the environment, "
            "not an instance."
        )
    if num_envs and lanes_of(env) not in (None, num_envs):
        raise MatineeError(
            f"num_envs is {num_envs}, but this instance holds {lanes_of(env)}. "
            "Leave num_envs out, or pass a function that makes one environment."
        )
    return _from_instance(env, options, owned=False)


def lanes_of(env: Any) -> int | None:
    """The fixed number of lanes of an instance; None for names, functions and JAX environments."""
    if isinstance(env, VectorEnv | HostLanes):
        return env.num_envs
    return 1 if _is_single(env) else None


def is_compiled(env: Any) -> bool | None:
    """Whether `make_env` gives `CompiledLanes`; None for a function, which must be called first."""
    if isinstance(env, str):
        return _split(env)[0] in _JAX_PREFIXES
    if _is_function(env):
        return None
    return not lanes_of(env) and (isinstance(env, CompiledLanes) or _is_jax(env))


def video_args(env: Any) -> dict[str, Any]:
    """The `env_args` to add so that the lanes of this environment can `render`."""
    if isinstance(env, str):
        needs_mode = _split(env)[0] in ("gymnasium", "envpool")
    else:
        needs_mode = _is_function(env) and "render_mode" in inspect.signature(env).parameters
    return {"render_mode": "rgb_array"} if needs_mode else {}


def _split(name: str) -> tuple[str, str]:
    prefix, colon, rest = name.partition(":")
    return (prefix, rest) if colon and prefix in registry.PREFIXES else ("gymnasium", name)


def _adapter(name: str) -> ModuleType:
    with _leaving_no_trace():
        return importlib.import_module(f".{name}", __package__)


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """On import, simulators draw from the global generators, and set up the root logger."""
    handlers = list(logging.root.handlers)
    try:
        with keeping_random_state():
            yield
    finally:
        logging.root.handlers[:] = handlers


def _from_name(name: str, wanted: int | None, settings: EnvSettings) -> Any:
    (prefix, task), num_envs = _split(name), wanted or 1
    if prefix == "unity":
        return _adapter("unity").make(task or None, num_envs, settings)
    if prefix == "envpool":
        return _adapter("envpool").make(task, num_envs, settings)
    if settings.workers and prefix in _JAX_PREFIXES:
        raise _no_workers("JAX environment")
    if prefix == "gymnasium":
        function = registry.maker(task, bool(settings.max_episode_steps))
    elif prefix == "dm_control":
        function = partial(_adapter("dm_env").make, task, bool(settings.max_episode_steps))
    elif prefix == "playground":
        function = partial(_adapter("playground").make, task, wanted)
    else:
        function = partial(_adapter(_JAX_PREFIXES[prefix]).make, task)
    return _from_function(function, num_envs, settings, named=True)


def _from_function(
    function: Callable[..., Any], num_envs: int, settings: EnvSettings, named: bool
) -> Any:
    if settings.workers:  # no copy is made here, since a process may be allowed only one
        return _adapter("workers").WorkerLanes(function, num_envs, settings, named)
    first = construct(function, settings.env_args)
    if _is_single(first):
        return single_lanes(function, num_envs, settings, first)
    with contextlib.ExitStack() as on_failure:
        if isinstance(first, VectorEnv):
            on_failure.callback(first.close)
        lanes = _from_instance(first, settings, owned=True)
        on_failure.pop_all()
    return lanes


def single_lanes(
    function: Callable[..., Any], num_envs: int, settings: EnvSettings, first: Any = None
) -> SingleLanes:
    """Lanes over environments from `function`, of which `first` may have been made already."""
    with contextlib.ExitStack() as on_failure:
        envs = [construct(function, settings.env_args) if first is None else first]
        if hasattr(envs[0], "close"):
            on_failure.callback(envs[0].close)
        if not _is_single(envs[0]):
            _refuse_other_interfaces(envs[0])
            raise _no_workers(type(envs[0]).__name__)
        while len(envs) < num_envs:
            envs.append(_another_copy(function, settings, len(envs)))
            on_failure.callback(envs[-1].close)
        refuse_shared(envs)
        lanes = SingleLanes([_as_gymnasium(env) for env in envs], settings, owned=True)
        on_failure.pop_all()
    return lanes


def _another_copy(function: Callable[..., Any], settings: EnvSettings, count: int) -> Any:
    try:
        return construct(function, settings.env_args)
    except Exception as error:
        raise MatineeError(
            f"Copy {count + 1} of the environment cannot be made in the same process: {error!r}. "
            "If the simulator allows one per process, give as many workers as num_envs."
        ) from error


def _no_workers(kind: str) -> MatineeError:
    return MatineeError(
        f"workers are for single Gymnasium and dm_env environments, not for a {kind}. "
        "Leave the setting out."
    )


def _refuse_other_interfaces(env: Any) -> None:
    """Name the cause for an object that is plainly meant as a Gymnasium environment."""
    name = type(env).__name__
    if "gym" in _packages(env):
        raise MatineeError(
            f"{name} is an environment of the old gym package. Derive it from gymnasium.Env, with "
            "spaces from gymnasium.spaces, or wrap it in one of Shimmy's compatibility classes."
        )
    if hasattr(env, "observation_space") and not isinstance(env, VectorEnv) and not _is_jax(env):
        raise MatineeError(
            f"{name} has spaces, but is neither a gymnasium.Env nor a gymnasium.vector.VectorEnv. "
            "Derive it from one of them, or pass the environment that it wraps."
        )


def _from_instance(env: Any, settings: EnvSettings, owned: bool) -> Any:
    if isinstance(env, HostLanes | CompiledLanes) or is_unity(env):
        defaults, names = EnvSettings(), hints(EnvSettings).keys() - {"env_args"}
        if any(getattr(settings, name) != getattr(defaults, name) for name in names):
            raise MatineeError("These lanes are made already. Give their settings to make_env.")
        return Borrowed(env) if isinstance(env, HostLanes) and not owned else env
    if "envpool" in _packages(env):
        return _adapter("envpool").PoolLanes(env, settings, owned)
    if type(env) is SyncVectorEnv:  # our loop is faster, and copies final observations in time
        return SingleLanes(env.envs, settings, owned)
    if isinstance(env, VectorEnv):
        if "ale_py" in _packages(env.unwrapped):
            return _adapter("atari").AtariVectorLanes(env, settings, owned)
        return _adapter("vector").VectorLanes(env, settings, owned)
    if _is_single(env):
        return SingleLanes([_as_gymnasium(env)], settings, owned)
    if not _is_jax(env):
        _refuse_other_interfaces(env)
        raise MatineeError(
            f"A {type(env).__name__} is not an environment. Give a name such as 'CartPole-v1'; a "
            "Gymnasium, dm_env, gymnax, Brax or Playground environment; a JAX environment with "
            "observation_spec, action_spec, reset and step; or a function that makes one of them."
        )
    adapter = _jax_adapter(env)
    return _adapter("compiled").JaxLanes(_adapter(adapter).adapt(env) if adapter else env, settings)


def _as_gymnasium(env: Any) -> gymnasium.Env:
    return env if isinstance(env, gymnasium.Env) else _adapter("dm_env").FromDmEnv(env)


def _packages(env: Any) -> set[str]:
    """Where the classes of `env` come from, which tells its kind without importing anything."""
    return {kind.__module__.partition(".")[0] for kind in type(env).__mro__}


def _is_function(env: Any) -> bool:
    return isinstance(env, type) or (callable(env) and not hasattr(env, "step"))


def _is_single(env: Any) -> bool:
    # Wrappers of dm_env environments often only imitate the base class.
    has_spec_method = not isinstance(env, type) and callable(getattr(env, "action_spec", None))
    return (isinstance(env, gymnasium.Env) or has_spec_method) and "envpool" not in _packages(env)


def is_unity(env: Any) -> bool:
    """Whether `env` is a Unity game, or the name of one."""
    if isinstance(env, str):
        return _split(env)[0] == "unity"
    return type(env).__module__.startswith(f"{__package__}.unity")


def _jax_adapter(env: Any) -> str | None:
    # gymnax.make returns the pair (environment, parameters).
    packages = _packages(env[0] if type(env) is tuple and env else env)
    return next((name for package, name in _JAX_PACKAGES.items() if package in packages), None)


def _is_jax(env: Any) -> bool:
    protocol = ("observation_spec", "action_spec", "reset", "step")
    return bool(_jax_adapter(env)) or all(hasattr(env, name) for name in protocol)

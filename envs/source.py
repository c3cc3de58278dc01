"""What can be known about an environment before it is opened."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Self, TypeGuard

from ..utils.errors import MatineeError
from ..utils.settings import Count, check
from ..utils.signatures import signature
from ..utils.specs import EnvSpec
from .adapters import recognise
from .lanes import CompiledLanes, HostLanes
from .parameters import Parameter, as_parameter
from .records import GameEnv
from .registry import Kind, split_name
from .settings import AgentEnvSettings, EnvSettings

# A name, a function that makes an environment, or an instance, which needs no base class.
type EnvLike = str | Callable[..., Any] | object
type Opened = HostLanes | CompiledLanes | GameEnv
type InfoShapes = Mapping[str, Sequence[int]]

# Gymnasium's names import these modules by themselves, so naming one runs nothing more.
_OWN_MODULES = ("", "ale_py")
_NO_PARAMETERS = (
    "A JAX environment is compiled with its constants, so it takes no parameters. Give a fixed "
    "value in env_args, or let its reset draw one into its state."
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """An environment that is not yet open. `source_of` makes one."""

    env: Any = field(repr=False)
    """The name, function or instance, as it was given."""
    name: str
    """For display: the name itself, or that of the function or of the instance's class."""
    kind: Kind | None
    """Whether `open` gives `CompiledLanes`, `HostLanes`, or a game whose "agents" come and go.
    None for a function, which must be called first."""
    num_envs: int | None = None
    """The number of lanes or games that a host or Unity instance holds; None for anything else."""
    can_reopen: bool = True
    """Whether a second, independent copy can be opened, for example to evaluate in."""
    runs_code: bool = False
    """Whether the name says which module to import or which program to start."""
    task: str | None = None
    """A name without the place where its module or build lies, so that two can be compared."""
    video_args: dict[str, Any] = field(default_factory=dict)
    """The `env_args` to add so that the lanes can `render`."""
    is_unity: bool = False

    def as_game(self) -> Self:
        """A function's source, once it is known or required to make a game with several agents."""
        return dataclasses.replace(self, kind=self.kind or "agents")

    def open(
        self,
        num_envs: int | None = None,
        *,
        trained: EnvSpec | None = None,
        info: InfoShapes | None = None,
        parameters: Mapping[str, Parameter] | None = None,
        **settings: Any,
    ) -> Opened:
        """Make the lanes. The arguments are those of `make_env`."""
        given = check("parameters", parameters, dict[str, Any])
        values = {name: as_parameter(f"parameters.{name}", x) for name, x in given.items()}
        if values and self.kind == "compiled":
            raise MatineeError(_NO_PARAMETERS)
        opened = self._open(num_envs, trained, info, settings)
        if not values:
            return opened
        with contextlib.ExitStack() as refusal:
            if opened is not self.env:
                refusal.callback(opened.close)
            if isinstance(opened, CompiledLanes):  # as a function has turned out to give
                raise MatineeError(_NO_PARAMETERS)
            opened.set_parameters(values)
            refusal.pop_all()
        return opened

    def _open(
        self,
        num_envs: int | None,
        trained: EnvSpec | None,
        info: InfoShapes | None,
        settings: dict[str, Any],
    ) -> Opened:
        from . import opening  # which imports Gymnasium

        EnvSettings(**settings)  # so that a misspelt setting is answered with the public ones
        shapes: Any = {} if info is None else info  # converted, or refused, as a setting
        options = AgentEnvSettings(
            **settings,
            trained=None if self.kind == "agents" else trained,
            info=shapes,
        )
        num_envs = check("num_envs", num_envs, Count | None)
        if isinstance(self.env, str):
            return opening.open_name(self.env, num_envs, options)
        if self.kind is None:
            return opening.open_function(self.env, num_envs or 1, options)
        if _is_function(self.env):
            return opening.open_game_function(self.env, num_envs or 1, options)
        if options.env_args or options.workers:
            raise MatineeError(
                "env_args and workers need a name, or a function that makes the environment, "
                "not an instance."
            )
        if num_envs and self.num_envs not in (None, num_envs):
            raise MatineeError(
                f"num_envs is {num_envs}, but this instance holds {self.num_envs}. "
                "Leave num_envs out, or pass a function that makes one environment."
            )
        if self.kind == "agents" and self.can_reopen:
            return opening.open_jax_game(self.env, num_envs or 1, options)
        return opening.open_instance(self.env, options, owned=False)


def source_of(env: EnvLike) -> Source:
    """Look at an environment without importing its simulator, or calling its function.

    Args:
        env: A name, a function that makes an environment, an instance, or a `Source`, which is
            returned as it is. Any other object is an error.

    Example:
        >>> source = source_of("brax:ant")
        >>> source.kind, source.can_reopen, source.runs_code
        ('compiled', True, False)
    """
    if isinstance(env, Source):
        return env
    if isinstance(env, str):
        return _of_name(env)
    return _of_function(env) if _is_function(env) else _of_instance(env)


def _is_function(env: Any) -> TypeGuard[Callable[..., Any]]:
    return isinstance(env, type) or (callable(env) and not hasattr(env, "step"))


def _of_name(name: str) -> Source:
    simulator, rest = split_name(name)
    task, runs_code, can_reopen = name, False, True
    if simulator.names == "module:task":
        module, _, task = rest.rpartition(":")
        runs_code = module not in _OWN_MODULES
    elif simulator.names == "module":  # or an id in the simulator's own registry
        runs_code = "/" not in rest
    elif simulator.names == "program":  # without a path it is the editor, of which there is one
        task, runs_code, can_reopen = f"{simulator.prefix}:{PurePath(rest).stem}", True, bool(rest)
    return Source(
        env=name,
        name=name,
        kind=simulator.kind,
        can_reopen=can_reopen,
        runs_code=runs_code,
        task=task,
        video_args=_video_args(simulator.needs_render_mode),
        is_unity=simulator.prefix == "unity",
    )


def _of_function(function: Callable[..., Any]) -> Source:
    try:
        takes_mode = "render_mode" in signature(function).parameters
    except ValueError:  # one that is written in C may have no signature
        takes_mode = False
    inner = getattr(function, "func", function)  # of a partial
    name = getattr(inner, "__name__", type(inner).__name__)
    return Source(env=function, name=name, kind=None, video_args=_video_args(takes_mode))


def _of_instance(env: Any) -> Source:
    name = type(env[0] if type(env) is tuple and env else getattr(env, "unwrapped", env)).__name__
    if isinstance(env, HostLanes):
        return Source(env=env, name=name, kind="host", num_envs=env.num_envs, can_reopen=False)
    if isinstance(env, GameEnv):
        fields: dict[str, Any] = {"num_envs": env.num_envs, "is_unity": env.is_unity}
        return Source(env=env, name=name, kind="agents", can_reopen=False, **fields)
    if isinstance(env, CompiledLanes) or (simulator := recognise(env)).kind == "compiled":
        return Source(env=env, name=name, kind="compiled")  # its state is not in the instance
    if simulator.kind == "agents" and simulator.prefix != "pettingzoo":
        return Source(env=env, name=name, kind="agents")  # nor is a JAX game's
    is_many = simulator.batched and simulator.kind == "host"
    num_envs = getattr(env, "num_envs", None) if is_many else 1
    return Source(env=env, name=name, kind=simulator.kind, num_envs=num_envs, can_reopen=False)


def _video_args(needs_render_mode: bool) -> dict[str, Any]:
    return {"render_mode": "rgb_array"} if needs_render_mode else {}

"""The one call that opens any environment."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, overload

from ..utils.specs import EnvSpec
from .adapters import MakesGame
from .lanes import CompiledLanes, HostLanes
from .parameters import Parameter
from .source import EnvLike, InfoShapes, Opened, source_of

if TYPE_CHECKING:
    from gymnasium import Env
    from gymnasium.vector import VectorEnv

    from .compiled.lanes import JaxEnv
    from .unity.environment import UnityEnv


@overload
def make_env(env: UnityEnv, num_envs: int | None = None, **options: Any) -> UnityEnv: ...


@overload
def make_env(
    env: Env | type[Env] | VectorEnv | HostLanes, num_envs: int | None = None, **options: Any
) -> HostLanes: ...


@overload
def make_env(
    env: JaxEnv | CompiledLanes, num_envs: int | None = None, **options: Any
) -> CompiledLanes: ...


@overload
def make_env(
    env: EnvLike,
    num_envs: int | None = None,
    *,
    trained: EnvSpec | None = None,
    info: InfoShapes | None = None,
    parameters: Mapping[str, Parameter] | None = None,
    **settings: Any,
) -> Opened: ...


def make_env(
    env: EnvLike,
    num_envs: int | None = None,
    *,
    trained: EnvSpec | None = None,
    info: InfoShapes | None = None,
    parameters: Mapping[str, Parameter] | None = None,
    **settings: Any,
) -> Opened:
    """Open an environment as lanes: copies that step together, and reset themselves.

    Args:
        env: A name such as "CartPole-v1" or "brax:ant", a function that makes an environment, an
            instance, or a `Source`.
        num_envs: The number of lanes; by default the instance's own number, or 1. Compiled lanes
            serve any number, and a function that makes a vector environment decides its own.
        trained: The spec of an agent that is to act here. If it describes the same spaces, they
            are read as that agent read them, wherever `settings` do not say otherwise.
        info: The entries of each step's `info` to pass on in `Step.info`, as paths with their
            shapes, such as `{"cost": (), "contact/force": (3,)}`.
        parameters: Attributes of a host environment to set as each episode begins, or a Unity
            game's environment parameters: numbers, or samplers such as `Uniform`.
        **settings: The fields of `EnvSettings`, such as `env_args` and `max_episode_steps`.

    Returns:
        `CompiledLanes` for an environment written in JAX, a `GameEnv` for a game with several
        agents, and otherwise `HostLanes`. Closing them leaves an instance that was passed in open.

    Example:
        >>> lanes = make_env("CartPole-v1", 2)
        >>> observation, mask = lanes.reset(seeds=[0, 1])
        >>> observation.shape, lanes.step([0, 1]).reward.tolist()
        ((2, 4), [1.0, 1.0])
        >>> lanes.close()
    """
    source = source_of(env)
    settings |= {"trained": trained, "info": info, "parameters": parameters}
    try:
        return source.open(num_envs, **settings)
    except MakesGame:
        return source.as_game().open(num_envs, **settings)

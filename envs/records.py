"""What a collector sees of a simulator whose agents come, go and act in turn: a game."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import tree

from ..utils.errors import MatineeError
from ..utils.specs import EnvSpec, Shape, Tree
from .parameters import Parameter

_INFO = "reward", "group_reward", "team"  # the fields of `AgentRows` that reach `Block.info`
NO_PICTURE = "A Unity game sends no picture to record. Watch its window."


class AgentRows(NamedTuple):
    """One row for each of N agents of one behaviour, from all teams and games.

    A behaviour is a set of agents with the same spaces. N may be 0. No array is ever reused.
    """

    agent: np.ndarray  # int64 [N]; outlasts episodes; unique over games, teams and restarts
    observation: Tree  # like spec.observation, with leaves [N, ...] in the stored types
    mask: np.ndarray  # bool [N, spec.mask_size]; true is allowed, and terminals allow everything
    reward: np.ndarray  # float32 [N]; earned since the previous record, so by the previous action
    group_reward: np.ndarray  # float32 [N]; likewise
    first: np.ndarray  # bool [N]; a trajectory's first decision, whose rewards no action earned
    interrupted: np.ndarray  # bool [N]; a terminal that is a truncation, and so bootstraps
    team: np.ndarray  # int32 [N]
    group: np.ndarray  # int64 [N]; 0 for none, otherwise unique as `agent` is

    def take(self, rows: np.ndarray) -> AgentRows:
        """Those that an array of flags or of indices picks."""
        observation = tree.map_structure(lambda x: x[rows], self.observation)
        return AgentRows(self.agent[rows], observation, *(x[rows] for x in self[2:]))


class Records(NamedTuple):
    """One step of one behaviour. Handle the fields in order: an agent may be in several."""

    lost: np.ndarray  # int64; agents whose last action a reset or a crash left with no outcome
    terminals: AgentRows  # each ends a trajectory that has had a decision, and gets no action
    decisions: AgentRows  # each needs an action, in this order


class GameEnv(ABC):
    """Copies of a game, which restart by themselves. Results and actions are keyed by behaviour.

    A behaviour is in a result only if something happened to it, so a result may be empty.

    Example:
        with matinee.make_env("pettingzoo:mpe2.simple_spread_v4", 2) as game:
            decisions = game.reset(seed=0)["agent"].decisions  # 3 agents in each of 2 games
            result = game.step({"agent": np.zeros(len(decisions.agent), int)})
    """

    specs: dict[str, EnvSpec]  # by behaviour; a Unity game's grow as its behaviours appear
    num_envs: int
    is_unity = False
    is_turn_based = False  # it is known to ask one agent at a time
    warns_of_age = True  # of what a Unity game's package lacks for training and for export
    time_horizon = 64  # for training: the most steps of an agent that one return sums over
    timeout = 0.0  # seconds to wait for a behaviour that has not appeared
    should_stop: Callable[[], bool] = bool  # polled during any long wait

    @property
    @abstractmethod
    def teams(self) -> set[int]:
        """Those that are known so far."""

    @property
    def float_image_order(self) -> Any:
        """Where the channels of its float images are, if it has one order for all."""
        return None

    def assign(self, names: Collection[str]) -> None:  # noqa: B027
        """Before a reset: share the agents out among these policies, where there is a choice."""

    def stagger(self) -> None:  # noqa: B027
        """From now on, a result may hold only some copies, if that lets the others work on."""

    @abstractmethod
    def reset(self, seed: int | None = None) -> dict[str, Records]:
        """Restart every agent. Without a seed, the games' random numbers go on."""

    def step(self, actions: Mapping[str, Tree]) -> dict[str, Records]:
        self.send(actions)
        return self.receive()

    @abstractmethod
    def send(self, actions: Mapping[str, Tree]) -> None:
        """Answer the latest decisions, and return while the games compute.

        Each behaviour with decisions needs its spec's action tree, with a row for each.
        """

    @abstractmethod
    def receive(self) -> dict[str, Records]:
        """Wait for the games' next step."""

    @abstractmethod
    def set_parameters(self, parameters: Mapping[str, Parameter]) -> None:
        """Change these environment parameters from the next send or reset on."""

    def drain_statistics(self) -> dict[str, Any]:
        """What the games have reported since the last call."""
        return {}

    def render(self) -> np.ndarray:
        """The first game as a uint8 picture [H, W, 3], while it awaits actions."""
        raise MatineeError(NO_PICTURE)

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def eventful(result: Mapping[str, Records]) -> dict[str, Records]:
    return {
        name: x
        for name, x in result.items()
        if len(x.decisions.agent) or len(x.terminals.agent) or len(x.lost)
    }


def game_seeds(seed: int, count: int) -> list[int]:
    """Unrelated ones, so that runs with neighbouring seeds share no episodes."""
    return (np.random.SeedSequence(seed).generate_state(count) >> 1).tolist()


def check_info(wanted: Mapping[str, Shape]) -> None:
    """Raise unless an agent asks only for what the records of a game say of each step."""
    for name, shape in wanted.items():
        if name not in _INFO or shape:
            raise MatineeError(
                f"A game's steps have no info {name!r} of shape {shape}. They have the "
                f"single numbers {', '.join(_INFO)}."
            )

"""PettingZoo's parallel and turn-based games, in this process or in workers."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tree

from ...utils.errors import MatineeError, require
from ...utils.specs import Tree
from ..host.parameters import checked
from ..host.pool import WorkerPool, pickled
from ..parameters import Parameter
from ..records import Records, eventful, game_seeds
from ..settings import EnvSettings
from .seats import SeatedGame, check_settings
from .tables import Tables


def make(name: str, num_envs: int, settings: EnvSettings) -> PettingZooEnv:
    """`name` is a module such as "mpe2.simple_tag_v4", or an id such as "classic/rps-v2"."""
    require("pettingzoo", "pettingzoo")
    return PettingZooEnv(functools.partial(_make_named, name), num_envs, settings)


def adapt(env: Any, settings: EnvSettings, owned: bool) -> PettingZooEnv:
    return PettingZooEnv(lambda: env, 1, settings, env)


class PettingZooEnv(SeatedGame):
    """`num_envs` games from `function`. Those that are `made` already are left open at the end."""

    def __init__(
        self, function: Callable[..., Any], num_envs: int, settings: EnvSettings, *made: Any
    ) -> None:
        check_settings(settings)
        parts = np.array_split(np.arange(num_envs), min(settings.workers or 1, num_envs))
        self._spans = [range(part[0], part[-1] + 1) for part in parts]
        self._pool: WorkerPool | None = None
        with contextlib.ExitStack() as cleanup:
            if settings.workers:
                recipe = pickled((function, settings))
                self._pool = WorkerPool(Tables, self._spans)
                cleanup.callback(self._pool.close)
                found, *others = self._ask("make", [(recipe, span) for span in self._spans])
                if any(other != found for other in others):
                    raise MatineeError("Every copy of the game must have the same agents.")
            else:
                self._tables = Tables(cleanup)
                found = self._tables.fill(function, settings, self._spans[0], *made)
            seats, self.is_turn_based = found
            super().__init__(seats, num_envs)
            self.cleanup = cleanup.pop_all()
        self._counts: list[dict[str, int]] = []  # of the decisions that each span waits for
        self._sent: tuple[str, list[Any]] | None = None
        self._parameters: dict[str, Parameter] = {}

    def reset(self, seed: int | None = None) -> dict[str, Records]:
        ended = self.receive() if self._sent else {}
        seeds = game_seeds(seed or 0, self.num_envs) if seed is not None or not self._counts else []
        self._send("reset", [(self.behaviors, seeds[x.start : x.stop]) for x in self._spans])
        result = self.receive()
        for name, (lost, terminals, _) in () if seeds else ended.items():  # which nobody will see
            nobody = terminals.take(np.zeros(0, int))
            own = result.get(name, Records(lost[:0], nobody, nobody))
            result[name] = own._replace(lost=np.concatenate([lost, terminals.agent, own.lost]))
        return result

    def send(self, actions: Mapping[str, Tree]) -> None:
        if self._sent or not self._counts:
            raise MatineeError(
                "No game awaits actions: each send must follow a reset or a receive."
            )
        requests: list[dict[str, Tree]] = [{} for _ in self._spans]
        for name in self.specs:
            ends = np.cumsum([0, *(counts[name] for counts in self._counts)])
            for request, start, stop in zip(requests, ends, ends[1:], strict=False):
                if stop > start:
                    request[name] = _rows(actions[name], slice(start, stop))
        self._send("step", requests)

    def receive(self) -> dict[str, Records]:
        if not self._sent:
            raise MatineeError("No message is on its way: each receive must follow a send.")
        (command, requests), self._sent = self._sent, None
        if self._pool:
            parts = list(self._pool.receive(range(len(requests))).values())
        else:
            parts = [getattr(self._tables, command)(*requests)]
        self._counts = [{n: len(x.decisions.agent) for n, x in part.items()} for part in parts]
        if len(parts) > 1:
            parts = [tree.map_structure(lambda *x: np.concatenate(x), *parts)]
        return eventful(parts[0])

    def set_parameters(self, parameters: Mapping[str, Parameter]) -> None:
        """They are attributes of the unwrapped game, which are set as each episode begins."""
        self._parameters |= checked(parameters)

    def render(self) -> np.ndarray:
        (picture,) = self._ask("render", [None])
        if not isinstance(picture, np.ndarray) or picture.shape[2:] != (3,):
            raise MatineeError('To be recorded, make the game with render_mode="rgb_array".')
        return picture

    def close(self) -> None:
        self.cleanup.close()

    def _send(self, command: str, requests: list[Any]) -> None:
        """Workers begin at once. In this process, the work is left to `receive`."""
        if self._parameters:
            self._ask("set_parameters", [self._parameters] * len(self._spans))
            self._parameters = {}
        self._sent = command, requests
        if self._pool:
            self._pool.send(command, dict(enumerate(requests)))

    def _ask(self, command: str, requests: list[Any]) -> list[Any]:
        if self._pool:
            return list(self._pool.ask(command, dict(enumerate(requests))).values())
        return [getattr(self._tables, command)(*requests)]


def _rows(actions: Tree, span: slice) -> Tree:
    return tree.map_structure(lambda x: np.asarray(x)[span], actions)


def _make_named(name: str, /, **env_args: Any) -> Any:
    """The parallel form, if the game has one."""
    import pettingzoo
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    try:
        if "/" in name:
            parallel = {x.rpartition("-v")[0] for x in pettingzoo.parallel_registry}
            is_parallel = name in pettingzoo.parallel_registry or name in parallel
            return pettingzoo.make("parallel" if is_parallel else "aec", name, **env_args)
        module = importlib.import_module(name.strip(".") or "pettingzoo")
    except (ImportError, PettingZooRegistryError) as error:
        raise MatineeError(
            f"The PettingZoo game {name!r} cannot be loaded: {error}. Name an installed module, as "
            "in pettingzoo:mpe2.simple_spread_v4, or an id, as in pettingzoo:classic/tictactoe-v3."
        ) from error
    if not (function := getattr(module, "parallel_env", None) or getattr(module, "env", None)):
        raise MatineeError(f"The module {name} has neither a parallel_env nor an env function.")
    return function(**env_args)

"""Lanes over EnvPool."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tree
from gymnasium.vector import VectorEnv

from ...utils.errors import MatineeError, require, unknown
from ...utils.specs import Tree
from ..adapters import construct
from ..settings import EnvSettings
from .atari import refuse_false_scores
from .guarded import Endings
from .vector import VectorLanes

# Entries of `info` that serve EnvPool's own bookkeeping.
_BOOKKEEPING = ("env_id", "players/env_id", "elapsed_step", "terminated", "reward")
_NO_LIMIT = 2**31 - 1


def make(task: str, num_envs: int, settings: EnvSettings) -> PoolLanes:
    envpool = require("envpool", "envpool")
    if task not in envpool.list_all_envs():
        raise unknown("EnvPool task", task, envpool.list_all_envs())
    options = dict(settings.env_args)
    if settings.max_episode_steps:
        options["max_episode_steps"] = settings.max_episode_steps
    if settings.workers:
        options["num_threads"] = settings.workers
    for name in options.keys() & {"seed", "env_seed", "num_envs"}:
        raise MatineeError(f"Leave {name} out of env_args: the run's own settings decide it.")
    build = partial(envpool.make_gymnasium, task, num_envs=num_envs, **options)
    return PoolLanes(construct(build, {}), settings, owned=True, rebuild=build)


def adapt(pool: Any, settings: EnvSettings, owned: bool) -> PoolLanes:
    return PoolLanes(pool, settings, owned)


class PoolLanes(VectorLanes):
    """A pool takes its seeds at construction, so seeding makes it anew if `rebuild` is given."""

    def __init__(
        self,
        pool: Any,
        settings: EnvSettings,
        owned: bool,
        rebuild: Callable[..., Any] | None = None,
    ) -> None:
        is_gymnasium = isinstance(pool, VectorEnv)
        if not is_gymnasium or pool.is_async or pool.config["max_num_players"] > 1:
            raise MatineeError(
                "An EnvPool must have the Gymnasium interface, one player, and no batch_size."
            )
        refuse_false_scores(pool.config, ("reward_clip", "episodic_life"))
        self._rebuild = rebuild
        super().__init__(pool, settings, owned, resets_lanes=True)

    def own_limits(self) -> list[int | None]:
        limit = self.env.config["max_episode_steps"]
        return [limit if limit < _NO_LIMIT else None]

    def seed(self, seeds: list[int]) -> None:
        if self._rebuild:
            self.env.close()
            del self.env  # a pool of robots takes gigabytes, which only this frees
            self.env = self._rebuild(seed=[seed % 2**31 for seed in seeds])
        super().seed(seeds)

    def close(self) -> None:
        if hasattr(self, "env"):
            super().close()

    def advance(self, action: Tree) -> Endings:
        endings = super().advance(action)
        for scalars in filter(None, endings.values()):
            for name in _BOOKKEEPING:
                scalars.pop(name, None)
        return endings

    def reset_all(self, seeds: list[int] | None) -> tuple[Any, Any]:
        return self.env.reset()

    def reset_some(self, chosen: np.ndarray) -> tuple[Any, Any]:
        result = self.env.reset(np.flatnonzero(chosen).astype(np.int32))

        def spread(rows: np.ndarray) -> np.ndarray:
            full = np.zeros((self.num_envs, *rows.shape[1:]), rows.dtype)
            full[result[1]["env_id"]] = rows
            return full

        return tree.map_structure(spread, result)

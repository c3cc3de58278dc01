"""Playing whole episodes of a Unity game with a fixed policy."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...agents.model import Model
from ...envs.unity.process import find_build
from ...envs.unity.records import Records
from ..evaluation import LONGEST_EPISODE, Evaluation
from ..fit import check_fit
from .actor import Actor
from .collector import Episode
from .games import EDITOR, only_behavior, open_game


def game_seed(seed: int) -> int:
    """Not training's own, whose first episodes the policy has learned from."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


class Scorer:
    """Follows the first `count` episodes to begin; the first to end would be the short ones."""

    def __init__(self, count: float) -> None:
        self.count = count
        self.finished: list[Episode] = []
        self.cut: set[int] = set()  # the places in `finished` of those that had not ended
        self._open: dict[int, Episode] = {}
        self._silence = 0

    @property
    def done(self) -> bool:
        return len(self.finished) >= self.count

    def add(self, records: Records) -> None:
        lost, terminals, decisions = records
        for agent in lost.tolist():
            self._open.pop(agent, None)
        self._silence += 1
        for batch in (terminals, decisions):
            columns = batch.agent.tolist(), batch.reward.tolist(), batch.first.tolist()
            for agent, reward, first in zip(*columns, strict=True):
                if agent in self._open:
                    total, length = self._open.pop(agent)
                    self._silence, episode = 0, Episode(total + reward, length + 1)
                    # What follows a cut counts as a new episode, since no other may ever begin.
                    first = batch is decisions and episode.length >= LONGEST_EPISODE
                    if first:
                        self.cut.add(len(self.finished))
                    if first or batch is terminals:
                        self.finished.append(episode)
                    else:
                        self._open[agent] = episode
                if first and len(self.finished) + len(self._open) < self.count:
                    self._open[agent] = Episode(0.0, 0)
        if self._silence >= LONGEST_EPISODE:  # they no longer ask for decisions, while others do
            self.cut.update(range(len(self.finished), len(self.finished) + len(self._open)))
            self.finished += self._open.values()
            self._open.clear()


class UnityEvaluator:
    """Starts a build afresh for each evaluation, since a game takes a seed only as it connects."""

    def __init__(
        self, env: Any, episodes: int, env_settings: dict[str, Any], deterministic: bool
    ) -> None:
        self._env, self._episodes, self._deterministic = env, episodes, deterministic
        self._settings = env_settings
        if isinstance(env, str) and env != EDITOR:
            find_build(env.removeprefix(EDITOR))
            # The port and the log file may be in use by the game that is training.
            arguments = env_settings.get("env_args", {}) | {"port": 0}
            if logs := arguments.get("log_folder"):
                arguments["log_folder"] = Path(logs, "evaluation")
            self._settings = env_settings | {"env_args": arguments}

    def __call__(self, model: Model, seed: int, show: Callable | None = None) -> Evaluation:
        with contextlib.ExitStack() as stack:
            game = open_game(self._env, None, self._settings, stack)
            game.warns_of_age = False  # training has said it once
            result = game.reset(game_seed(seed))
            name, scorer = only_behavior(game), Scorer(self._episodes)
            check_fit(model.spec, game.specs[name])
            crowd = len(result[name].decisions.agent) if result else 0
            actor = Actor.of_model(model, crowd, seed, self._deterministic)
            while not scorer.done:
                records = result.get(only_behavior(game))
                game.send({name: actor.act(records).for_game} if records else {})
                if records:
                    scorer.add(records)
                game.drain_statistics()
                result = result if scorer.done else game.receive()
        returns, lengths = zip(*scorer.finished, strict=True)
        cut = np.isin(np.arange(len(returns)), list(scorer.cut))
        return Evaluation(np.array(returns), np.array(lengths), cut)

    def close(self) -> None:
        """No game outlives its evaluation."""

"""Playing whole episodes of a game with several agents, with fixed policies."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...agents.model import Model
from ...envs.games.seats import SeatedGame, behaviors_of
from ...envs.records import NO_PICTURE, GameEnv, Records
from ...envs.source import EnvLike, source_of
from ...envs.unity.process import find_build
from ...utils.errors import MatineeError
from ..multiagent.actor import Actor, actor_seed, share_out
from ..multiagent.games import EDITOR, check_two_teams, only_behavior, open_game, several_behaviors
from .fit import check_fit
from .result import LONGEST_EPISODE, Evaluation
from .scoring import Match, Scorer, match_of

__all__ = ["RANDOM", "GameEvaluator", "Scorer", "game_seed"]

RANDOM = "random"  # an opponent that takes any legal action
_MOST_COPIES = 16
_NONE_LEFT = "Every behaviour has a policy already, so none is left for the opponent to play."


def game_seed(seed: int) -> int:
    """Not training's own, whose first episodes the policy has learned from."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


class GameEvaluator:
    """Of several behaviours, the one of this `name` is scored, and `others` gives all their models.

    `against` plays the behaviours that have no model, or the other teams of a game's only one.
    A Unity build is started afresh for each evaluation, since it takes a seed only as it connects.
    """

    def __init__(
        self,
        env: EnvLike,
        episodes: int,
        env_settings: dict[str, Any],
        deterministic: bool = True,
        name: str = "",
        others: Callable[[], dict[str, Model]] = dict,
        against: Model | str | None = None,
        most_envs: int | None = None,
    ) -> None:
        self._source = source = source_of(env).as_game()
        self._episodes, self._deterministic, self._against = episodes, deterministic, against
        self._settings, self._name, self._others = env_settings, name, others
        self._stack = contextlib.ExitStack()
        self._game: GameEnv | None = None
        self._actors: dict[tuple[str, bool], Actor] = {}  # by behaviour, and whether it opposes
        if source.kind != "agents":
            raise MatineeError("Several policies can only be evaluated in a game that has them.")
        if source.is_unity and source.can_reopen:
            find_build(source.name.removeprefix(EDITOR))
            # The port and the log file may be in use by the game that is training.
            arguments = env_settings.get("env_args", {}) | {"port": 0}
            if logs := arguments.get("log_folder"):
                arguments["log_folder"] = Path(logs, "evaluation")
            self._settings = env_settings | {"env_args": arguments}
        if not source.is_unity:
            # The first episodes to begin are scored, so many copies would favour whoever opens.
            copies = source.num_envs or min(-(-episodes // 4), most_envs or _MOST_COPIES)
            self._game = open_game(source, copies, env_settings, self._stack)

    def __call__(self, model: Model, seed: int, show: Callable | None = None) -> Evaluation:
        name = self._name
        match = self.play(self._others() | {name: model}, [name], seed, show)[name]
        return match if self._against else Evaluation(match.returns, match.lengths, match.cut)

    def play(
        self, models: dict[str, Model], scored: list[str], seed: int, show: Callable | None = None
    ) -> dict[str, Match]:
        """The name "" stands for the game's only behaviour."""
        if show and self._source.is_unity:
            raise MatineeError(NO_PICTURE)
        with contextlib.ExitStack() as stack:
            game = self._game or open_game(self._source, None, self._settings, stack)
            game.warns_of_age = False  # training has said it once
            game.assign(self._names(game, models))
            result = game.reset(game_seed(seed))
            if "" in models and self._against:
                return {"": self._on_each_side(game, result, models[""], seed, show)}
            names = {name: name or only_behavior(game) for name in models}
            models = {names[name]: model for name, model in models.items()}
            counts = {names[name]: self._episodes for name in scored}
            scorers = self._round(game, result, models, counts, seed, show)
            if self._against and game.specs.keys() <= models.keys():
                raise MatineeError(_NONE_LEFT)
        return {name: match_of([scorers[names[name]]]) for name in scored}

    def close(self) -> None:
        self._stack.close()

    def _names(self, game: GameEnv, models: dict[str, Model]) -> list[str]:
        """Those of the policies, and those of the agents that are left to the opponent."""
        names = [name for name in models if name]
        if names and self._against and isinstance(game, SeatedGame):
            left = [x for x in game.seats if x.name not in names and x.kind not in names]
            if not left:
                raise MatineeError(_NONE_LEFT)
            alike = behaviors_of(game.seats)
            names += dict.fromkeys(x.kind if x.kind in alike else x.name for x in left)
        return names

    def _on_each_side(
        self, game: GameEnv, result: dict[str, Records], model: Model, seed: int, show: Any
    ) -> Match:
        """A round for each team. A Unity game's teams are all known only after the first."""
        name, scorers, played = only_behavior(game), list[Scorer](), set[int]()
        if not game.is_unity:
            check_two_teams(game, "An opponent")
        while left := self._episodes - sum(len(scorer.finished) for scorer in scorers):
            team, sides = min(game.teams - played), max(len(game.teams), 2) - len(played)
            if played:
                result, seed, show = game.reset(), seed + 1, None
            counts = {name: -(-left // sides)}
            scorers += self._round(game, result, {name: model}, counts, seed, show, team).values()
            check_two_teams(game, "An opponent")
            played.add(team)
        return match_of(scorers)

    def _round(
        self,
        game: GameEnv,
        result: dict[str, Records],
        models: dict[str, Model],
        counts: dict[str, int],
        seed: int,
        show: Callable | None,
        team: int | None = None,
    ) -> dict[str, Scorer]:
        """Play on from a reset's `result`. With a `team`, the opponent plays all the others."""
        scorers = {name: Scorer(count, bool(self._against)) for name, count in counts.items()}
        absent = 0
        actors: dict[str, list[Actor]] = {}
        filmed: dict[int, int] = {}
        while True:
            actions = {}
            for name, records in result.items():
                if name not in actors:
                    if name not in models and (team is not None or not self._against):
                        raise several_behaviors(game)
                    players = [models.get(name), *([] if team is None else [None])]
                    crowd = len(records.decisions.agent)
                    actors[name] = [self._actor(game, name, x, crowd, seed) for x in players]
                lost, terminals, decisions = records
                if team is None:
                    actions[name] = actors[name][0].act(records).for_game
                else:
                    actions[name] = share_out(records, actors[name], decisions.team != team)
                    own = (rows.take(rows.team == team) for rows in (terminals, decisions))
                    records = Records(lost, *own)
                if name in scorers:
                    scorers[name].add(records)
            show = show if show and _goes_on(game, result, filmed) else None
            if show:
                show(game.render())
            game.send(actions)
            game.drain_statistics()
            if not show and all(scorer.done for scorer in scorers.values()):
                return scorers
            missing = [name for name, scorer in scorers.items() if not scorer.has_begun]
            if missing and (absent := absent + 1) > LONGEST_EPISODE:
                raise MatineeError(f"No agent of {missing[0]} appeared in evaluation.")
            result = game.receive()

    def _actor(self, game: GameEnv, name: str, own: Model | None, crowd: int, seed: int) -> Actor:
        """For a behaviour's `own` model, or else for the opponent. It is compiled only once."""
        model, role = self._against if own is None else own, (name, own is None)
        is_first = own is not None and name == next(iter(game.specs))
        seed = actor_seed(seed % 2**32, "" if is_first else repr(role))
        if isinstance(model, Model):
            check_fit(model.spec, game.specs[name])
        if role in self._actors:
            self._actors[role].restart(seed)
            if isinstance(model, Model):
                self._actors[role].use_model(model)
        elif isinstance(model, Model):
            self._actors[role] = Actor.of_model(model, crowd, seed, self._deterministic)
        else:
            self._actors[role] = Actor.random(game.specs[name], crowd, seed)
        return self._actors[role]


def _goes_on(game: GameEnv, result: dict[str, Records], steps: dict[int, int]) -> bool:
    """Whether the first copy is still in its first episode. `steps` are those of its agents."""
    assert isinstance(game, SeatedGame)
    had_begun = bool(steps)
    for records in result.values():
        for agent in (*records.lost.tolist(), *records.terminals.agent.tolist()):
            steps.pop(agent, None)
    if had_begun and not steps:
        return False
    for records in result.values():
        for agent in records.decisions.agent[records.decisions.agent < len(game.seats)].tolist():
            steps[agent] = steps.get(agent, 0) + 1
    return max(steps.values(), default=0) < LONGEST_EPISODE

"""The one game loop, which serves a trainer or a player for each behaviour."""

import contextlib
import logging

import jax

from ...envs.unity import GameQuit, Records, UnityEnv, WaitInterrupted
from ...export.behaviour import unity_support
from ...training.devices import prepare_jax
from ...training.interrupts import Interrupts
from .config import behavior_settings
from .parameters import Lessons
from .results import Results
from .sections import Config
from .trainers import Player, Trainer

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        config: Config,
        results: Results,
        lessons: Lessons,
        game: UnityEnv,
        stack: contextlib.ExitStack,
    ) -> None:
        self._config, self._results, self._lessons = config, results, lessons
        self._game, self._stack = game, stack
        self._trainers: dict[str, Trainer] = {}
        self._players: dict[str, Player] = {}
        if config.torch_settings.device == "cpu":
            jax.config.update("jax_platforms", "cpu")
        prepare_jax()

    def run(self) -> None:
        """Play until every behaviour has made its steps. However it ends, each is saved."""
        result = self._game.reset(self._config.env_settings.seed)
        self._begin()
        with Interrupts() as interrupts, contextlib.ExitStack() as self._saving:
            self._game.should_stop = interrupts
            try:
                while not self._step(result) and not interrupts():
                    result = self._next()
            except WaitInterrupted:
                pass
            except GameQuit as quit:
                log.info("%s", quit)
        if interrupts() and self._trainers:
            log.info("Stopped. Continue with --resume.")
        interrupts.raise_if_received()

    def _begin(self) -> None:
        package = ".".join(map(str, self._game.versions.package))
        log.info("Connected to a game with package %s, with seed %d.", package, self._seed)
        self._engine, problem = unity_support(package)
        for name in self._game.specs:  # a mistake should not cost the run that --force replaces
            behavior_settings(self._config, name)
        if not self._config.checkpoint_settings.inference:
            if problem:
                log.warning("%s", problem)
            self._results.begin(self._lessons.numbers)

    def _step(self, result: dict[str, Records]) -> bool:
        """Answer the games, and learn while they compute. Returns whether training is over."""
        trainers, players = self._trainers, self._players
        for name in result:
            if name not in trainers and name not in players:
                self._add(name)
        self._game.send(
            {name: (trainers.get(name) or players[name]).act(x) for name, x in result.items()}
        )
        statistics = self._game.drain_statistics()
        for trainer in trainers.values() if statistics else ():
            trainer.engine.statistics.add(statistics)
        for name, records in result.items():
            self._lessons.note(name, (trainers.get(name) or players[name]).digest(records))
        return bool(trainers) and all(trainer.session.done for trainer in trainers.values())

    def _next(self) -> dict[str, Records]:
        met = self._lessons.advance({name: x.progress for name, x in self._trainers.items()})
        if met:
            self._game.set_parameters(self._lessons.values)
            self._results.write_status(self._lessons.numbers)
            self._label()
        resets = any(rule.require_reset for rule in met)
        return self._game.reset() if resets else self._game.receive()

    def _add(self, name: str) -> None:
        config, game = self._config, self._game
        if config.checkpoint_settings.inference:
            self._players[name] = Player(name, game.specs[name], config, self._results)
            return
        trainer = Trainer(name, game, config, self._results, self._engine, self._stack)
        self._trainers[name] = self._saving.enter_context(trainer.saving())
        self._label()

    def _label(self) -> None:
        labels = {f"lesson/{name}": float(n) for name, n in self._lessons.numbers.items()}
        for trainer in self._trainers.values():
            trainer.engine.labels = labels

    @property
    def _seed(self) -> int:
        return self._config.env_settings.seed

"""The one game loop, which serves a trainer or a player for each behaviour."""

import contextlib
import logging

import jax

from ...envs.unity import GameQuit, Records, UnityEnv, WaitInterrupted
from ...training.interrupts import Interrupts
from ...training.orbax_io import import_early
from ...training.replacement import Replacement
from ...training.runtime import prepare_jax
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
        self._interrupts, self._replacement = Interrupts(), Replacement()
        if config.torch_settings.device == "cpu":
            jax.config.update("jax_platforms", "cpu")
        prepare_jax()

    def run(self) -> None:
        """Play until every behaviour has made its steps. However it ends, each is saved."""
        game, seed = self._game, self._config.env_settings.seed
        game.warns_of_age = not self._config.checkpoint_settings.inference
        result = game.reset(seed)
        log.info(
            "Connected to a game with package %s, with seed %d.", game.versions.package_name, seed
        )
        if self._results.replaces and not self._config.checkpoint_settings.inference:
            self._replacement.add(self._record)
        for name in game.specs:
            self._add(name)
        with self._interrupts as interrupts, contextlib.ExitStack() as self._saving:
            game.should_stop = interrupts
            if self._trainers:
                self._begin()
            try:
                while not self._step(result) and not interrupts():
                    result = self._next()
            except WaitInterrupted:
                pass
            except GameQuit as quit:
                # Stop in the editor is the user's wish. A build that quits has cut training short.
                if self._trainers and self._config.env_settings.env_path and not interrupts():
                    raise
                log.info("%s", quit)
        if interrupts() and self._trainers:
            log.info("Stopped by %s. Continue with --resume.", interrupts.cause)
        interrupts.raise_if_received()

    def _begin(self) -> None:
        if not self._replacement.is_pending:
            self._record()
        for trainer in self._trainers.values():
            self._saving.enter_context(trainer.saving(self._interrupts))
        import_early()

    def _record(self) -> None:
        self._results.begin(self._lessons.numbers, self._trainers)

    def _step(self, result: dict[str, Records]) -> bool:
        """Answer the games, and learn while they compute. Returns whether training is over."""
        trainers, players = self._trainers, self._players
        for name in result:
            if name not in trainers and name not in players:
                self._add(name)
                if name in trainers:
                    self._saving.enter_context(trainers[name].saving(self._interrupts))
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
            if not self._replacement.is_pending:
                self._results.write_status(self._lessons.numbers)
            self._label()
        resets = any(rule.require_reset for rule in met)
        return self._game.reset() if resets else self._game.receive()

    def _add(self, name: str) -> None:
        config, game = self._config, self._game
        if config.checkpoint_settings.inference:
            self._players[name] = Player(name, game.specs[name], config, self._results)
            return
        self._trainers[name] = Trainer(
            name, game, config, self._results, self._replacement, self._stack
        )
        self._label()

    def _label(self) -> None:
        labels = {f"lesson/{name}": float(n) for name, n in self._lessons.numbers.items()}
        for trainer in self._trainers.values():
            trainer.engine.labels = labels

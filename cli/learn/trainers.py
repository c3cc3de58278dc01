"""What serves one behaviour: a trainer, or under --inference a player."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from ... import export
from ...agents.policy import Policy
from ...envs.unity import Records, UnityEnv
from ...training import files
from ...training.fit import check_fit
from ...training.folder import CHECKPOINTS, CONFIG
from ...training.interrupts import Interrupts
from ...training.loading import load
from ...training.logs import Row
from ...training.opening import open_session
from ...training.replacement import Replacement
from ...training.settings import RunSettings
from ...training.shelf import saved_steps
from ...training.tally import Tally
from ...training.unity.actor import Actor
from ...training.unity.collector import Collector
from ...training.unity.engine import UnityEngine
from ...training.unity.evaluation import Scorer
from ...training.unity.games import EDITOR
from ...utils.specs import EnvSpec, Tree
from .config import behavior_settings
from .parameters import parameter
from .results import Results
from .sections import Config
from .translation import game_arguments, make_agent, tags

log = logging.getLogger(__name__)


class Trainer:
    """After `max_steps` it goes on acting, for the other behaviours' sake, but learns no more."""

    def __init__(
        self,
        name: str,
        game: UnityEnv,
        config: Config,
        results: Results,
        replacement: Replacement,
        stack: contextlib.ExitStack,
    ) -> None:
        self._name, self._results, self._unity_engine = name, results, game.versions.support.engine
        behavior, path = behavior_settings(config, name), config.env_settings.env_path
        settings = _run_settings(name, config, results)
        self.engine = UnityEngine(
            make_agent(behavior, game.specs[name]),
            game,
            name,
            settings,
            Collector(behavior.time_horizon, behavior.reward_signals.extrinsic.strength),
            behavior.network_settings.deterministic,
            getattr(behavior.hyperparameters, "save_replay_buffer", False),
        )
        self.session = open_session(
            self.engine,
            EDITOR + (str(Path(path).absolute()) if path else ""),
            make_evaluator=lambda: None,
            callback=self._report,
            resuming=results.continues and (results.folder / name / CONFIG).exists(),
            stack=stack,
            tags=functools.partial(tags, behavior),
            replacement=replacement,
        )
        self._replacement = replacement
        self._exported: int | None = None
        step, kind = self.session.clock.step, behavior.trainer_type.upper()
        log.info("%s: training with %s from step %d to %d.", name, kind, step, settings.steps)

    @property
    def progress(self) -> float:
        return self.session.clock.step / self.engine.steps

    def act(self, records: Records) -> Tree:
        return self.engine.act(records)

    def digest(self, records: Records) -> list[float]:
        """Learn, log and save as far as each is due. Returns those of the episodes that ended."""
        session, tally, before = self.session, Tally(), self.session.clock.step
        if session.done:
            return []
        episodes = self.engine.digest(records, before, tally)
        if tally.steps:
            session.absorb([tally])
            session.settle()
            interval = session.settings.checkpoint_every or math.inf
            if session.clock.step // interval > before // interval:
                self._export_or_warn()
        return [episode.reward for episode in episodes]

    @contextlib.contextmanager
    def saving(self, interrupts: Interrupts) -> Iterator[Self]:
        """Leave a checkpoint and the final model, after an error too unless it was divergence."""
        try:
            with self.session.saving_on_error(interrupts):
                yield self
        except BaseException:
            saved = saved_steps(self._results.folder / self._name / CHECKPOINTS)
            if self.session.clock.step in saved and not interrupts.insisted:
                self._export_or_warn(final=True)
            raise
        self.session.save_and_wait()
        self._export(final=True)

    def _export(self, final: bool) -> None:
        if self._replacement.is_pending:  # no behaviour has made a step, so the earlier run stays
            return
        results, name, step = self._results, self._name, self.session.clock.step
        path = results.numbered_model(name, step)
        if self._exported != step:
            policy = Policy(self.engine.model(0))
            export.to_onnx(policy, path, unity=True, engine=self._unity_engine)
            self._exported = step
        # Any later ones are from before a crash that this start has gone back behind.
        earlier = results.numbered_models(name)
        for old in earlier[: earlier.index(path) + 1][: -self.engine.settings.keep_checkpoints]:
            files.remove(old)
        if final:
            content, path = path.read_bytes(), results.final_model(name)
            files.write_bytes(path, content)
        log.info("Exported %s", path)

    def _export_or_warn(self, final: bool = False) -> None:
        try:
            self._export(final)
        except Exception as error:  # training goes on, and the last export decides the exit status
            log.warning("%s was not exported. %s", self._name, error)

    def _report(self, row: Row) -> None:
        summary = _summary(row.get("episode_return"))
        log.info(
            "%s. Step: %d. Time Elapsed: %.3f s. %s Training.",
            *(self._name, row["step"], row["seconds"], summary),
        )


class Player:
    """Plays a saved policy, and reports its returns every `summary_freq` steps."""

    def __init__(self, name: str, spec: EnvSpec, config: Config, results: Results) -> None:
        self._name, self._behavior = name, behavior_settings(config, name)
        folder = results.initial_weights(name, self._behavior) or results.behavior_folder(name)
        model, deterministic = load(folder).model, self._behavior.network_settings.deterministic
        check_fit(model.spec, spec)
        self._actor = Actor.of_model(model, 0, config.env_settings.seed, deterministic)
        self._scorer, self._step = Scorer(math.inf), 0

    def act(self, records: Records) -> Tree:
        return self._actor.act(records).for_game

    def digest(self, records: Records) -> list[float]:
        self._scorer.add(records)
        interval, before = self._behavior.summary_freq, self._step
        self._step += len(records.decisions.agent)
        if self._step // interval > before // interval:
            returns = [episode.reward for episode in self._scorer.finished]
            self._scorer.finished.clear()
            summary = _summary(sum(returns) / len(returns) if returns else None)
            log.info("%s. Step: %d. %s Not Training.", self._name, self._step, summary)
        return []


def _summary(mean: float | None) -> str:
    return "No episode was completed." if mean is None else f"Mean Reward: {mean:.3f}."


def _run_settings(name: str, config: Config, results: Results) -> RunSettings:
    behavior = behavior_settings(config, name)
    even = max(behavior.max_steps // behavior.keep_checkpoints, 1)
    # What `matinee eval` starts the game with: this behaviour alone, in the last lessons.
    last = {k: parameter(x.curriculum[-1].value) for k, x in config.environment_parameters.items()}
    arguments: dict[str, Any] = {
        "behaviors": [name],
        "time_horizon": behavior.time_horizon,
        "parameters": {
            k: x if isinstance(x, float) else dataclasses.asdict(x) for k, x in last.items()
        },
    }
    return RunSettings(
        env_args=game_arguments(config) | arguments,
        steps=behavior.max_steps,
        seed=config.env_settings.seed,
        out=results.behavior_folder(name),
        force=config.checkpoint_settings.force,
        init_from=results.initial_weights(name, behavior),
        log_every=behavior.summary_freq,
        eval_episodes=0,
        checkpoint_every=even if behavior.even_checkpoints else behavior.checkpoint_interval,
        keep_checkpoints=behavior.keep_checkpoints,
        quiet=True,
    )

"""Getting a session ready: from fresh weights, another run's, or a checkpoint."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..agents.agent import Agent
from ..utils.errors import MatineeError
from ..utils.yaml_files import as_yaml
from . import files, folder, record, trust
from .config import HISTORY, describe_run, fingerprints_of
from .display import Display
from .engine import Engine
from .guards import check_memory
from .initial_weights import initial_model
from .ledger import Ledger
from .lock import locked
from .logs import Row, Tags
from .machines import gather, leads, on_leader
from .replacement import Replacement
from .restoring import restore
from .session import Clock, Session
from .settings import RunSettings


def open_session(
    engine: Engine,
    env: Any,
    make_evaluator: Callable[[], Any],
    callback: Callable[[Row], Any] | None,
    resuming: bool,
    stack: contextlib.ExitStack,
    tags: Tags = dict,
    replacement: Replacement | None = None,
    fingerprints: dict[str, str] | None = None,
) -> Session:
    """Everything that can be refused is refused before the folder is changed. `stack` closes it.

    Sessions that replace one earlier run share a `replacement`. Give the `fingerprints` of the
    user's code if it has run since.
    """
    settings, out = engine.settings, engine.settings.out
    check_memory(engine)
    marks = fingerprints_of(engine.agent, env, settings) if fingerprints is None else fingerprints
    # Seeds are saved one after another, so a crash needs the checkpoint before to fall back on.
    keep = max(settings.keep_checkpoints, 2 if settings.seeds else 1)
    ledgers = [
        Ledger(own.out, agent, engine.spec, describe_run(agent, env, own, marks), keep)
        for agent, own in _members(engine)
    ]
    folders = _Folders(engine, ledgers, describe_run(engine.agent, env, settings, marks), tags)
    if resuming:
        on_leader(lambda: folders.claim(stack, resuming))
    clock = restore(engine, ledgers) if resuming else Clock()
    if not clock.step:
        source, like = settings.init_from, engine.shapes.state.model
        engine.start(initial_model(source, engine.agent, like) if source else None)
    elif clock.step < engine.steps:
        engine.compile_early()
    name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    display = Display(name, engine.steps, clock.step, settings.quiet, silent=not leads())
    replacement = replacement or Replacement()
    session = Session(engine, ledgers, clock, display, make_evaluator, replacement, callback)
    is_over = session.done and clock.logged == clock.step
    with contextlib.ExitStack() as opening:
        opening.callback(session.close)
        if settings.eval_episodes and (settings.eval_every or settings.eval_env is not None):
            on_leader(session.try_evaluator)
        replaces = not resuming and on_leader(lambda: folders.claim(stack, resuming))
        if out and (replaces or replacement.is_pending):
            folders.divert(stack)
            replacement.add(folders.take_over, session.save_aside)
        elif out:
            folders.open(clock, is_over)
        stack.push(opening.pop_all())  # after the locks, so that it closes before they lift
    display.open(engine)
    for damage in (damage for ledger in ledgers for damage in ledger.damage):
        is_best = damage.checkpoint.parent.name == folder.BEST
        then = "A new record of the best begins" if is_best else "The run takes the one before it"
        display.say(f"{damage} It has been set aside. {then}.")
    if settings.eval_episodes and not all(ledger.evaluates_as_before for ledger in ledgers):
        display.say(
            "The run has ended, so it keeps its task. Give more steps, or use `matinee eval`."
            if is_over
            else "The environment, or its code, has changed, so a new record of the best begins. "
            "Any earlier one has been set aside."
        )
    if resuming:
        display.note(_resuming_note(session))
    return session


class _Folders:
    """The run's folder and those of its seeds. Of several machines, the leader changes them."""

    def __init__(
        self, engine: Engine, ledgers: list[Ledger], config: dict[str, Any], tags: Tags
    ) -> None:
        self._settings, self._config, self._tags = engine.settings, config, tags
        self._undoing = contextlib.ExitStack()
        self._devices = [device.device_kind for device in engine.placement.devices]
        self._ledgers = {ledger.folder: ledger for ledger in ledgers if ledger.folder}
        self._paths = list(dict.fromkeys(filter(None, (engine.settings.out, *self._ledgers))))

    def claim(self, stack: contextlib.ExitStack, resuming: bool) -> bool:
        """Lock the folders, and say whether they hold a run to replace."""
        for path in self._paths[1:]:
            folder.refuse_link_to_run(path)
        for path in dict.fromkeys([*self._paths, *self._other_seeds()]):
            stack.enter_context(locked(path))
        force = self._settings.force
        taken = [path for path in self._paths if not resuming and folder.refuse_taken(path, force)]
        for path in self._paths:
            for name in () if taken else (folder.CHECKPOINTS, folder.BEST):
                folder.refuse_link_to_run(path / name)
            folder.tidy(path)
        return bool(taken)

    def open(self, clock: Clock, is_over: bool = False) -> None:
        """Record a start at `clock`. A run that `is_over` keeps the record of what was run."""
        for ledger in self._living().values():
            if clock.step:
                ledger.continue_record(clock.step, is_over)
        gather(None)  # the other machines may still be reading
        on_leader(lambda: self._write(clock.step, is_over))

    def divert(self, stack: contextlib.ExitStack) -> None:
        """Have the checkpoints written beside the earlier run, until `take_over`."""
        for path, ledger in self._ledgers.items():
            ledger.save_under(path / folder.INCOMING)
            if leads():
                self._undoing.callback(files.remove_tree, path / folder.INCOMING)
        stack.push(self._undoing)

    def take_over(self) -> None:
        on_leader(self._replace)
        for path, ledger in self._ledgers.items():
            ledger.save_under(path)

    def _replace(self) -> None:
        self._undoing.pop_all()  # from here on they may be all that is left
        others = self._other_seeds()
        files.remove(self._paths[0] / folder.CONFIG)
        for path in reversed(self._paths):
            self._record_start(path, 0)  # so that it is known as a run's at every moment
            folder.replace_run(path)
        for path in others:
            folder.remove_run(path)
        self._write(0, is_over=False)

    def _write(self, step: int, is_over: bool) -> None:
        # A seed that failed before the replacement has its folder all the same.
        living = {p: x for p, x in self._ledgers.items() if not (p / folder.FAILURE).exists()}
        living = living if self._settings.seeds else self._ledgers
        configs = {path: ledger.config for path, ledger in living.items()}
        if step:
            self._config[HISTORY] = record.history(next(iter(configs.values())))
        for path, config in ({self._paths[0]: self._config} | configs).items():
            self._record_start(path, step)
            if path in living:
                living[path].open_log(self._tags, keeps_best=is_over)
            if not is_over:
                files.write_text(path / folder.CONFIG, as_yaml(config))

    def _record_start(self, path: Path, step: int) -> None:
        facts: dict[str, Any] = {"step": step, "devices": self._devices}
        if signatures := trust.signatures(self._config):
            facts["signatures"] = signatures
        folder.record_start(path, facts, is_first=not step)

    def _living(self) -> dict[Path, Ledger]:
        return {path: ledger for path, ledger in self._ledgers.items() if not ledger.error}

    def _other_seeds(self) -> list[Path]:
        """Those of the run that is here now. Another may have been trained there on its own."""
        found = folder.seed_folders(self._paths[0]) if self._paths else []
        with contextlib.suppress(MatineeError, LookupError, TypeError):
            config = folder.read_config(self._paths[0])
            seeds = range(config["seed"], config["seed"] + (config["seeds"] or 0))
            return [x for x in found if int(x.name[5:]) in seeds and x not in self._paths]
        return []


def _resuming_note(session: Session) -> str:
    step = session.clock.step
    if not step:
        return "There is no checkpoint yet, so the run starts from step 0."
    if session.done:
        return f"The run has reached its end at step {step:,}. To extend it, give more steps."
    lost = " All is restored but the simulator's own state: its episodes start afresh."
    return f"Continuing from step {step:,}.{lost if session.engine.shapes.lanes is None else ''}"


def _members(engine: Engine) -> list[tuple[Agent, RunSettings]]:
    """Each seed of a program, as a run of its own."""
    settings, members = engine.settings, []
    for index, seed in enumerate(range(settings.seed, settings.seed + (settings.seeds or 0))):
        swept: dict[str, Any] = {name: x[index] for name, x in settings.sweep.items()}
        out = settings.out and folder.seed_folder(settings.out, seed)
        own = dataclasses.replace(settings, seed=seed, seeds=None, sweep={}, devices=1, out=out)
        members.append((dataclasses.replace(engine.agent, **swept), own))
    return members or [(engine.agent, settings)]

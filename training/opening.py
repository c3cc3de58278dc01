"""Getting a session ready: from fresh weights, another run's, or a checkpoint."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from ..agents.agent import Agent
from ..utils.errors import MatineeError
from ..utils.specs import EnvSpec
from . import folder as files
from .checkpoints import read_meta, read_part
from .config import as_yaml, describe_agent, describe_run
from .display import Display
from .engine import Engine
from .guards import check_memory
from .ledger import Ledger
from .loading import common_step, find_checkpoint
from .logs import Row, Tags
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
) -> Session:
    """Everything that can be refused is refused before the folder is changed. `stack` closes it."""
    settings, leads = engine.settings, jax.process_index() == 0
    check_memory(engine)
    members = [_member(engine, index) for index in range(len(engine.members))]
    # Seeds are saved one after another, so a crash needs the checkpoint before to fall back on.
    keep = max(settings.keep_checkpoints, 2 if settings.seeds else 1)
    ledgers = [
        Ledger(own.out, {"agent": describe_agent(agent), "spec": engine.spec.to_json()}, keep)
        for agent, own in members
    ]
    folders = {
        own.out: (agent, own) for agent, own in [(engine.agent, settings), *members] if own.out
    }

    def lock() -> None:
        for folder in folders if leads else ():
            stack.enter_context(files.locked(folder))

    clock = None
    if resuming:
        lock()
        clock = _restore(engine, ledgers)
    if clock is None:
        engine.start(_initial_model(engine))
    clock = clock or Clock()
    name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    display = Display(name, settings.steps, clock.step, settings.quiet or not leads)
    session = Session(engine, ledgers, clock, display, make_evaluator, callback)
    if settings.eval_episodes and (settings.eval_every or settings.eval_env is not None):
        _ = session.evaluator  # a mistake in it should not wait for the first evaluation

    if settings.out and not resuming and leads:
        with files.locked(settings.out):
            files.refuse_taken(settings.out, settings.force)
            files.clear(settings.out)
        lock()
        files.refuse_taken(settings.out, force=False)  # in case another process came between
    stack.callback(session.close)
    for folder, (agent, own) in folders.items() if leads else ():
        files.record_versions(folder, clock.step, engine.placement.devices)
        files.write_text(folder / files.CONFIG, as_yaml(describe_run(agent, env, own)))
    for ledger in ledgers:
        if ledger.folder and leads and not ledger.error:
            ledger.open_log(clock.logged, tags)
    display.open(engine)
    if clock.step and engine.shapes.lanes is None:
        display.say("All is restored but the simulator's own state: its episodes start afresh.")
    return session


def _member(engine: Engine, index: int) -> tuple[Agent, RunSettings]:
    """One seed of a program, as a run of its own."""
    settings = engine.settings
    if not settings.seeds:
        return engine.agent, settings
    seed, swept = settings.seed + index, {name: x[index] for name, x in settings.sweep.items()}
    out = settings.out and files.seed_folder(settings.out, seed)
    own = dataclasses.replace(settings, seed=seed, seeds=None, sweep={}, devices=1, out=out)
    return dataclasses.replace(engine.agent, **swept), own


def _initial_model(engine: Engine) -> Any:
    if engine.settings.init_from is None:
        return None
    return read_part(find_checkpoint(engine.settings.init_from), "model", engine.shapes.state.model)


def _restore(engine: Engine, ledgers: list[Ledger]) -> Clock | None:
    living: dict[Ledger, Path] = {}
    for ledger in ledgers:
        assert ledger.folder
        failure = ledger.folder / files.FAILURE
        if engine.settings.seeds and failure.exists():
            ledger.error = MatineeError(failure.read_text(encoding="utf-8").strip())
        else:
            living[ledger] = ledger.folder
    step = common_step(list(living.values()), engine.settings.seeds)
    if step is None:
        return None
    checkpoints = {ledger: path / files.CHECKPOINTS / str(step) for ledger, path in living.items()}
    meta = read_meta(next(iter(checkpoints.values())))
    if (saved := EnvSpec.from_json(meta["spec"])) != engine.spec:
        raise MatineeError(f"The environment has changed from {saved} to {engine.spec}.")
    carries = {ledger: ledger.restore(path, engine.shapes) for ledger, path in checkpoints.items()}
    filler = next(iter(carries.values()))  # a failed seed keeps its place, and is not recorded
    engine.restore([carries.get(ledger, filler) for ledger in ledgers], meta["iteration"])
    return Clock(**meta["clock"])

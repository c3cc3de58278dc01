"""Getting a session ready: from fresh weights, another run's, or a checkpoint."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from ..agents.agent import Agent
from ..utils.errors import MatineeError
from ..utils.specs import EnvSpec
from ..utils.yaml_files import as_yaml
from . import folder as files
from .checkpoints import read_meta, read_part
from .config import describe_agent, describe_run
from .display import Display
from .engine import Engine
from .guards import check_memory
from .ledger import Ledger
from .loading import common_step, find_checkpoint
from .logs import Row, Tags
from .machines import leads, on_leader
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
    """Everything that can be refused is refused before the folder is changed. `stack` closes it.

    A run that `force` replaces stays whole until the new one has taken its first steps.
    """
    settings, out = engine.settings, engine.settings.out
    check_memory(engine)
    members = [_member(engine, index) for index in range(len(engine.members))]
    # Seeds are saved one after another, so a crash needs the checkpoint before to fall back on.
    keep = max(settings.keep_checkpoints, 2 if settings.seeds else 1)
    ledgers = [
        Ledger(own.out, {"agent": describe_agent(agent), "spec": engine.spec.to_json()}, keep)
        for agent, own in members
    ]
    configs = {
        own.out: as_yaml(describe_run(agent, env, own))
        for agent, own in [(engine.agent, settings), *members]
        if own.out
    }

    def claim() -> bool:
        """Lock the folders, and say whether they hold a run to replace."""
        for folder in () if resuming else configs.keys() - {out}:
            files.refuse_linked_run(folder)
        for folder in dict.fromkeys([*configs, *files.seed_folders(out)]) if out else ():
            stack.enter_context(files.locked(folder))
        taken = [] if resuming else [files.refuse_taken(path, settings.force) for path in configs]
        return any(taken)

    def write_folders() -> None:
        if out and replaces:
            files.clear(out)
        for folder in [folder for folder in configs if folder not in failed]:
            files.record_versions(folder, start, engine.placement.devices)
            files.write_text(folder / files.CONFIG, configs[folder])
        for ledger in ledgers:
            if ledger.folder and ledger.folder not in failed:
                ledger.open_log(tags)

    if resuming:
        on_leader(claim)
    clock = _restore(engine, ledgers) if resuming else Clock()
    start, failed = clock.step, [ledger.folder for ledger in ledgers if ledger.error]
    if not start:
        engine.start(_initial_model(engine))
    elif start < engine.steps:
        engine.compile_early()
    name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    display = Display(name, engine.steps, start, settings.quiet or not leads())
    session = Session(engine, ledgers, clock, display, make_evaluator, callback)
    with contextlib.ExitStack() as opening:
        opening.callback(session.close)
        if settings.eval_episodes and (settings.eval_every or settings.eval_env is not None):
            on_leader(lambda: bool(session.evaluator))  # a mistake in it should show at once
        if replaces := not resuming and on_leader(claim):
            session.take_over = lambda: on_leader(write_folders)
        else:
            on_leader(write_folders)
        stack.push(opening.pop_all())  # after the locks, so that it closes before they lift
    display.open(engine)
    if resuming:
        display.say(_resuming_note(session))
    return session


def _resuming_note(session: Session) -> str:
    step = session.clock.step
    if not step:
        return "There is no checkpoint yet, so the run starts from step 0."
    if session.done:
        return f"The run has reached its end at step {step:,}. To extend it, give more steps."
    lost = " All is restored but the simulator's own state: its episodes start afresh."
    return f"Continuing from step {step:,}.{lost if session.engine.shapes.lanes is None else ''}"


def _member(engine: Engine, index: int) -> tuple[Agent, RunSettings]:
    """One seed of a program, as a run of its own."""
    settings = engine.settings
    if not settings.seeds:
        return engine.agent, settings
    seed = settings.seed + index
    swept: dict[str, Any] = {name: x[index] for name, x in settings.sweep.items()}
    out = settings.out and files.seed_folder(settings.out, seed)
    own = dataclasses.replace(settings, seed=seed, seeds=None, sweep={}, devices=1, out=out)
    return dataclasses.replace(engine.agent, **swept), own


def _initial_model(engine: Engine) -> Any:
    if engine.settings.init_from is None:
        return None
    return read_part(find_checkpoint(engine.settings.init_from), "model", engine.shapes.state.model)


def _restore(engine: Engine, ledgers: list[Ledger]) -> Clock:
    """Load the latest checkpoint that all seeds have; the clock stays at 0 if there is none."""
    settings, living = engine.settings, {}
    for ledger in ledgers:
        assert ledger.folder
        failure = ledger.folder / files.FAILURE
        if settings.seeds and failure.exists():
            ledger.error = MatineeError(failure.read_text(encoding="utf-8").strip())
        else:
            living[ledger] = ledger.folder
    if not living:
        raise MatineeError(f"Every seed in {settings.out} has failed; see its {files.FAILURE}.")
    clock = Clock()
    if step := common_step(list(living.values()), settings.seeds):
        paths = {ledger: path / files.CHECKPOINTS / str(step) for ledger, path in living.items()}
        meta = read_meta(next(iter(paths.values())))
        _check_continues(engine, meta)
        carries = {ledger: ledger.restore(path, engine.shapes) for ledger, path in paths.items()}
        filler = next(iter(carries.values()))  # a failed seed keeps its place, and is not recorded
        engine.restore([carries.get(ledger, filler) for ledger in ledgers], meta["iteration"])
        clock = Clock(**meta["clock"])
    for ledger in ledgers:
        ledger.recall(clock.logged)
    return clock


def _check_continues(engine: Engine, meta: dict[str, Any]) -> None:
    if (saved := EnvSpec.from_json(meta["spec"])) != engine.spec:
        raise MatineeError(f"The environment has changed from {saved} to {engine.spec}.")
    steps, reached = engine.steps, meta["clock"]["step"]
    # A finished run has passed its own steps, by rounding up to whole rollouts.
    if steps < reached and steps < meta["steps"]:
        raise MatineeError(
            f"steps is {steps:,}, but this run is at step {reached:,} already. "
            "It counts from the start of the run, so give more."
        )

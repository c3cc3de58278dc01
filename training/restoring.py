"""Bringing an engine and its ledgers back to the latest checkpoint that is whole."""

from pathlib import Path
from typing import Any

from ..utils.errors import MatineeError
from ..utils.specs import EnvSpec
from . import shelf
from .checkpoints import read_meta
from .engine import Engine
from .folder import CHECKPOINTS, CONFIG, FAILURE, read_config, starts
from .ledger import Ledger
from .logs import read_rows
from .session import SECONDS_PER_CHECKPOINT, Clock
from .tally import Tally


def restore(engine: Engine, ledgers: list[Ledger]) -> Clock:
    """The clock stays at 0 if there is no checkpoint yet. Nothing in the folders is changed."""
    living = _living(engine, ledgers)
    clock, steps = Clock(), _common_steps(list(living.values()), engine.settings.seeds)
    for step in steps:
        try:
            clock = _restore_step(engine, ledgers, living, step)
            break
        except shelf.Damaged as damage:
            if step == steps[-1]:
                raise MatineeError(f"{damage} There is no sound one before it.") from damage
            owner = next(x for x, folder in living.items() if folder in damage.checkpoint.parents)
            owner.damage.append(damage)
    for folder in () if steps else living.values():
        _refuse_starting_over(folder)
    for ledger in ledgers:
        ledger.recall(clock.step)
    # The last checkpoint comes before the last evaluation, and so before that one's row.
    is_logged = all(ledger.rows and ledger.rows[-1]["step"] == clock.step for ledger in living)
    if is_logged and clock.logged < clock.step:
        clock.logged, clock.logged_seconds = clock.step, clock.seconds
        for ledger in living:
            ledger.tally = Tally()
    for ledger in living:
        ledger.rows = [row for row in ledger.rows if row["step"] <= clock.logged]
    return clock


def _living(engine: Engine, ledgers: list[Ledger]) -> dict[Ledger, Path]:
    living = {}
    for ledger in ledgers:
        assert ledger.folder
        failure = ledger.folder / FAILURE
        if engine.settings.seeds and failure.exists():
            ledger.error = MatineeError(failure.read_text(encoding="utf-8").strip())
            ledger.is_sound = False  # its place is filled with another seed's weights
        else:
            living[ledger] = ledger.folder
    if not living:
        raise MatineeError(f"Every seed in {engine.settings.out} has failed; see its {FAILURE}.")
    return living


def _common_steps(folders: list[Path], seeds: int | None) -> list[int]:
    """The steps at which all of these seeds have a checkpoint, latest first."""
    saved = [shelf.saved_steps(folder / CHECKPOINTS) for folder in folders]
    common = sorted(set.intersection(*map(set, saved)), reverse=True)
    for folder, steps in zip(folders, saved, strict=True):
        ahead = [step for step in steps if not common or step > common[0]]
        # A crash can leave a seed one checkpoint ahead. Anything more would be real work lost.
        metas = [read_meta(folder / CHECKPOINTS / str(step)) for step in ahead]
        if len(ahead) > 1 or any(meta["seeds"] != seeds for meta in metas):
            raise MatineeError(
                f"{folder} has gone on without the other seeds. Resume each seed's folder alone."
            )
    return common


def _restore_step(
    engine: Engine, ledgers: list[Ledger], living: dict[Ledger, Path], step: int
) -> Clock:
    carries = {}
    for ledger, folder in living.items():
        with shelf.reading(checkpoint := folder / CHECKPOINTS / str(step)):
            _check_continues(engine, meta := read_meta(checkpoint))
            carries[ledger] = ledger.restore(checkpoint, engine.shapes)
            clock, iteration = Clock(**meta["clock"]), meta["iteration"]
    filler = next(iter(carries.values()))  # a failed seed keeps its place, and is not recorded
    engine.restore([carries.get(ledger, filler) for ledger in ledgers], iteration)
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


def _refuse_starting_over(folder: Path) -> None:
    """A run killed before its first checkpoint starts again. One that has lost them does not."""
    has_saved = any(start.get("step") or start.get("saved") for start in starts(folder))
    if not (rows := read_rows(folder)) or not (folder / CONFIG).exists():
        return
    config, step = read_config(folder), rows[-1]["step"]
    # Format 1 does not say that it has saved, but a checkpoint is complete when the next is due.
    if interval := config.get("checkpoint_every"):
        is_overdue = len({row["step"] // interval for row in rows} - {0}) > 2
    else:
        is_overdue = rows[-1].get("seconds", 0) > 2 * SECONDS_PER_CHECKPOINT
    if is_overdue or step >= config["steps"] or has_saved:
        raise MatineeError(
            f"The run at {folder} had reached step {step:,}, but its checkpoints are gone, so it "
            f"cannot continue. To train it again, pass its {CONFIG} to `matinee train --config`."
        )

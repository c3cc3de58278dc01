"""The record of one seed: its rows, its checkpoints and its best policy."""

import dataclasses
from pathlib import Path
from typing import Any

from ..agents.model import Model
from ..utils.errors import MatineeError
from ..utils.specs import Tree
from .checkpoints import Checkpoints, read_meta, read_part, saved_steps
from .engine import Carry
from .folder import BEST, CHECKPOINTS, FAILURE, write_text
from .logs import Log, Row, Tags
from .tally import Tally


class Ledger:
    """Without a folder, it keeps rows in memory and nothing else.

    `identity` is what every checkpoint says of the agent and the spec.
    """

    def __init__(self, folder: Path | None, identity: dict[str, Any], keep: int) -> None:
        self.folder, self._identity = folder, identity
        self.tally, self.updates, self.dropped = Tally(), 0, 0
        self.error: MatineeError | None = None
        self.rows: list[Row] = []
        self._log: Log | None = None
        self._writers: dict[str, Checkpoints] = {}
        self._best = -float("inf")
        if folder is not None:
            self._writers = {
                CHECKPOINTS: Checkpoints(folder / CHECKPOINTS, keep),
                BEST: Checkpoints(folder / BEST, 1),
            }

    def restore(self, checkpoint: Path, like: Carry) -> Carry:
        assert self.folder
        counts = read_meta(checkpoint)["ledger"]
        self.tally = Tally(**counts["tally"])
        self.updates, self.dropped = counts["updates"], counts["dropped"]
        for step in saved_steps(self.folder / BEST)[-1:]:
            self._best = read_meta(self.folder / BEST / str(step))["eval_return"]
        carry = read_part(checkpoint, "rest", _with_model(like, None))
        return _with_model(carry, read_part(checkpoint, "model", like.state.model))

    def open_log(self, since: int, tags: Tags) -> None:
        assert self.folder
        self._log = Log(self.folder, since, tags)
        self.rows = self._log.rows

    def add(self, tally: Tally) -> None:
        self.tally.absorb(dataclasses.replace(tally, fault=None))
        self.updates += tally.updates
        self.dropped += tally.dropped

    def write(self, row: Row) -> None:
        if self._log:
            self._log.write(row)
        self.rows.append(row)
        self.tally = Tally()

    def offer_best(self, step: int, eval_return: float, model: Model) -> None:
        if self._writers and eval_return > self._best:
            self._best = eval_return
            meta = self._identity | {"eval_return": eval_return}
            self._writers[BEST].save(step, meta, model=model)

    def save(self, step: int, meta: dict[str, Any], carry: Carry) -> None:
        if self._log:
            self._log.sync()
        counts = {"updates": self.updates, "dropped": self.dropped}
        meta = (
            self._identity | meta | {"ledger": counts | {"tally": dataclasses.asdict(self.tally)}}
        )
        parts = {"model": carry.state.model, "rest": _with_model(carry, None)}
        self._writers[CHECKPOINTS].save(step, meta, **parts)

    def fail(self, error: MatineeError, lasting: bool) -> None:
        """A `lasting` failure keeps this seed out when the others are resumed."""
        self.error = error
        if lasting and self.folder:
            write_text(self.folder / FAILURE, f"{error}\n")

    def check(self) -> None:
        for writer in self._writers.values():
            writer.check()

    def wait(self) -> None:
        for writer in self._writers.values():
            writer.wait()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
        if self._log:
            self._log.close()


def _with_model(carry: Carry, model: Tree) -> Carry:
    return carry._replace(state=carry.state.replace(model=model))

"""The record of one seed: its rows, its checkpoints and its best policy."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..agents.model import Model
from ..envs.lanes import CACHE
from ..utils.errors import MatineeError
from ..utils.specs import Tree
from .checkpoints import Checkpoints, read_meta, read_part
from .engine import Carry
from .folder import BEST, CHECKPOINTS, FAILURE, saved_steps, write_text
from .logs import Log, Row, Tags, read_rows
from .migrations import arrays_added_since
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
        self._best, self._bests = -float("inf"), 0
        if folder is not None:
            self._writers = {
                CHECKPOINTS: Checkpoints(folder / CHECKPOINTS, keep),
                BEST: Checkpoints(folder / BEST, 1),
            }

    def restore(self, checkpoint: Path, like: Carry) -> Carry:
        assert self.folder
        meta = read_meta(checkpoint)
        counts = meta["ledger"]
        self.tally = Tally(**counts["tally"])
        self.updates, self.dropped = counts["updates"], counts["dropped"]
        if not counts["has_replay"]:  # `matinee learn` leaves it out unless asked
            like = like._replace(replay=None)
        rest = _with_model(_with_cache(like, None), None)
        carry = read_part(checkpoint, "rest", rest, arrays_added_since(meta, rest))
        if cache := _cache(like):
            carry = _with_cache(carry, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), cache))
        return _with_model(carry, read_part(checkpoint, "model", like.state.model))

    def recall(self, since: int) -> None:
        """Take up the folder's best return, and its rows up to step `since`."""
        assert self.folder
        self.rows = read_rows(self.folder, None if self.error else since)
        if numbers := saved_steps(self.folder / BEST):
            self._bests = numbers[-1]
            self._best = read_meta(self.folder / BEST / str(self._bests))["eval_return"]

    def open_log(self, tags: Tags) -> None:
        assert self.folder
        self._log = Log(self.folder, self.rows, tags)

    def add(self, tally: Tally) -> None:
        self.tally.absorb(dataclasses.replace(tally, fault=None))
        self.updates += tally.updates
        self.dropped += tally.dropped

    def write(self, row: Row) -> None:
        if self._log:
            self._log.write(row)
        self.rows.append(row)

    def offer_best(self, step: int, eval_return: float, model: Model) -> None:
        if self._writers and eval_return > self._best:
            # Counted, not named by step: after a crash, a better one may come at an earlier step.
            self._best, self._bests = eval_return, self._bests + 1
            meta = self._identity | {"step": step, "eval_return": eval_return}
            self._writers[BEST].save(self._bests, meta, model=model)

    def save(self, step: int, meta: dict[str, Any], carry: Carry) -> None:
        if self._log:
            self._log.sync()
        counts = {"updates": self.updates, "dropped": self.dropped}
        counts["has_replay"] = carry.replay is not None
        meta = (
            self._identity | meta | {"ledger": counts | {"tally": dataclasses.asdict(self.tally)}}
        )
        parts = {"model": carry.state.model, "rest": _with_model(_with_cache(carry, None), None)}
        self._writers[CHECKPOINTS].save(step, meta, **parts)

    def record_failure(self) -> None:
        """Keep this seed out when the others are resumed, if it has failed."""
        if self.error and self.folder:
            write_text(self.folder / FAILURE, f"{self.error}\n")

    def check(self) -> None:
        for writer in self._writers.values():
            writer.check()

    def wait(self) -> None:
        for writer in self._writers.values():
            writer.wait()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for part in filter(None, (self._log, *self._writers.values())):
                stack.callback(part.close)


def _cache(carry: Carry) -> Tree:
    """The environments' cache, if any. It is as large as their state, and is never saved."""
    state = carry.lanes and carry.lanes.state
    return state.get(CACHE) if isinstance(state, dict) else None


def _with_cache(carry: Carry, cache: Tree) -> Carry:
    if not (carry.lanes and isinstance(state := carry.lanes.state, dict) and CACHE in state):
        return carry
    return carry._replace(lanes=carry.lanes._replace(state=state | {CACHE: cache}))


def _with_model(carry: Carry, model: Tree) -> Carry:
    return carry._replace(state=carry.state.replace(model=model))

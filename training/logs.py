"""Rows of metrics, written to metrics.jsonl and to TensorBoard."""

import json
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ..utils.errors import MatineeError
from .folder import EVENTS, METRICS, write_text, writing

Row: TypeAlias = dict[str, Any]
Tags: TypeAlias = Callable[[Row], Mapping[str, float]]


def read_rows(folder: Path, until: int | None = None) -> list[Row]:
    """The rows so far, or up to the step `until`. A last line may have been cut off."""
    path = folder / METRICS
    rows: list[Row] = []
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        if until == (rows[-1]["step"] if rows else 0):
            break  # a crash may have left anything behind this row
        try:
            row = json.loads(line)
            if row["step"] > (math.inf if until is None else until):
                break
            rows.append(row)
        except (ValueError, LookupError, TypeError):
            if line.strip() and number < len(lines):
                raise MatineeError(
                    f"Line {number} of {path} is not a row of metrics. Mend it or delete it."
                ) from None
    return rows


class Log:
    """Rewrites a folder's logs as `rows`, and continues them. `tags` gives a row's scalars."""

    def __init__(self, folder: Path, rows: Sequence[Row], tags: Tags = dict) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._path, self._tags = folder / METRICS, tags
        write_text(self._path, "".join(f"{json.dumps(row)}\n" for row in rows))
        with writing(folder):
            for old in folder.glob(EVENTS):
                old.unlink()
            # Absolute, because tensorboardX takes what stands before a colon for a storage service.
            self._events = EventsWriter(str(folder.resolve() / "events"))
            for row in rows:
                self._write_event(row)
            self._events.flush()

    def write(self, row: Row) -> None:
        with writing(self._path):
            with self._path.open("a", encoding="utf-8") as file:
                file.write(f"{json.dumps(row)}\n")
            self._write_event(row)
            self._events.flush()

    def sync(self) -> None:
        """Get the rows onto the disk, before a checkpoint says that they are there."""
        with writing(self._path), self._path.open("a") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        with writing(self._path.parent):
            self._events.close()

    def _write_event(self, row: Row) -> None:
        from tensorboardX.proto.event_pb2 import Event

        scalars = [
            {"tag": tag, "simple_value": value}
            for tag, value in self._tags(row).items()
            if tag not in ("step", "seed")
        ]
        event = Event(wall_time=time.time(), step=row["step"], summary={"value": scalars})
        self._events.write_event(event)

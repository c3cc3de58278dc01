"""Rows of metrics, written to metrics.jsonl and to TensorBoard."""

import json
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from .folder import EVENTS, METRICS, write_text, writing

Row: TypeAlias = dict[str, Any]
Tags: TypeAlias = Callable[[Row], Mapping[str, float]]


def read_rows(folder: Path) -> list[Row]:
    """The rows so far. A last line with no line end was cut off while it was being written."""
    path = folder / METRICS
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.strip()]


class Log:
    """Continues a folder's logs after the row of step `since`; later rows will come again.

    `tags` gives the TensorBoard scalars of a row.
    """

    def __init__(self, folder: Path, since: int, tags: Tags = dict) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._path, self._tags = folder / METRICS, tags
        self.rows = [row for row in read_rows(folder) if row["step"] <= since]
        write_text(self._path, "".join(f"{json.dumps(row)}\n" for row in self.rows))
        with writing(folder):
            for old in folder.glob(EVENTS):
                old.unlink()
            # Absolute, because tensorboardX takes what stands before a colon for a storage service.
            self._events = EventsWriter(str(folder.resolve() / "events"))
            for row in self.rows:
                self._write_event(row)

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

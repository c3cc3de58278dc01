"""Rows of metrics, written to metrics.jsonl and to TensorBoard."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..utils.errors import MatineeError
from . import events, files
from .folder import METRICS, UNDONE

type Row = dict[str, Any]
type Tags = Callable[[Row], Mapping[str, float]]


def read_rows(folder: Path, until: int | None = None) -> list[Row]:
    """The rows so far, or up to the step `until`. A last line may have been cut off."""
    rows: list[Row] = []
    lines = _lines(folder / METRICS)
    for number, line in enumerate(lines, 1):
        if until == (rows[-1]["step"] if rows else 0):
            break  # a crash may have left anything behind this row
        try:
            row = json.loads(line)
            if row["step"] > (math.inf if until is None else until):
                break
            rows.append(row)
        except ValueError, LookupError, TypeError:
            if line.strip(b"\0 \t\r") and number < len(lines):
                raise MatineeError(
                    f"Line {number} of {folder / METRICS} is not a row of metrics. "
                    "Mend it or delete it."
                ) from None
    return rows


class Log:
    """Continues a folder's logs from `rows`, its first ones. `tags` gives a row's scalars."""

    def __init__(self, folder: Path, rows: Sequence[Row], tags: Tags = dict) -> None:
        self._path, self._tags = folder / METRICS, tags
        if undone := list(filter(bytes.strip, _lines(self._path)))[len(rows) :]:
            kept = filter(bytes.strip, _lines(folder / UNDONE))
            files.write_bytes(folder / UNDONE, b"\n".join([*kept, *undone, b""]))
        files.write_text(self._path, "".join(f"{json.dumps(row)}\n" for row in rows))
        earlier = events.own_files(folder)
        with files.writing(folder):
            self._events = events.Events(folder)
            for row in rows:
                self._write_event(row)
            self._events.flush()
        for path in earlier:
            files.remove(path)

    def write(self, row: Row) -> None:
        with files.writing(self._path):
            with self._path.open("a", encoding="utf-8") as file:
                file.write(f"{json.dumps(row)}\n")
            self._write_event(row)
            self._events.flush()

    def sync(self) -> None:
        """Get the rows onto the disk, before a checkpoint says that they are there."""
        with files.writing(self._path), self._path.open("a") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        with files.writing(self._path.parent):
            self._events.close()

    def _write_event(self, row: Row) -> None:
        scalars = {
            tag: value
            for tag, value in self._tags(row).items()
            if tag not in ("step", "seed") and isinstance(value, int | float)
        }
        self._events.write(row["step"], scalars)


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().split(b"\n") if path.is_file() else []

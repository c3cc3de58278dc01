"""TensorBoard's event files. A user's own may lie beside ours."""

import secrets
import struct
import time
from collections.abc import Mapping
from pathlib import Path

from . import files

_PREFIX, _SUFFIX = "events.out.tfevents.", ".matinee"
_FRAME = struct.Struct("<QI")  # a record's length and that number's checksum; one more follows it
_MOST_BYTES = 2**20  # of a row


class Events:
    """A new file of ours in `folder`."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        # Absolute, because tensorboardX takes what stands before a colon for a storage service.
        prefix = str(folder.resolve() / "events")
        self._writer = EventsWriter(prefix, f".{secrets.token_hex(3)}{_SUFFIX}")
        self.flush, self.close = self._writer.flush, self._writer.close

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._writer.write_event(Event(wall_time=time.time(), step=step, summary={"value": values}))


def is_named_so(name: str) -> bool:
    return name.startswith(_PREFIX)


def own_files(folder: Path) -> list[Path]:
    """Those that a run wrote. In format 1 they had no mark, but are known by their contents."""
    named = [path for path in files.entries(folder) if is_named_so(path.name) and path.is_file()]
    return [path for path in named if path.suffix == _SUFFIX] or list(filter(_holds_rows, named))


def _holds_rows(path: Path) -> bool:
    """Other writers give each scalar an event of its own, and we give one to each row."""
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event

    try:
        with path.open("rb") as file:
            for _ in ("the file's header", "the first event"):
                size, _ = _FRAME.unpack(file.read(_FRAME.size))
                record = file.read(min(size, _MOST_BYTES) + 4)[:-4]
        tags = {value.tag for value in Event.FromString(record).summary.value}
    except OSError, struct.error, DecodeError:
        return False
    return len(tags) > 1 and bool(tags & {"steps_per_second", "Is Training"})

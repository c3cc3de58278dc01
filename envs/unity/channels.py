"""Side channels: messages that travel beside the records and the actions."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Final, Literal, NamedTuple
from uuid import UUID

from ...utils.errors import MatineeError
from .errors import BadMessage

STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")

_FRAME = struct.Struct("<16sI")
_AGGREGATIONS: Final = ("mean", "latest", "sum", "histogram")


class SideChannel:
    """The trainer's end of a game's own `SideChannel`, which has the same id.

    `on_message` is called with each payload that any of the games sends.
    """

    def __init__(self, id: UUID | str, on_message: Callable[[bytes], object] | None = None) -> None:
        try:
            self.id = UUID(str(id))
        except ValueError:
            raise MatineeError(f"A side channel's id is the game's Guid, not {id!r}.") from None
        self.on_message = on_message
        self.outbox: list[bytes] = []

    def send(self, payload: bytes) -> None:
        """Send this to every game with the next step or reset. `pack` builds Unity's encoding."""
        self.outbox.append(bytes(payload))

    def greeting(self) -> Iterable[bytes]:
        """Override this to give the payloads that each game needs first, after a restart too."""
        return ()

    @staticmethod
    def pack(*values: bool | int | float | str | list[float]) -> bytes:
        """The payload from which the game's `IncomingMessage` reads these values in turn."""
        try:
            return b"".join(map(_pack, values))
        except (struct.error, OverflowError) as error:
            raise MatineeError(
                f"A side channel carries 32-bit numbers, so it cannot send {values}: {error}."
            ) from error


class Statistic(NamedTuple):
    """The values that games gave to their `StatsRecorder` under one key, oldest first."""

    aggregation: Literal["mean", "latest", "sum", "histogram"]
    values: list[float]


def frame(channel: UUID, payload: bytes) -> bytes:
    return _FRAME.pack(channel.bytes_le, len(payload)) + payload


def read_frames(data: bytes) -> Iterator[tuple[UUID, bytes]]:
    end = 0
    while end < len(data):
        start = end + _FRAME.size
        if start > len(data):
            raise BadMessage("The game sent a side-channel message whose header is cut short.")
        channel, size = _FRAME.unpack_from(data, end)
        end = start + size
        if end > len(data):
            raise BadMessage("The game sent a side-channel message that is cut short.")
        yield UUID(bytes_le=channel), data[start:end]


def read_statistic(payload: bytes) -> tuple[str, Statistic]:
    try:
        (size,) = struct.unpack_from("<I", payload)
        key, value, kind = struct.unpack_from(f"<{size}sfI", payload, 4)
        return key.decode(errors="replace"), Statistic(_AGGREGATIONS[kind], [value])
    except (struct.error, IndexError) as error:
        raise BadMessage(f"The game sent a malformed statistic: {payload[:80]!r}.") from error


def _pack(value: object) -> bytes:
    match value:
        case bool():
            return struct.pack("<?", value)
        case int():
            return struct.pack("<i", value)
        case float():
            return struct.pack("<f", value)
        case str() if value.isascii():
            return _pack(len(value)) + value.encode()
        case list():
            return struct.pack(f"<i{len(value)}f", len(value), *value)
    raise MatineeError(
        f"A side channel cannot carry {value!r}. "
        "It takes a bool, an int, a float, ASCII text or a list of floats."
    )

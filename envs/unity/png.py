"""Decoding a batch of compressed observations, each of which is one or more PNG files."""

import io
import struct
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from ...utils.errors import require

Pillow = require("PIL.Image", "unity")

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PLAIN_RGB = bytes((8, 2, 0, 0, 0))  # 8 bits a channel, not interlaced: what Unity's sensors write
_CHUNK = struct.Struct(">I4s")
_HEADER = struct.Struct(">II5s")


class PngDecoder:
    """For one sensor of shape (H, W, C). Bad data raises a ValueError that describes it.

    `mapping` gives the output channel of each decoded channel, or -1 to discard it.
    """

    def __init__(self, shape: tuple[int, ...], mapping: Sequence[int] = ()) -> None:
        self.height, self.width, channels = shape
        self._mapped = bool(mapping)
        mapping = mapping or ((0, 0, 0) if channels == 1 else range(channels))
        if set(mapping) - {-1} != set(range(channels)):
            raise ValueError(f"the channel mapping {list(mapping)} for {channels} channels")
        self._files = -(-len(mapping) // 3)
        # For each output channel, the (file, colour) pairs whose mean it is.
        self._sources = [
            [divmod(i, 3) for i, target in enumerate(mapping) if target == channel]
            for channel in range(channels)
        ]
        self._is_rgb = list(mapping) == [0, 1, 2]
        self._blank_row = bytes(1 + 3 * self.width)

    def __call__(self, observations: Sequence[bytes]) -> np.ndarray:
        """The pixels as uint8 [N, H, W, C]."""
        count = len(observations)
        try:
            pixels = self._unfilter([rows for data in observations for rows in self._fit(data)])
        except (struct.error, zlib.error, OSError, SyntaxError) as error:
            raise ValueError(f"a damaged PNG ({error})") from error
        pixels = pixels.reshape(count, self._files, self.height + 1, self.width, 3)[:, :, 1:]
        if self._is_rgb:
            return pixels[:, 0].copy()
        result = np.empty((count, self.height, self.width, len(self._sources)), np.uint8)
        for channel, sources in enumerate(self._sources):
            planes = [pixels[:, file, :, :, colour] for file, colour in sources]
            n = len(planes)
            result[..., channel] = planes[0] if n == 1 else sum(planes, np.uint32(n // 2)) // n
        return result

    def _unfilter(self, files: list[bytes]) -> np.ndarray:
        """Decode all files as one tall image, since Pillow's cost per call dwarfs a small PNG's.

        A PNG's first row is predicted from a row of zeros, so each file gets one above it.
        """
        stream = zlib.compress(self._blank_row.join([b"", *files]), level=0)
        size = self.width, len(files) * (self.height + 1)
        return np.asarray(Pillow.frombytes("RGB", size, stream, "zip", "RGB"))

    def _fit(self, data: bytes) -> list[bytes]:
        files = list(self._read(data))
        missing = self._files - len(files)
        if missing > 0 and files and self._mapped:
            # Before package 4.1.0, a stacked frame that is still empty is one PNG, however many
            # channels it has. Such frames come first, and are black.
            return [self._blank_row * self.height] * missing + files
        if missing > 0:
            raise ValueError(f"{len(files)} PNG files, where its channels need {self._files}")
        return files

    def _read(self, data: bytes) -> Iterator[bytes]:
        """The filtered RGB rows of each file that is needed."""
        end = 0
        for _ in range(self._files):
            if end == len(data):
                return
            start = end
            if not data.startswith(_START, start):
                raise ValueError("compressed data that is not a PNG")
            # Checked before anything is inflated, so the declared shape bounds the memory used.
            width, height, encoding = _HEADER.unpack_from(data, start + len(_START))
            if (height, width) != (self.height, self.width):
                raise ValueError(
                    f"a PNG of height {height} and width {width}, "
                    f"but declares height {self.height} and width {self.width}"
                )
            end, kind, stream = start + 8, b"", []
            while kind != b"IEND":
                size, kind = _CHUNK.unpack_from(data, end)
                if kind == b"IDAT":
                    stream.append(data[end + 8 : end + 8 + size])
                end += size + 12
            plain = encoding == _PLAIN_RGB
            yield self._inflate(b"".join(stream)) if plain else self._convert(data[start:end])
        if self._mapped and end < len(data):
            raise ValueError(f"more than the {self._files} PNG files of its channel mapping")

    def _inflate(self, stream: bytes) -> bytes:
        size = len(self._blank_row) * self.height
        rows = zlib.decompressobj().decompress(stream, size + 1)
        if len(rows) != size:
            raise ValueError("a PNG whose pixels do not match its own height and width")
        return rows

    def _convert(self, file: bytes) -> bytes:
        pixels = np.asarray(Pillow.open(io.BytesIO(file), formats=["PNG"]).convert("RGB"))
        return np.pad(pixels.reshape(self.height, -1), ((0, 0), (1, 0))).tobytes()

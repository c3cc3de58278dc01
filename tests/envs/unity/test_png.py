import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from unity_fake import png

from matinee.envs.unity.png import PngDecoder

PIXELS = np.random.default_rng(0).integers(256, size=(4, 5, 12), dtype=np.uint8)
FILES = [png(PIXELS[..., start : start + 3]) for start in range(0, 12, 3)]


def raw_png(height, width, rows):
    """A PNG of already filtered rows, with its data split over two chunks."""
    stream = zlib.compress(rows)
    header = struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + stream[:5], b"IDAT" + stream[5:], b"IEND"
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4), st.integers(0, 999))
def test_a_batch_decodes_as_its_files_do_alone_under_every_filter(height, width, count, seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(256, size=(count, height, 1 + 3 * width), dtype=np.uint8)
    rows[..., 0] %= 5
    files = [raw_png(height, width, image.tobytes()) for image in rows]
    expected = [np.asarray(Image.open(io.BytesIO(file))) for file in files]
    assert np.array_equal(PngDecoder((height, width, 3))(files), expected)


@pytest.mark.parametrize(
    ("mapping", "groups"),
    [
        ((), [[0, 1, 2]]),
        ((), [[0], [1]]),
        ((), [[0], [1], [2], [3]]),
        ((0, 0, 0, 1, 1, 1), [[0, 1, 2], [3, 4, 5]]),
        ((2, 1, 0), [[2], [1], [0]]),
        ((0, 1, 2, 3, -1, -1, 4, 5, 6, 7, -1, -1), [[0], [1], [2], [3], [6], [7], [8], [9]]),
    ],
)
def test_channels_are_chosen_and_averaged(mapping, groups):
    data = b"".join(FILES[: len(mapping) // 3 or None])
    (pixels,) = PngDecoder((4, 5, len(groups)), mapping)([data])
    expected = np.stack([PIXELS[..., group].mean(-1).round() for group in groups], -1)
    assert pixels.dtype == np.uint8 and np.array_equal(pixels, expected)


def test_an_unfilled_stacked_frame_of_one_png_is_black():
    decode = PngDecoder((4, 5, 8), (0, 1, 2, 3, -1, -1, 4, 5, 6, 7, -1, -1))
    (pixels,) = decode([png(np.zeros((4, 5, 3), np.uint8)) + FILES[0] + FILES[1]])
    assert not pixels[..., :4].any() and np.array_equal(pixels[..., 4:], PIXELS[..., :4])


def test_pngs_with_alpha_or_in_grey_are_read_as_rgb():
    pixels = PngDecoder((4, 5, 3))([png(PIXELS[..., :4]), png(PIXELS[..., 0])])
    assert np.array_equal(pixels, [PIXELS[..., :3], PIXELS[..., [0, 0, 0]]])


@pytest.mark.parametrize(
    ("channels", "mapping", "data", "words"),
    [
        (3, (), raw_png(50_000, 50_000, b""), "height 50000 .* declares height 4"),
        (3, (), raw_png(4, 5, bytes(10**6)), "do not match"),
        (3, (), raw_png(4, 5, b"\x09" * 64), "."),
        (3, (), FILES[0][:-20], "damaged"),
        (3, (), b"GIF89a", "not a PNG"),
        (3, (), b"", "0 PNG files"),
        (4, (), FILES[0], "need 2"),
        (3, (0, 1, 2), FILES[0] * 2, "more than"),
        (3, (0, 2, 2), FILES[0], "mapping"),
    ],
    ids=lambda value: "data" if isinstance(value, bytes) else None,
)
def test_bad_data_is_described(channels, mapping, data, words):
    with pytest.raises(ValueError, match=words):
        PngDecoder((4, 5, channels), mapping)([data])

"""Just enough drawing for the built-in tasks, in NumPy."""

from typing import Any

import numpy as np

type Colour = tuple[int, int, int]

PAPER, SHADE, INK = (246, 242, 232), (224, 217, 201), (45, 50, 66)
RED, BLUE, GREEN, GOLD = (222, 84, 72), (58, 124, 214), (72, 168, 112), (236, 172, 48)

_PIXELS = 256
_EXTENT = 1.15


class Canvas:
    """A picture of the square from -1 to 1 and a margin, with y upwards."""

    def __init__(self) -> None:
        axis = np.linspace(-_EXTENT, _EXTENT, _PIXELS, dtype=np.float32)
        self._points = np.stack(np.meshgrid(axis, -axis), axis=-1)
        self.picture = np.full((_PIXELS, _PIXELS, 3), SHADE, np.uint8)
        self.box((0, 0), 1, PAPER)

    def disc(self, centre: Any, radius: float, colour: Colour) -> None:
        self._paint(np.linalg.norm(self._points - centre, axis=-1) - radius, colour)

    def box(self, centre: Any, half_size: Any, colour: Colour) -> None:
        x, y = np.moveaxis(np.abs(self._points - centre) - half_size, -1, 0)
        self._paint(np.maximum(x, y), colour)

    def line(self, start: Any, offset: Any, half_width: float, colour: Colour) -> None:
        points, offset = self._points - start, np.asarray(offset)
        along = np.clip(points @ offset / (offset @ offset + 1e-12), 0, 1)
        distance = np.linalg.norm(points - along[..., None] * offset, axis=-1)
        self._paint(distance - half_width, colour)

    def _paint(self, distance: np.ndarray, colour: Colour) -> None:
        """Fill where the signed `distance` is negative, with an edge one pixel wide."""
        cover = np.clip(0.5 - distance * _PIXELS / (2 * _EXTENT), 0, 1)
        touched = cover > 0
        old = self.picture[touched]
        self.picture[touched] = np.round(old + cover[touched, None] * (np.array(colour) - old))

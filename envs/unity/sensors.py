"""From one sensor's observations on the wire to its spec and its arrays."""

import math
from collections.abc import Sequence

import numpy as np

from ...utils.specs import Entities, Image, Leaf, Real
from .png import PngDecoder
from .schema import Proto

_CHANNELS_FIRST, _CHANNELS_LAST = (1, 2, 2), (2, 2, 1)
_VARIABLE_LENGTH = (4, 1)
_GOAL = 1


class Sensor:
    """Made from a sensor's first observation. Bad data raises a ValueError that describes it.

    Images come out channel-last. `declares_channels_first` says how to read the shape of one that
    has no dimension properties. `sends_channels_first` says whether the floats of an image with a
    channel-first shape really are in that order.
    """

    def __init__(
        self, first: Proto, declares_channels_first: bool, sends_channels_first: bool
    ) -> None:
        self.is_goal = first.type == _GOAL
        shape, properties = tuple(first.shape), tuple(first.dimension_properties)
        if not shape or min(shape) < 0 or (first.compressed and len(shape) != 3):
            raise ValueError(f"{'a PNG with ' if first.compressed else ''}the shape {shape}")
        self._png, self._planar = None, False
        self.spec: Leaf
        if len(shape) == 3:
            if properties in (_CHANNELS_FIRST, _CHANNELS_LAST):
                declares_channels_first = properties == _CHANNELS_FIRST
            if declares_channels_first:
                shape = (*shape[1:], shape[0])
            if first.compressed:
                self._png = PngDecoder(shape, tuple(first.channel_mapping))
            self._planar = declares_channels_first and sends_channels_first
            self.spec = Image(shape, "uint8" if first.compressed else "float32")
        elif len(shape) == 2 and properties == _VARIABLE_LENGTH:
            self.spec = Entities(shape, padding=0.01)
        else:
            self.spec = Real(shape)
        self._bytes = 4 * math.prod(shape)

    def decode(self, observations: Sequence[Proto]) -> np.ndarray:
        """[N, *spec.shape] for at least one observation."""
        if self._png:
            return self._png([observation.pngs for observation in observations])
        rows = [observation.floats.data for observation in observations]
        if wrong := set(map(len, rows)) - {self._bytes}:
            raise ValueError(f"{wrong.pop() / 4:g} numbers, but declares {self._bytes // 4}")
        values = np.frombuffer(bytearray().join(rows), "<f4")
        if not np.isfinite(values).all():
            raise ValueError("NaN or infinity")
        shape = self.spec.shape
        if self._planar:
            return values.reshape(len(rows), shape[2], *shape[:2]).transpose(0, 2, 3, 1).copy()
        return values.reshape(len(rows), *shape)

"""Gains that bring images and entity lists of odd size to about 1, and leave others as they are.

Standardising would move an image's black and a list's padding away from 0, so these only scale.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..networks.preparation import MOST_GAINED, channels_last
from ..utils.axes import Axis, greatest
from ..utils.specs import Entities, Image, stored_dtype
from ..utils.trees import merge_axes

# For the largest value, after an image's own scale. Bytes under 32 are codes, not a picture.
_LEAST, _MOST = 1 / 8, 16.0


class Magnitude(NamedTuple):
    """Of each feature of a list, each channel of a float image, or a whole image of bytes."""

    largest: jax.Array
    exponent: jax.Array  # int32: the unit is two to this power

    @classmethod
    def init(cls, leaf: Image | Entities) -> Magnitude:
        row = jax.ShapeDtypeStruct((1, *leaf.shape), stored_dtype(leaf))
        shape = jax.eval_shape(lambda x: _sizes(leaf, x), row).shape[1:]
        return cls(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32))

    @property
    def gain(self) -> jax.Array:
        return jnp.exp(-math.log(2) * self.exponent)

    def after(
        self, leaf: Image | Entities, values: jax.Array, valid: jax.Array, axis: Axis
    ) -> Magnitude:
        values, valid = merge_axes((jax.lax.stop_gradient(values), valid), valid.ndim)
        sizes = jnp.where(valid[:, None], _sizes(leaf, values), 0).max(0)
        largest = jnp.maximum(self.largest, greatest(sizes, axis))
        # The network has learned with its gain, so that stays while it will do.
        will_do = (self.largest > 0) & (largest * self.gain <= MOST_GAINED)
        fitting = jnp.round(jnp.log2(largest)).astype(jnp.int32)
        is_ordinary = (largest == 0) | ((largest >= _LEAST) & (largest <= _MOST))
        exponent = jnp.where(is_ordinary, 0, jnp.where(will_do, self.exponent, fitting))
        return Magnitude(largest, exponent)


def _sizes(leaf: Image | Entities, values: jax.Array) -> jax.Array:
    """[B, gains], from [B, *leaf.shape]."""
    if isinstance(leaf, Entities):
        return jnp.abs(values).max(1, initial=0)
    if values.dtype == jnp.uint8:
        return values.reshape(len(values), -1).max(1, keepdims=True) / leaf.scale
    return jnp.abs(channels_last(leaf, values)).max((1, 2)) / leaf.scale

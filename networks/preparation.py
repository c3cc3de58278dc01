"""Every step from a stored observation to the numbers that a layer gets, in order.

1. `standardized` applies the running statistics to real leaves. `Model.prepare` gives this.
2. `for_modules` scales images and puts their channels last. A user's encoder gets this.
3. `with_gain` and `one_hot_codes` are for the built-in encoders alone.

`ObservationEncoder` takes the result of the first step, and does the other two.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..utils.errors import MatineeError
from ..utils.joining import Joining
from ..utils.specs import (
    Category,
    Entities,
    Image,
    Leaf,
    Real,
    Tree,
    flat,
    leaves,
    map_leaves,
    stored_dtype,
)
from ..utils.statistics import RunningStatistics, standardize
from ..utils.trees import batch_concat

# What has a gain is clipped to this, so that values that come before their gain stay harmless.
MOST_GAINED = 64.0


def standardized(
    spec: Tree, observation: Tree, statistics: RunningStatistics, limit: float, dtype: DTypeLike
) -> Tree:
    """The leaves of `spec`: real ones in `dtype`, and standardised if they have statistics."""
    values = leaves(map_leaves(lambda _path, _leaf, x: x, spec, observation))
    raw, mean, std = (
        {path: part[path] for path in values if path in statistics.mean}
        for part in (values, statistics.mean, statistics.std)
    )
    values |= Joining(mean).map(partial(standardize, limit=limit), raw, mean, std)

    def cast(path: str, leaf: Leaf) -> jax.Array:
        return values[path].astype(dtype) if isinstance(leaf, Real) else values[path]

    return map_leaves(cast, spec)


def for_modules(spec: Tree, observation: Tree, dtype: DTypeLike) -> Tree:
    """A batch with its images scaled and [B, H, W, C], and with images and entities in `dtype`."""
    return map_leaves(lambda _, leaf, x: _for_module(leaf, x, dtype), spec, observation)


def with_gain(leaf: Leaf, value: jax.Array, gain: jax.Array | None) -> jax.Array:
    """Images or entities from `for_modules`, with their last axis multiplied by `gain`."""
    if gain is None:
        return value
    x = value * gain.astype(value.dtype)
    return x if stored_dtype(leaf) == np.uint8 else jnp.clip(x, -MOST_GAINED, MOST_GAINED)


def _for_module(leaf: Leaf, value: jax.Array, dtype: DTypeLike) -> jax.Array:
    value = jnp.asarray(value)
    if value.ndim == 0 or value.shape[1:] != leaf.shape:
        raise MatineeError(f"Expected a batch of {leaf}, but got the shape {value.shape}.")
    if isinstance(leaf, Image):
        return (channels_last(leaf, value).astype(jnp.float32) / leaf.scale).astype(dtype)
    return value.astype(dtype) if isinstance(leaf, Entities) else value


def channels_last(leaf: Image, images: jax.Array) -> jax.Array:
    """[B, *leaf.shape] to [B, H, W, C]. A stack's channels lie frame after frame."""
    if len(leaf.shape) == 2:
        return images[..., None]
    if leaf.channels_first:
        planes = math.prod(leaf.shape[:-2])
        return images.reshape(-1, planes, *leaf.shape[-2:]).transpose(0, 2, 3, 1)
    if len(leaf.shape) == 3:
        return images
    # By way of four axes, the most that every Unity runtime transposes.
    frames, height, width, channels = leaf.shape
    pixels = images.reshape(-1, frames, height * width, channels).transpose(0, 2, 1, 3)
    return pixels.reshape(-1, height, width, frames * channels)


def one_hot_codes(leaf: Category, value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """[B, all options], with one comparison per run of branches of equal size."""
    sizes, starts = flat(leaf, "sizes"), flat(leaf, "start")
    if not len(sizes):
        return value.astype(dtype)
    value = value.reshape(-1, len(sizes), 1)
    codes, steps = [], np.diff(sizes)
    cuts = np.flatnonzero(steps) + 1
    for run in np.split(np.arange(len(sizes)), cuts):
        options = (starts[run, None] + np.arange(sizes[run[0]])).astype(np.int32)
        codes.append((value[:, run[0] : run[-1] + 1] == options).astype(dtype))
    return batch_concat(codes)

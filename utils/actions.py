"""Actions as agents hold them, and their translation into the environment's tree."""

import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from .specs import (
    UNBOUNDED,
    Category,
    EnvSpec,
    Leaf,
    Real,
    Tree,
    branch_sizes,
    flat,
    leaves,
    map_leaves,
)


class Action(NamedTuple):
    """Any action tree as two fields, either of which may have width 0."""

    continuous: jax.Array  # float32 [..., dimensions]; -1 and 1 stand for the bounds
    discrete: jax.Array  # int32 [..., branches], counted from 0


class ActionLayout:
    """Where each leaf of an action tree lies within an `Action`."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec
        self.branches = branch_sizes(spec.action)
        self.slices: dict[str, slice] = {}
        ends: dict[type, int] = {Real: 0, Category: 0}
        for path, leaf in leaves(spec.action).items():
            start = ends[type(leaf)]
            ends[type(leaf)] += math.prod(leaf.shape)
            self.slices[path] = slice(start, ends[type(leaf)])
        self.dimensions = ends[Real]
        reals = [leaf for leaf in leaves(spec.action).values() if isinstance(leaf, Real)]
        # Whether each continuous dimension has a bound on both sides.
        self.bounded = np.array(
            [both for leaf in reals for both in np.isfinite(_bounds(leaf)).all(0)], bool
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActionLayout) and other.spec == self.spec

    def __hash__(self) -> int:
        return hash(self.spec)

    def to_environment(self, action: Action) -> Tree:
        """The action tree within its bounds, as float32 and int32 arrays with the same batch."""
        chex.assert_axis_dimension(action.continuous, -1, self.dimensions)
        chex.assert_axis_dimension(action.discrete, -1, len(self.branches))

        def convert(path: str, leaf: Leaf) -> jax.Array:
            if isinstance(leaf, Real):
                value = _rescale(action.continuous[..., self.slices[path]], leaf)
            else:
                value = action.discrete[..., self.slices[path]]
                if np.any(flat(leaf, "start")):
                    value += flat(leaf, "start").astype(np.int32)
            return value.reshape(value.shape[:-1] + leaf.shape)

        return map_leaves(convert, self.spec.action)

    def usage(self, probabilities: jax.Array) -> tuple[Any, Any]:
        """The chance that each continuous dimension, and each branch, has any effect.

        `probabilities` is [..., options], over all branches. With the one-hot code of a choice,
        the results are 1 for what that choice uses and 0 for the rest.
        """
        actions = leaves(self.spec.action)
        offsets = np.cumsum((0, *self.branches))
        usage: dict[type, Any] = {
            Real: np.ones(self.dimensions, np.float32),
            Category: np.ones(len(self.branches), np.float32),
        }
        for argument in self.spec.arguments:
            kind, place = type(actions[argument.leaf]), self.slices[argument.leaf]
            first = offsets[self.slices[argument.choice].start] - actions[argument.choice].start
            chance = sum(probabilities[..., first + option, None] for option in argument.options)
            affected = np.zeros(usage[kind].shape[-1], bool)
            affected[place if argument.element is None else place.start + argument.element] = True
            usage[kind] = usage[kind] * jnp.where(affected, chance, 1.0)
        return usage[Real], usage[Category]


def _bounds(leaf: Real) -> np.ndarray:
    """[2, elements] float32, rounded inwards so that float64 bounds hold too."""
    exact = np.stack([flat(leaf, "low"), flat(leaf, "high")])
    limit = UNBOUNDED if np.dtype(leaf.dtype).kind == "f" else 2**31 - 2
    exact = np.where(np.abs(exact) > limit, np.copysign(np.inf, exact), exact)
    low, high = exact.astype(np.float32)
    low = np.where(low < exact[0], np.nextafter(low, high), low)
    bounds = np.stack([low, np.where(high > exact[1], np.nextafter(high, low), high)])
    tiny = np.finfo(np.float32).tiny  # XLA reads anything nearer to 0 as 0
    inwards = np.where(np.sign(bounds) == [[1], [-1]], np.copysign(tiny, bounds), 0)
    return np.where(np.abs(bounds) < tiny, inwards, bounds)


def _rescale(value: jax.Array, leaf: Real) -> jax.Array:
    """Two bounds: [-1, 1] is stretched onto them. One: softplus away from it. None: unchanged."""
    low, high = _bounds(leaf)
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    floor, ceiling = np.where(has_low, low, 0), np.where(has_high, high, 0)
    is_whole = np.dtype(leaf.dtype).kind != "f"
    # The extra half gives the two outermost whole numbers as much room as the others.
    radius = ceiling / 2 - floor / 2 + 0.5 * is_whole
    result: Any = floor / 2 + ceiling / 2 + radius * value
    if not (both := has_low & has_high).all():
        one_sided = jnp.where(
            has_low, floor + jax.nn.softplus(value), ceiling - jax.nn.softplus(-value)
        )
        result = jnp.where(both, result, jnp.where(has_low | has_high, one_sided, value))
    result = jnp.clip(jnp.floor(result + 0.5) if is_whole else result, low, high)
    return result.astype(jnp.int32) if is_whole else result

"""Running statistics of a tree, and the observation metrics that both agents log."""

from functools import partial
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

from .axes import Axis, greatest, moments, total
from .joining import Joining
from .specs import Tree
from .trees import select

# A float32 count stalls at 2^24 and an int32 wraps at 2^31, so the count has two digits.
_BASE = 2.0**16
# For what has never varied, and so has shown no scale; without `rescale`, for everything.
_SMALLEST_STD = 1e-6
# Of the mean. A deviation under some 32 steps of float32 is rounding, and is not magnified.
_ROUNDING = 2.0**-18
# Numbers between these can be squared and summed in float32. Others are measured in a unit.
_LEAST, _MOST = 2.0**-32, 2.0**40


@struct.dataclass
class RunningStatistics:
    """The mean and population variance of all the values seen so far, in float32.

    A batch with the mean m, the variance v and the share s of all values so far gives
    mean' = mean + s (m - mean) and variance' = (1 - s) (variance + s (m - mean)^2) + s v.

    Example:
        statistics = RunningStatistics.init(jnp.zeros(1)).update(jnp.array([[1.0], [5.0]]))
        statistics.normalize(jnp.array([7.0]))  # (7 - 3) / 2
    """

    digits: jax.Array  # [2]: the count is digits[0] * 2^16 + digits[1]
    mean: Tree
    variance: Tree  # in the square of each element's unit, which is 1 but for extreme values
    exponents: list[jax.Array] | None = None  # int32: the units' logarithms, as `Joining` has them

    @classmethod
    def init(cls, example: Tree, count: int = 0, rescale: bool = True) -> Self:
        """Mean 0 and variance 1, shaped like the unbatched `example`.

        Without `rescale`, deviations must lie between 1e-6 and 1e19.
        """
        mean = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.float32), example)
        joined = jax.eval_shape(Joining(mean).join, mean)
        return cls(
            digits=jnp.array(divmod(count, _BASE), jnp.float32),
            mean=mean,
            variance=jax.tree.map(jnp.ones_like, mean),
            exponents=[jnp.zeros(x.shape, jnp.int32) for x in joined] if rescale else None,
        )

    @property
    def count(self) -> float:
        """The exact count, outside compiled code."""
        high, low = self.digits.tolist()
        return high * _BASE + low

    @property
    def std(self) -> Tree:
        def root(mean: jax.Array, variance: jax.Array, exponent: jax.Array | None) -> jax.Array:
            # The derivative of the root of 0 is infinite, even where a floor then applies.
            std = jnp.sqrt(jnp.maximum(variance, 1e-30))
            if exponent is None:
                return jnp.maximum(std, _SMALLEST_STD)
            std = jnp.where(variance > 0, std * _unit(exponent), _SMALLEST_STD)
            return jnp.maximum(std, _ROUNDING * jnp.abs(mean))

        joining = Joining(self.mean)
        return joining.split([*map(root, *self._joined(joining), strict=True)])

    def update(self, batch: Tree, weights: jax.Array | None = None, axis: Axis = None) -> Self:
        """Take in a batch with any number of leading axes. `weights` act as repeat counts."""
        means: list[jax.Array] = jax.tree.leaves(self.mean)
        structure: Any = jax.tree.structure(self.mean)
        if not means:
            return self
        arrays = structure.flatten_up_to(batch)
        shape = arrays[0].shape[: arrays[0].ndim - means[0].ndim]
        weights = jnp.ones(shape) if weights is None else jnp.asarray(weights, jnp.float32)
        chex.assert_shape([weights, *arrays], [shape, *(shape + mean.shape for mean in means)])
        added = total(weights.sum(), axis)
        carried, low = jnp.divmod(self.digits[1] + added, _BASE)
        digits = jnp.stack([self.digits[0] + carried, low])
        tiny = jnp.finfo(jnp.float32).tiny
        share = added / jnp.maximum(digits[0] * _BASE + low, tiny)
        shares = weights / jnp.maximum(added, tiny)

        def merge(x: jax.Array, mean: jax.Array, variance: jax.Array, exponent: Any) -> tuple:
            unit: Any = 1.0
            if exponent is not None:
                old_unit = jnp.where(share < 1, _unit(exponent), 0)  # the first 1 has no meaning
                size = jnp.maximum(jnp.abs(mean), jnp.sqrt(variance) * old_unit)
                x, exponent = _in_units(x, shares, axis, size)
                unit = _unit(exponent)
                ratio = jnp.where(variance > 0, old_unit / unit, 0)
                variance = variance * ratio * ratio
            new_mean, new_variance = moments(x, shares, axis)
            shift = new_mean - mean / unit
            variance = (1 - share) * (variance + share * shift**2) + share * new_variance
            return mean + share * shift * unit, variance, exponent

        joining = Joining(self.mean)
        merged = map(merge, joining.join(batch), *self._joined(joining), strict=True)
        mean, variance, exponents = map(list, zip(*merged, strict=True))
        mean, variance = (joining.split(part, to_keep=True) for part in (mean, variance))
        return type(self)(digits, mean, variance, self.exponents and exponents)

    def normalize(self, values: Tree, limit: float | None = None) -> Tree:
        """(x - mean) / std, clipped to ±`limit`. Integer and boolean leaves pass unchanged."""
        return jax.tree.map(partial(standardize, limit=limit), values, self.mean, self.std)

    def denormalize(self, values: Tree) -> Tree:
        """x * std + mean, which undoes `normalize` unless that clipped."""
        return jax.tree.map(lambda x, mean, std: x * std + mean, values, self.mean, self.std)

    def _joined(self, joining: Joining) -> tuple[list[Any], ...]:
        means = joining.join(self.mean)
        return means, joining.join(self.variance), self.exponents or [None] * len(means)


def standardize(x: jax.Array, mean: jax.Array, std: jax.Array, limit: float | None) -> jax.Array:
    """One array of `RunningStatistics.normalize`."""
    if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
        return x
    x = (x - mean) * (1 / std)
    return x if limit is None else jnp.clip(x, -limit, limit)


def observation_metrics(
    observation: Tree, weights: jax.Array, axis: Axis = None
) -> dict[str, jax.Array]:
    """The absolute mean and the deviation of each element over a batch, averaged over elements.

    `weights` have the shape of the batch and sum to 1.

    Example:
        observation_metrics(jnp.array([[1.0], [5.0]]), jnp.array([0.5, 0.5]))
        # {"observations_mean": 3, "observations_std": 2}
    """

    def figures(x: jax.Array) -> jax.Array:
        unit: Any = 1.0
        if jnp.issubdtype(x.dtype, jnp.floating):
            x, exponent = _in_units(x, weights, axis)
            unit = _unit(exponent)
        mean, variance = moments(x, weights, axis)
        return (jnp.stack([jnp.abs(mean), jnp.sqrt(variance)]) * unit).reshape(2, mean.size)

    arrays = Joining(observation, weights.ndim).join(observation)
    mean, std = jnp.concatenate([*map(figures, arrays)], axis=1).mean(1)
    return {"observations_mean": mean, "observations_std": std}


def _unit(exponent: jax.Array) -> jax.Array:
    return jnp.exp(exponent.astype(jnp.float32))


def _in_units(
    x: jax.Array, weights: jax.Array, axis: Axis, size: Any = 0.0
) -> tuple[jax.Array, jax.Array]:
    """A batch over units that suit it and `size`, and their exponents. Weightless rows become 0."""
    x = select(weights > 0, x, jnp.zeros((), x.dtype)).astype(jnp.float32)
    largest = jnp.abs(jax.lax.stop_gradient(x)).max(tuple(range(weights.ndim)), initial=0)
    size = jnp.maximum(greatest(largest, axis), jax.lax.stop_gradient(size))
    is_extreme = (size > _MOST) | ((size > 0) & (size < _LEAST))
    exponent = jnp.where(is_extreme, jnp.clip(jnp.log(size), -70, 70), 0).astype(jnp.int32)
    return x / _unit(exponent), exponent

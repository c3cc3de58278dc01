"""One distribution for any action tree: a Gaussian beside any number of masked branches."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ..utils.actions import Action, ActionLayout

# Finite, so that no entropy or gradient becomes NaN, and low enough that exp gives exactly 0.
_FORBIDDEN = -1e9
_INSIDE = 1 - 1e-6
_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


def per_branch(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, branches: tuple[int, ...]
) -> jax.Array:
    """Apply `function`, which works on the last axis and keeps it, to each branch of `x`.

    Neighbouring branches of one size go together, so many small branches compile as one.
    """
    parts, start, batch = [], 0, x.shape[:-1]
    for size, run in itertools.groupby(branches):
        count = len(list(run))
        part = x[..., start : start + count * size]
        result = function(part if count == 1 else part.reshape(*batch, count, size))
        parts.append(result.reshape(*batch, count * result.shape[-1]))
        start += count * size
    return jnp.concatenate(parts, axis=-1) if parts else x


def branch_sums(x: jax.Array, branches: tuple[int, ...]) -> jax.Array:
    """[..., options] to [..., branches]."""
    return per_branch(lambda part: part.sum(-1, keepdims=True), x, branches)


def one_hot(discrete: jax.Array, branches: tuple[int, ...]) -> jax.Array:
    """The indices [..., branches] as one-hot codes, side by side in float32 [..., options].

    Example:
        one_hot(jnp.array([2, 0]), branches=(3, 2))  # [0, 0, 1, 1, 0]
    """
    options = np.array([option for size in branches for option in range(size)], np.int32)
    return (spread(discrete, branches) == options).astype(jnp.float32)


def spread(x: jax.Array, branches: tuple[int, ...]) -> jax.Array:
    """[..., branches] to [..., options], each branch's entry repeated for all its options."""
    if len(set(branches)) == 1:
        return jnp.repeat(x, branches[0], axis=-1)
    return x[..., np.repeat(np.arange(len(branches)), branches).astype(np.int32)]


def draw_noise(layout: ActionLayout, key: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """The random numbers that `Hybrid.sample` turns into a batch of actions.

    The result is [*batch, dimensions + options]: standard normal numbers for the continuous
    dimensions, then Gumbel numbers for the options. Zeros give the deterministic action.

    Example:
        action = distribution.sample(draw_noise(model.layout, key, (4,)))
    """
    shape = (*batch, layout.dimensions + sum(layout.branches))
    uniform = jax.random.uniform(key, shape, minval=2.0**-24)
    normal = math.sqrt(2) * jax.lax.erf_inv(2 * uniform[..., : layout.dimensions] - 1)
    return jnp.concatenate([normal, -jnp.log(-jnp.log(uniform[..., layout.dimensions :]))], -1)


@struct.dataclass
class Hybrid:
    """Independent continuous dimensions and discrete branches.

    Results "per part" are [..., dimensions + branches], and are 0 for an unused argument.

    A dimension is mean + exp(log_std) * noise, followed by tanh if `squash` is set and it has
    bounds. A branch is a categorical distribution with the probabilities softmax(logits).

    Example:
        distribution = model.distribution(actor, mask)
        action = distribution.sample(draw_noise(model.layout, key, (4,)))
        log_prob = distribution.log_prob(action).sum(-1)  # [4]
    """

    mean: jax.Array  # [..., dimensions]
    log_std: jax.Array  # [..., dimensions]
    logits: jax.Array  # [..., options], not normalised, with forbidden options at -1e9
    layout: ActionLayout = struct.field(pytree_node=False)
    squash: bool = struct.field(pytree_node=False, default=False)  # tanh on bounded dimensions

    @classmethod
    def masked(
        cls,
        mean: jax.Array,
        log_std: jax.Array,
        logits: jax.Array,
        mask: jax.Array,
        layout: ActionLayout,
        squash: bool = False,
    ) -> Hybrid:
        """The distribution with only the options that the bool `mask` [..., mask_size] allows."""
        chex.assert_shape(mask, (*logits.shape[:-1], layout.spec.mask_size))
        if layout.spec.mask_size:
            logits = jnp.where(mask, logits, _FORBIDDEN)
        return cls(mean, jnp.broadcast_to(log_std, mean.shape), logits, layout, squash)

    @classmethod
    def uniform_sample(cls, layout: ActionLayout, mask: jax.Array, noise: jax.Array) -> Action:
        """Any legal action, all equally likely; an unbounded dimension is a standard normal."""
        mean, logits = jnp.split(jnp.zeros_like(noise), [layout.dimensions], axis=-1)
        normal, discrete = cls.masked(mean, mean, logits, mask, layout).sample(noise)
        uniform = jax.lax.erf(normal / math.sqrt(2))
        return Action(jnp.where(layout.bounded, uniform, normal), discrete)

    @property
    def log_probabilities(self) -> jax.Array:
        """[..., options], normalised within each branch."""
        return per_branch(jax.nn.log_softmax, self.logits, self.layout.branches)

    @property
    def probabilities(self) -> jax.Array:
        return jnp.exp(self.log_probabilities)

    @property
    def allowed(self) -> jax.Array:
        return self.logits > _FORBIDDEN

    def unsquashed(self) -> Hybrid:
        """The distribution before tanh."""
        return dataclasses.replace(self, squash=False)

    def mode(self) -> Action:
        """The deterministic action: the mean, and each branch's likeliest option."""
        return Action(self._squashed(self.mean), self._best(self.logits))

    def sample(self, noise: jax.Array) -> Action:
        """The action for `draw_noise`'s numbers; differentiable in its continuous field."""
        gumbel = noise[..., self.layout.dimensions :]
        return Action(self._squashed(self._gaussian(noise)), self._best(self.logits + gumbel))

    def log_prob(self, action: Action) -> jax.Array:
        """Per part, for any action. With `squash`, one on a bound counts as just inside it."""
        chosen, drawn = one_hot(action.discrete, self.layout.branches), action.continuous
        if self.squash:
            inside = jnp.clip(drawn, -_INSIDE, _INSIDE)
            drawn = jnp.where(self.layout.bounded, jnp.arctanh(inside), drawn)
        density = self._density((drawn - self.mean) * jnp.exp(-self.log_std))
        discrete = branch_sums(chosen * self.log_probabilities, self.layout.branches)
        return self._parts(
            density - self._log_slope(drawn) if self.squash else density, discrete, chosen
        )

    def shortfall(self, action: Action) -> jax.Array:
        """[..., branches]: the likeliest option's log-probability, less the chosen one's."""
        branches = self.layout.branches
        chosen = one_hot(action.discrete, branches)
        best = per_branch(lambda x: x.max(-1, keepdims=True), self.logits, branches)
        return (best - branch_sums(chosen * self.logits, branches)) * self.layout.usage(chosen)[1]

    def entropy(self) -> jax.Array:
        """Per part, before any squashing; an argument counts by the chance that it is used."""
        return self._entropy(0.5 + _HALF_LOG_TAU + self.log_std)

    def sampled_entropy(self, noise: jax.Array) -> jax.Array:
        """As `entropy`, but each continuous part is minus the log-density of `sample(noise)`."""
        surprise = -self._density(noise[..., : self.layout.dimensions])
        if self.squash:
            surprise += self._log_slope(self._gaussian(noise))
        return self._entropy(surprise)

    def expected(self, continuous: jax.Array, discrete: jax.Array) -> jax.Array:
        """Per part: the given values, each weighted by the chance that its part is used."""
        # No gradient: the choice should not chase, or shun, the entropy of its arguments.
        return self._parts(continuous, discrete, jax.lax.stop_gradient(self.probabilities))

    def _entropy(self, continuous: jax.Array) -> jax.Array:
        terms = jnp.where(self.allowed, -self.probabilities * self.log_probabilities, 0)
        return self.expected(continuous, branch_sums(terms, self.layout.branches))

    def _parts(self, continuous: jax.Array, discrete: jax.Array, weights: jax.Array) -> jax.Array:
        used_dimensions, used_branches = self.layout.usage(weights)
        return jnp.concatenate([continuous * used_dimensions, discrete * used_branches], axis=-1)

    def _density(self, normal: jax.Array) -> jax.Array:
        return -0.5 * normal**2 - self.log_std - _HALF_LOG_TAU

    def _log_slope(self, drawn: jax.Array) -> jax.Array:
        """log(1 - tanh(x)^2) where bounded, in a form that stays exact where tanh rounds to 1."""
        x = jnp.abs(drawn)
        return 2 * (math.log(2) - x - jnp.log1p(jnp.exp(-2 * x))) * self.layout.bounded

    def _gaussian(self, noise: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * noise[..., : self.layout.dimensions]

    def _squashed(self, x: jax.Array) -> jax.Array:
        if not self.squash:
            return x
        bounded = self.layout.bounded
        return jnp.tanh(x) if bounded.all() else jnp.where(bounded, jnp.tanh(x), x)

    def _best(self, scores: jax.Array) -> jax.Array:
        best = per_branch(lambda x: x.argmax(-1, keepdims=True), scores, self.layout.branches)
        return best.astype(jnp.int32)


def effective(layout: ActionLayout, action: Action) -> tuple[jax.Array, jax.Array]:
    """What the environment makes of an action: it is clipped, and unused arguments are 0.

    Returns the continuous values [..., dimensions], and the one-hot codes [..., options].
    """
    options = one_hot(action.discrete, layout.branches)
    used_dimensions, used_branches = layout.usage(options)
    clipped = jnp.where(layout.bounded, action.continuous.clip(-1, 1), action.continuous)
    return clipped * used_dimensions, options * spread(used_branches, layout.branches)

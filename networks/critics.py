"""Critic heads: what a critic predicts about the return, its mean, and its loss."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from ..utils.backend.layers import dense
from .mlp import orthogonal

_SPREAD = 0.75  # of a categorical target, in bins
_PLAIN_WEIGHT = 10.0  # gives the plain terms gradients of about the cross-entropy's size


class Target(NamedTuple):
    """The return that a critic should predict: reward + discount * (successor + bonus).

    All but `successor` have the batch's shape [...]. PPO's targets have a discount of 0.
    """

    reward: jax.Array
    discount: jax.Array
    successor: jax.Array  # the target critic's prediction for the state that is bootstrapped from
    bonus: jax.Array  # SAC's entropy term in that state

    def backed_up(self, values: jax.Array) -> jax.Array:
        """The returns [..., N] for `values` [..., N] of the successor, such as its quantiles."""
        return self.reward[..., None] + self.discount[..., None] * (values + self.bonus[..., None])


class CriticHead(nn.Module):
    """The last layer of a critic. A subclass says what its prediction means.

    Example:
        class QuantileHead(CriticHead):
            def __call__(self, features, options=None):
                return self.linear(features, options, 32)

            def mean(self, prediction):
                return prediction.mean(-1)

            def loss(self, prediction, target): ...
    """

    def __call__(self, features: jax.Array, options: jax.Array | None = None) -> jax.Array:
        """The prediction [..., N] from `features` [..., F].

        A critic of actions also gets `options` [..., options]: the one-hot code of the discrete
        action, or probabilities, for which the prediction's mean must be the expected value.
        """
        raise NotImplementedError

    def mean(self, prediction: jax.Array) -> jax.Array:
        """The expected return [...]."""
        raise NotImplementedError

    def loss(self, prediction: jax.Array, target: Target) -> jax.Array:
        """The loss [...] of one critic's prediction, per sample."""
        raise NotImplementedError

    def lowest(self, predictions: jax.Array) -> jax.Array:
        """Of `predictions` [critics, ..., N], for each sample the one with the lowest mean."""

        # Not `min`, whose gradient is 0 / 0 if XLA computes a prediction twice and rounds it apart.
        def lower(one: jax.Array, other: jax.Array) -> jax.Array:
            return jnp.where((self.mean(one) <= self.mean(other))[..., None], one, other)

        return functools.reduce(lower, predictions)

    @nn.compact
    def linear(self, features: jax.Array, options: jax.Array | None, size: int) -> jax.Array:
        """[..., size] in float32: a base, plus one term for each discrete option that is taken.

        Its cost grows with the sum of the branch sizes, not with their product.
        """
        count = 0 if options is None else options.shape[-1]
        terms = dense((1 + count) * size, kernel_init=orthogonal(1.0))(features.astype(jnp.float32))
        if options is None or not count:
            return terms
        chosen = options[..., None] * terms[..., size:].reshape(*terms.shape[:-1], count, size)
        return terms[..., :size] + chosen.sum(-2)


class ValueHead(CriticHead):
    """The default: it predicts the expected return alone, so its prediction is [..., 1]."""

    def __call__(self, features: jax.Array, options: jax.Array | None = None) -> jax.Array:
        return self.linear(features, options, 1)

    def mean(self, prediction: jax.Array) -> jax.Array:
        return prediction[..., 0]

    def loss(self, prediction: jax.Array, target: Target) -> jax.Array:
        return self.mean(prediction - target.backed_up(target.successor)) ** 2


class CategoricalHead(CriticHead):
    """It learns the expected return as a classification, which is steadier than a regression.

    The `bins` lie evenly between -`limit` and `limit`. A target is spread over them as a narrow
    normal distribution, and the loss is the cross-entropy (HL-Gauss, arXiv 2403.03950). Two plain
    terms are added to the bins' mean, and learn by squared error: whatever lies beyond the limit,
    and the advantage of the discrete options.

    The prediction is [..., 3 + bins]: the whole value, those two terms, and the bins' logits.
    """

    bins: int = 101
    limit: float = 5.0

    @nn.compact
    def __call__(self, features: jax.Array, options: jax.Array | None = None) -> jax.Array:
        count = 0 if options is None else options.shape[-1]
        layer = dense(self.bins + 1 + count, kernel_init=nn.initializers.zeros)
        outputs = layer(features.astype(jnp.float32))
        logits, excess, terms = jnp.split(outputs, [self.bins, self.bins + 1], axis=-1)
        advantage = (terms if options is None else terms * options).sum(-1, keepdims=True)
        centres = np.linspace(-self.limit, self.limit, self.bins, dtype=np.float32)
        # On a CPU, a sum over the softmax itself takes a sixth of SAC's whole update.
        weights = jnp.exp(logits - stop_gradient(logits.max(-1, keepdims=True)))
        mean = jnp.dot(weights, centres, precision="highest") / weights.sum(-1)
        value = mean[..., None] + excess + advantage
        return jnp.concatenate([value, excess, advantage, logits], axis=-1)

    def mean(self, prediction: jax.Array) -> jax.Array:
        return prediction[..., 0]

    def loss(self, prediction: jax.Array, target: Target) -> jax.Array:
        value, excess, advantage = (prediction[..., n] for n in range(3))
        wanted = self.mean(target.backed_up(target.successor))
        width = 2 * self.limit / (self.bins - 1)
        # Far enough from the ends that no spread-out target loses a side, which would bias it.
        rest, edge = wanted - stop_gradient(advantage), self.limit - 3 * width
        inside = jnp.clip(rest, -edge, edge)
        centres = np.linspace(-self.limit, self.limit, self.bins, dtype=np.float32)
        spread = jax.nn.softmax(-0.5 * ((centres - inside[..., None]) / (_SPREAD * width)) ** 2)
        cross_entropy = -(spread * jax.nn.log_softmax(prediction[..., 3:])).sum(-1)
        errors = excess - (rest - inside), advantage - (wanted - stop_gradient(value - advantage))
        return cross_entropy + _PLAIN_WEIGHT * sum(error**2 for error in errors)

"""Dense networks: plain, normalised, residual, or with a last layer generated from a goal."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.nn.initializers import Initializer

from ..utils.backend.layers import dense
from ..utils.errors import unknown

type Activation = str | Callable[[jax.Array], jax.Array]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "tanh": jnp.tanh,
    "relu": nn.relu,
    "swish": nn.swish,
    "elu": nn.elu,
    "gelu": nn.gelu,
    "leaky_relu": nn.leaky_relu,
}


def activation_function(activation: Activation) -> Callable[[jax.Array], jax.Array]:
    """The function of that name, or `activation` itself if it is one."""
    if callable(activation):
        return activation
    if activation not in ACTIVATIONS:
        raise unknown("activation", activation, ACTIVATIONS)
    return ACTIVATIONS[activation]


@sequential_vmap  # LAPACK's batched QR can deadlock on a CPU with few cores
def _orthonormal_columns(matrix: jax.Array) -> jax.Array:
    q, r = jnp.linalg.qr(matrix)
    return jnp.where(jnp.diagonal(r) < 0, -q, q)


def orthogonal(scale: float = 1.0) -> Initializer:
    """An initialiser of orthogonal matrices times `scale` that is safe under `vmap`.

    For a shape [..., columns], the matrix W [rows, columns] has W.T @ W = scale^2 I, or
    W @ W.T = scale^2 I if it has fewer rows than columns.

    Example:
        nn.Dense(64, kernel_init=orthogonal(2**0.5))
    """

    def initialise(key: jax.Array, shape: Any, dtype: Any = None, *_: Any, **__: Any) -> jax.Array:
        rows, columns = math.prod(shape[:-1]), shape[-1]
        if not rows * columns:
            return jnp.zeros(shape, dtype)
        noise = jax.random.normal(key, (max(rows, columns), min(rows, columns)))
        matrix = scale * _orthonormal_columns(noise)
        return (matrix.T if rows < columns else matrix).reshape(shape).astype(dtype)

    return initialise


class MLP(nn.Module):
    """Dense layers of `sizes`, each followed by `activation`. With no sizes, the identity.

    `layer_norm` normalises before each activation. `residual` makes each size a block,
    x + dense(activation(dense(norm(x)))), `expansion` times wider inside, and normalises at the
    end (SimBa, arXiv 2410.09754).

    Example:
        features, variables = MLP((64, 32), "relu").init_with_output(key, jnp.ones((2, 5)))
    """

    sizes: Sequence[int]
    activation: Activation = "tanh"
    layer_norm: bool = False
    residual: bool = False
    kernel_init: Initializer = orthogonal(math.sqrt(2))
    expansion: int = 4

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", tuple(self.sizes))
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, goal: jax.Array | None = None) -> jax.Array:
        """[B, F] to [B, sizes[-1]]. A `goal` [B, G] generates the last layer's weights."""
        activation = activation_function(self.activation)

        def layer(size: int, x: jax.Array) -> jax.Array:
            return dense(size, kernel_init=self.kernel_init)(x)

        def activate(x: jax.Array) -> jax.Array:
            return activation(nn.LayerNorm()(x) if self.layer_norm else x)

        ordinary = self.sizes if goal is None else self.sizes[:-1]
        if self.residual and ordinary:
            for index, size in enumerate(ordinary):
                if index == 0 or size != x.shape[-1]:
                    x = layer(size, x)
                x += layer(size, activation(layer(self.expansion * size, nn.LayerNorm()(x))))
            x = nn.LayerNorm()(x)
        else:
            for size in ordinary:
                x = activate(layer(size, x))
        if goal is not None and self.sizes:
            x = activate(GeneratedDense(self.sizes[-1])(x, goal))
        return x


class GeneratedDense(nn.Module):
    """A dense layer whose weights a small network computes from a goal (arXiv 1609.09106)."""

    size: int

    @nn.compact
    def __call__(self, x: jax.Array, goal: jax.Array) -> jax.Array:
        """`x` [B, F] and `goal` [B, G] to [B, size]."""
        chex.assert_rank([x, goal], 2)
        inputs = x.shape[1]
        code = MLP((self.size, self.size), "swish")(goal)
        code = nn.LayerNorm(use_bias=False, use_scale=False)(code)
        # The generated weights start with a variance of 1 / (3 inputs).
        start = nn.initializers.variance_scaling(1 / (3 * inputs), "fan_in", "uniform")
        weights = nn.Dense(inputs * self.size, kernel_init=start)(code)
        products = x[:, :, None] * weights.reshape(-1, inputs, self.size)
        return products.sum(1) + self.param("bias", nn.initializers.zeros, (self.size,))

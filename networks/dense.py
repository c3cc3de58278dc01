"""A dense layer whose weight gradient is quick on a CPU."""

import functools
from typing import Any

import flax.linen as nn
import jax


@jax.custom_vjp
def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x` [..., F] times `kernel` [F, G]."""
    return x @ kernel


def _backward(inputs: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = inputs
    rows = x.reshape(-1, x.shape[-1]), g.reshape(-1, g.shape[-1])
    gradient = jax.lax.platform_dependent(
        *rows, cpu=_transposed_first, default=lambda x, g: x.T @ g
    )
    return typed_as(x, g @ kernel.T), typed_as(kernel, gradient)


def typed_as(value: jax.Array, gradient: jax.Array) -> jax.Array:
    """Under `shard_map`, the gradient of a value that devices share is summed over them."""
    return jax.vjp(lambda value: value + gradient, value)[1](gradient)[0]


def _transposed_first(x: jax.Array, g: jax.Array) -> jax.Array:
    # XLA folds a transpose into the product, and then gives that to a slower library on other
    # threads. Barriers keep the transpose of the narrower operand a plain copy.
    apart = jax.lax.optimization_barrier
    return apart(apart(x).T) @ g if x.shape[1] <= g.shape[1] else apart(apart(apart(g).T) @ x).T


product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)


def _dot_general(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    return product(x, kernel)


dense = functools.partial(nn.Dense, dot_general=_dot_general)

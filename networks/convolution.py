"""Convolution and max pooling for channel-last images."""

import flax.linen as nn
import jax

convolve = jax.lax.conv_general_dilated


def max_pool(x: jax.Array, padding: int) -> jax.Array:
    return nn.max_pool(x, (3, 3), (2, 2), ((padding, padding),) * 2)

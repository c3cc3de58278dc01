"""Layers in plain NumPy, channels first, as references for the networks."""

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def random_variables(module, *inputs, seed=0):
    """Variables of the right shapes, none of them zero, with no initialiser to compile."""
    rng = np.random.default_rng(seed)

    def draw(leaf):
        fan_in = np.prod(leaf.shape[:-1]) if leaf.ndim > 1 else 10
        return (rng.normal(size=leaf.shape) / np.sqrt(fan_in)).astype(np.float32)

    return jax.tree.map(draw, jax.eval_shape(module.init, jax.random.key(0), *inputs))


def count_parameters(module, *inputs):
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    return sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def swish(x):
    return x * sigmoid(x)


def relu(x):
    return np.maximum(x, 0)


def dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def layer_norm(x, layer=None):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return x if layer is None else x * layer["scale"] + layer["bias"]


def windows(x, side, stride, padding, fill):
    x = np.pad(x, [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2], constant_values=fill)
    return sliding_window_view(x, (side, side), (2, 3))[:, :, ::stride, ::stride]


def conv(layer, x, stride=1, padding=0):
    patches = windows(x, len(layer["kernel"]), stride, padding, 0)
    y = np.einsum("bchwij,ijco->bohw", patches, layer["kernel"], optimize=True)
    return y + layer["bias"][:, None, None]


def pool(x, padding):
    return windows(x, 3, 2, padding, -np.inf).max((4, 5))

"""Policies with random weights and statistics, and their files in ONNX Runtime."""

import dataclasses

import jax
import numpy as np
import pytest

from matinee.agents import Policy
from matinee.utils.specs import Category, Real

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

ACTIONS = {
    "continuous": {"continuous": Real(2, -1, 1)},
    "discrete": {"discrete": Category([3, 3, 2])},
    "hybrid": {"continuous": Real(2, -1, 1), "discrete": Category([3, 2])},
}


def random_policy(agent, spec, seed=0):
    """Built from shapes alone, so that nothing is compiled."""
    agent, random = agent.resolve(spec, 1), np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda key: agent.init_model(spec, key), jax.random.key(0))

    def draw(path, leaf):
        name = jax.tree_util.keystr(path)
        fan_in = np.prod(leaf.shape[:-1]) if leaf.ndim > 1 and "params" in name else 10
        x = random.normal(0, max(fan_in, 1) ** -0.5, leaf.shape)
        is_positive = any(word in name for word in (".variance", "'var'", "'scale'"))
        return np.asarray(np.exp(x) if is_positive else x, leaf.dtype)

    return Policy(jax.tree.map_with_path(draw, shapes))


def with_params(policy, change):
    params = jax.tree.map(change, policy.model.params)
    return Policy(dataclasses.replace(policy.model, params=params))


def open_file(path):
    """With ONNX Runtime's optimisations on, as a user would run it."""
    onnx.checker.check_model(onnx.load(path), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed), strict=True))


def signature(ports):
    return {
        port.name: (
            onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type).name,
            [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim],
        )
        for port in ports
    }


def random_masks(random, rows, branches):
    parts = [random.random((rows, size)) < 0.5 for size in branches]
    for part in parts:
        part[np.arange(rows), random.integers(part.shape[1], size=rows)] = True
    return np.concatenate(parts, axis=1)

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from numpy_layers import dense, random_variables, sigmoid

from matinee.networks import Memory
from matinee.utils import MatineeError

X, STORED = (np.random.default_rng(0).normal(size=(5, 2, n)).astype(np.float32) for n in (3, 8))
NEVER = np.zeros((5, 2), bool)
both = pytest.mark.parametrize("kind", ["lstm", "gru"])


@functools.cache
def build(kind):
    memory = Memory(kind, 8)
    return memory, random_variables(memory, X, STORED, NEVER), jax.jit(memory.apply)


def reference_step(kind, params, x, state):
    if kind == "lstm":
        hidden, cell = np.split(state, 2, 1)
        i, f, g, o = np.split(dense(params["project"], x) + hidden @ params["recurrent"], 4, 1)
        cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
        hidden = sigmoid(o) * np.tanh(cell)
        return hidden, np.hstack([hidden, cell])
    xr, xz, xn = np.split(dense(params["project"], x), 3, 1)
    hr, hz, hn = np.split(state @ params["recurrent"], 3, 1)
    z = sigmoid(xz + hz)
    state = (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * state
    return state, state


@both
@given(load=arrays(bool, (5, 2)))
def test_a_sequence_equals_numpy_and_loads_where_told(kind, load):
    _, variables, apply = build(kind)
    outputs, states = apply(variables, X, STORED, load)
    state = STORED[0]
    for t in range(5):
        state = np.where(load[t, :, None], STORED[t], state)
        output, state = reference_step(kind, variables["params"], X[t], state)
        np.testing.assert_allclose(outputs[t], output, atol=1e-5)
        np.testing.assert_allclose(states[t], state, atol=1e-5)


@both
def test_one_step_has_the_same_weights_and_no_loop(kind):
    memory, variables, _ = build(kind)
    step = jax.jit(functools.partial(memory.apply, variables, method="step"))
    expected = reference_step(kind, variables["params"], X[0], STORED[0])
    for ours, theirs in zip(step(X[0], STORED[0]), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert "scan" not in str(jax.make_jaxpr(step)(X[0], STORED[0]))


@both
def test_a_fresh_memory_still_shows_a_cue_after_20_steps(kind):
    memory = Memory(kind, 64)
    x = np.zeros((21, 2, 16), np.float32)
    x[0] = np.outer([1, -1], np.ones(16))
    inputs = x, np.zeros((21, 2, 64), np.float32), np.zeros((21, 2), bool)
    (outputs, _), _ = jax.jit(memory.init_with_output)(jax.random.key(0), *inputs)
    difference = np.linalg.norm(outputs[:, 0] - outputs[:, 1], axis=1)
    assert difference[20] > 0.05 * difference[0]


@both
def test_bfloat16_weights_leave_the_state_in_float32(kind):
    memory, variables, _ = build(kind)
    halved = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (variables, X))
    outputs, states = jax.eval_shape(memory.apply, *halved, STORED, NEVER)
    assert (outputs.dtype, states.dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [
        ("tape", 8, "gru, lstm"),
        ("rnn", 8, "mean 'lstm'"),
        ("lstm", 7, "even"),
        ("gru", 0, "positive"),
    ],
)
def test_mistakes_are_explained(kind, size, message):
    with pytest.raises(MatineeError, match=message):
        Memory(kind, size)

"""Loops of fixed length: what they skip, and that gradients pass through them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_toys import Toil
from loops import Loop

from matinee.agents import PPO, repeat

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.mark.parametrize(("count", "stop_at", "made"), [(0, 9, 0), (3, 9, 3), (5, 1, 2), (5, 9, 5)])
@pytest.mark.parametrize("is_traced", [False, True])
def test_repeat_makes_only_the_steps_that_are_due(platform, is_traced, count, stop_at, made):
    def step(value, index):  # a step too many would spoil all that it touched
        return jnp.where(index < made, 2 * value, jnp.nan), {"index": index * value / value}

    count = jnp.int32(count) if is_traced else count
    value, means = repeat(step, jnp.float32(1), count, None, lambda x: x["index"] >= stop_at, 5)
    assert (value, means["index"]) == (2**made, max(made - 1, 0) / 2)


@pytest.mark.parametrize("target_kl", [None, pytest.param(1e-7, marks=pytest.mark.slow)])
def test_the_gradient_through_learn_matches_finite_differences(platform, target_kl):
    agent = PPO(hidden=(4,), rollout=12, epochs=2, minibatches=2, target_kl=target_kl)
    loop, key = Loop(agent, Toil()), jax.random.key(0)
    state, lanes = jax.jit(loop.start)(key)
    _, block = jax.jit(loop.collect)(state, lanes, key)

    def outcome(settings, params):
        start = state.replace(model=state.model.with_params(params))
        after, _ = loop.agent.with_traced(settings).learn(start, block, key)
        features = after.model.features(block.observation, block.memory)
        return after.model.value(features[1]).mean(), after.updates

    at, params = {"learning_rate": 0.01, "gamma": 0.9}, state.model.params
    differentiate = jax.jit(jax.value_and_grad(outcome, (0, 1), has_aux=True))
    (_, updates), (slopes, for_weights) = differentiate(at, params)
    assert updates == (2 if target_kl else 4)
    chex.assert_tree_all_finite(for_weights)
    assert np.abs(for_weights["critic_body_0"]["Dense_0"]["kernel"]).min() > 0
    for name, step in [("learning_rate", 1e-3), ("gamma", 1e-2)]:
        high, low = (differentiate(at | {name: at[name] + x}, params)[0][0] for x in (step, -step))
        assert slopes[name] == pytest.approx(float(high - low) / (2 * step), rel=0.05, abs=1e-4)

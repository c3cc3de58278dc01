"""An observation of many leaves is the same to an agent as its numbers in one."""

from dataclasses import dataclass

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from loops import Loop

import matinee
from matinee.agents import PPO
from matinee.envs.lanes import faults
from matinee.training import HostCollector
from matinee.utils import Category, Real

pytestmark = pytest.mark.usefixtures("unoptimized")
KEY, COUNT = jax.random.key(0), 12
AGENT = PPO(hidden=(4,), rollout=8, epochs=1, minibatches=2)


@dataclass(frozen=True)
class Sensors:
    apart: bool = True
    broken: tuple[int, ...] = ()
    action_spec, max_episode_steps = Category(2), 3

    @property
    def observation_spec(self):
        return (Real(2),) * COUNT if self.apart else Real((COUNT, 2))

    def reset(self, key):
        values = jax.random.normal(key, (COUNT, 2)) + np.arange(COUNT)[:, None]
        values += np.where(np.isin(range(COUNT), self.broken), np.nan, 0)[:, None]
        return (), tuple(values) if self.apart else values

    def step(self, key, state, action):
        return *self.reset(key), action, False, {}


def test_ppo_learns_the_same():
    (many, _, metrics), (one, _, expected) = (Loop(AGENT, Sensors(x)).run(2) for x in (True, False))
    chex.assert_trees_all_close(many.model.params, one.model.params, atol=1e-5)
    chex.assert_trees_all_close(metrics, expected, atol=1e-4)
    means = [many.model.statistics.mean[str(index)] for index in range(COUNT)]
    np.testing.assert_allclose(means, one.model.statistics.mean[""], atol=1e-5)


def test_the_first_broken_leaf_is_named():
    env, keys = matinee.make_env(Sensors(broken=(2, 10))), jax.random.split(KEY, 1)
    step = jax.jit(lambda: env.step(keys, env.reset(keys)[0], jnp.zeros(1, int))[1])()
    assert faults(env.spec)[int(step.fault[0])] == "observation/2"
    chex.assert_tree_all_finite(step.observation)


class Dials(gymnasium.Env):
    shapes = [(), (2,), (2, 2)] * 4
    observation_space = gymnasium.spaces.Tuple([gymnasium.spaces.Box(0, 99, s) for s in shapes])
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def test_the_host_acts_on_what_the_block_holds():
    env = matinee.make_env(Dials, 2)
    agent = AGENT.resolve(env.spec, 2)
    state = jax.jit(lambda: agent.init(env.spec, KEY, 2))()
    block, _ = HostCollector(agent, env, state).collect(state, 0)
    assert all(x.min() > 0 for x in block.observation)

    @jax.jit
    def log_prob(block):
        (features,) = state.model.features(block.observation, block.memory, sides=("actor",))
        return state.model.distribution(features, block.mask).log_prob(block.action)

    np.testing.assert_allclose(block.extras["log_prob"], log_prob(block), atol=1e-6)

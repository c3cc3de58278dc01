"""PPO's deviation: the search for one that earns, and the squashed policy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from loops import Loop

from matinee.agents import PPO
from matinee.agents.ppo.std_search import StdSearch
from matinee.utils import Block, Real


@dataclass(frozen=True)
class Steady:
    """Pays for actions near 0.1 in 12 dimensions, and like a robot task never less than 0."""

    radius: float = 0.7
    observation_spec, action_spec, max_episode_steps = Real(), Real(12, -1, 1), 8

    def reset(self, key):
        return (), 0.0

    def step(self, key, state, action):
        reward = jnp.maximum(1 - ((action - 0.1) ** 2).sum() / self.radius**2, 0)
        return (), 0.0, reward, False, {}


def halvings(*rewards):
    """The deviation's exponent after each of these blocks of rewards [T, L]."""
    search, changes = StdSearch.init(), []
    for reward in rewards:
        block = Block(*[None] * 12)._replace(reward=reward, valid=np.ones(reward.shape, bool))
        search, change = search.after(block, None)
        changes.append(change / np.log(2))
    return np.cumsum(changes).round().tolist()


def test_the_search_keeps_what_earns_steadily_and_otherwise_goes_back():
    nothing, always = np.zeros((100, 16)), np.ones((100, 16))
    lucky_lanes, last_step = nothing.copy(), nothing.copy()
    lucky_lanes[:, :3] = last_step[-1] = 1
    assert halvings(nothing, nothing, always, nothing, always, nothing) == [-1, -2, 0, -2, -2, -2]
    assert halvings(nothing, nothing, always, always, nothing) == [-1, -2, 0, 0, 0]
    assert halvings(*[nothing] * 7) == [-1, -2, -3, -4, 0, 0, 0]
    assert halvings(nothing, lucky_lanes, last_step, nothing, nothing) == [-1, -2, -3, -4, 0]
    assert halvings(always, nothing) == [0, -1]
    assert not any(halvings(*[always] * 10, nothing))


def test_the_search_waits_for_rows_of_the_present_deviation():
    def after(search, collected_with):
        rows = np.ones((4, 1))
        block = Block(*[None] * 12)._replace(reward=rows, valid=rows > 0)
        return search.after(block._replace(extras={"halvings": np.c_[collected_with]}), None)

    # Two halvings earned, and the first deviation is being tried again.
    retrying = StdSearch(*jnp.int32([0, 0, 2]))
    assert after(retrying, [2, 2, 2, 0]) == (retrying, 0)
    assert after(retrying, [2, 0, 0, 0]) == ((0, 0, 0), 0)


@pytest.mark.slow
@pytest.mark.parametrize("squash", [False, True])
def test_a_deviation_that_is_too_wide_does_not_mean_no_return(squash):
    def last_reward(search_std):
        agent = PPO(hidden=(8,), rollout=16, initial_std=1.0, entropy=0.01, epochs=4)
        agent = PPO(**vars(agent) | {"squash": squash, "search_std": search_std})
        return Loop(agent, Steady(), num_envs=32).run(60)[1].reward[-1].mean()

    assert last_reward(search_std=False) < 0.01
    assert last_reward(search_std=True) > 0.5


@pytest.mark.usefixtures("unoptimized")
def test_the_squashed_policy_has_the_density_and_entropy_of_a_tanh_normal():
    agent = PPO(hidden=(), rollout=64, epochs=1, minibatches=1, squash=True, initial_std=2.0)
    loop = Loop(PPO(**vars(agent) | {"learning_rate": 0.0}), Steady(), num_envs=64)
    _, block, metrics = jax.tree.map(lambda x: x[0] if x.ndim else x, loop.run(1))
    drawn = block.extras["drawn"]
    np.testing.assert_allclose(block.action.continuous, np.tanh(drawn), atol=1e-6)
    density = scipy.stats.norm(0, 2).logpdf(drawn).sum(-1)
    np.testing.assert_allclose(block.extras["log_prob"][..., 0], density, rtol=1e-4)
    normal = scipy.stats.norm(0, 2)
    entropy = normal.entropy() + normal.expect(lambda x: -2 * np.log(np.cosh(x)), lb=-30, ub=30)
    assert metrics["entropy"] == pytest.approx(12 * entropy, abs=0.3)
    assert metrics["kl"] == pytest.approx(0, abs=1e-6)

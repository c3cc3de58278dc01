"""The rewards' unit, the categorical critic, and the sizes that SAC chooses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from matinee import MatineeError
from matinee.agents import SAC, Cloning
from matinee.agents.sac.return_scale import ReturnScale
from matinee.networks import CategoricalHead, Target
from matinee.utils import Block, Category, EnvSpec, Image, Real

_take_in = jax.jit(ReturnScale.after, static_argnums=2)


@given(st.integers(0, 99), st.sampled_from([0.02, 1.0]), st.sampled_from([1e-6, 1, 1e6]))
def test_the_unit_is_the_deviation_of_the_discounted_sums_or_a_fifth_of_the_largest(
    seed, density, size
):
    random, gamma = np.random.default_rng(seed), 0.9
    rewards = np.float32(size * random.normal(size=(40, 3)) * (random.random((40, 3)) < density))
    first, sums = random.random((40, 3)) < 0.2, [np.zeros(3)]
    for reward, begins in zip(rewards, first, strict=True):
        sums.append(np.where(begins, 0, gamma * sums[-1]) + reward)
    scale, blank = ReturnScale.init(gamma, 3), Block(*[None] * 12)
    for rows in np.split(np.arange(40), 4):
        block = blank._replace(
            reward=rewards[rows], first=first[rows], valid=np.ones((10, 3), bool)
        )
        scale = _take_in(scale, block, None)
    expected = max(np.std(sums[1:]), np.abs(sums).max() / 5) or 1
    assert scale.unit == pytest.approx(expected, rel=1e-3)


def test_a_categorical_head_learns_each_options_mean_within_its_bins_and_beyond():
    head, options = CategoricalHead(), jnp.eye(2)[np.array([0, 0, 1, 1] * 3)]
    states = jnp.eye(3).repeat(4, axis=0)
    returns = np.float32([0.1, 0.36, 1, 2, -3, -2, -2.5, -2.1, 8, 10, 12, 13])
    target = Target(returns, 0 * returns, jnp.zeros((12, 1)), 0 * returns)
    adam = optax.adam(optax.cosine_decay_schedule(0.1, 3000))

    def step(_, carry):
        params, moments = carry
        gradient = jax.grad(lambda x: head.loss(head.apply(x, states, options), target).sum())
        changes, moments = adam.update(gradient(params), moments)
        return optax.apply_updates(params, changes), moments

    params = head.init(jax.random.key(0), states, options)
    params, _ = jax.lax.fori_loop(0, 3000, step, (params, adam.init(params)))
    means = returns.reshape(6, 2).mean(1)
    np.testing.assert_allclose(
        head.mean(head.apply(params, states, options))[::2], means, atol=0.02
    )
    mixed = head.mean(head.apply(params, jnp.eye(3), jnp.full((3, 2), jnp.array([0.25, 0.75]))))
    np.testing.assert_allclose(mixed, means.reshape(3, 2) @ [0.25, 0.75], atol=0.02)


def sized(numbers, actions=100_000, time_limit=None, agent=SAC()):  # noqa: B008
    spec = EnvSpec(Real(numbers), Real(1, -1, 1))
    return agent.for_run(spec, actions, time_limit).resolve(spec, 4)


@given(st.integers(1, 400), st.integers(1000, 10**7), st.integers(1, 3000))
def test_a_slightly_different_task_gets_slightly_different_sizes(numbers, actions, limit):
    one, other = sized(numbers, actions, limit), sized(numbers + 1, int(1.05 * actions), limit + 1)
    assert 0 <= other.critic_hidden[0] - one.critic_hidden[0] <= 32
    assert abs(other.updates_per_step - one.updates_per_step) <= 0.25
    assert 0.5 < other.initial_temperature / one.initial_temperature < 2
    assert 0 <= other.gamma - one.gamma < 0.001 and one.n_step == other.n_step


def test_the_sizes_that_the_manual_gives():
    walker, pendulum = sized(29, 50_000, 500), sized(3, 20_000, 200)
    assert (walker.critic_hidden, walker.updates_per_step, walker.gamma) == ((256, 256), 2, 0.99)
    assert (pendulum.critic_hidden, pendulum.updates_per_step) == ((128, 128), 1)
    assert (pendulum.gamma, sized(3, time_limit=50).gamma, sized(3).gamma) == (0.975, 0.95, 0.99)
    assert sized(29, 10**6).updates_per_step == 0.5
    pixels = EnvSpec(Image((32, 32, 3)), Real(1, -1, 1))
    assert SAC().for_run(pixels, 1000, None).updates_per_step == 0.5
    assert sized(29, agent=SAC(hidden=(8,))).critic_hidden is None
    assert sized(29, 50_000, 50, SAC.classic()).gamma == 0.99


@pytest.mark.parametrize(
    ("agent", "actions", "temperature"),
    [
        (SAC(), 20_000, 0.025),
        (SAC(), 50_000, 0.1),
        (SAC(), 100_000, 1),
        (SAC(), 10**7, 1),
        (SAC(updates_per_step=0.05), 10**6, 0.1),
        (SAC(learning_rate=5e-4), 100_000, 0.1),
        (SAC(initial_temperature=0.3), 10**6, 0.3),
        (SAC(parts=[Cloning(demonstrations="expert.demo")]), 10**6, 0.01),
    ],
)
def test_a_run_with_more_updates_starts_hotter(agent, actions, temperature):
    assert sized(3, actions, agent=agent).initial_temperature == temperature


def test_discrete_actions_alone_start_cool():
    spec = EnvSpec(Real(3), Category(2))
    assert SAC().for_run(spec, 10**6, None).resolve(spec, 4).initial_temperature == 0.01


def test_a_critic_loss_of_ones_own_is_never_passed_over():
    class Absolute(SAC):
        def critic_loss(self, q, target):
            return abs(q - target).sum(0), {}

    assert (sized(3).bins, sized(3, agent=Absolute()).bins) == (101, 0)
    with pytest.raises(MatineeError, match="bins=51 would be ignored"):
        Absolute(bins=51).refuse_idle_settings(EnvSpec(Real(3), Real(1, -1, 1)))


@pytest.mark.parametrize(
    ("action", "rewards"),
    [(Real(1), 1), ((Real(20), Category(2)), 1), ((Real(2), Category(3)), 2), (Category(2), 3)],
)
def test_a_target_is_longer_as_more_of_the_action_is_discrete(action, rewards):
    assert SAC().resolve(EnvSpec(Real(3), action), 4).n_step == rewards

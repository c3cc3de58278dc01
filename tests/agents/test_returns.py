import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from matinee.agents import generalized_advantages, n_step_rewards
from matinee.agents.returns import n_step_bonuses

STEPS = 7


def marks(seed):
    rng = np.random.default_rng(seed)
    reward, value, next_value = rng.normal(size=(3, STEPS)).astype(np.float32)
    valid = rng.random(STEPS) < 0.85
    terminated = rng.random(STEPS) < 0.2
    cut = terminated | (rng.random(STEPS) < 0.2) | ~valid
    return reward, np.float32(0.9 * ~terminated), cut, valid, value, next_value


def test_no_reward_crosses_an_ending():
    reward, discount = np.float32([1, 1, 100]), np.float32([0.9, 0.9, 0.9])
    cut, zeros = np.array([False, True, False]), np.zeros(3, np.float32)
    next_value = np.float32([0, 10, 0])
    result = generalized_advantages(reward, discount, cut, zeros == 0, zeros, next_value, 1.0)
    np.testing.assert_allclose(result, [10, 10, 100], rtol=1e-6)


@given(st.integers(0, 10_000), st.floats(0, 1))
def test_advantages_equal_the_sum_written_out(seed, weight):
    reward, discount, cut, valid, value, next_value = arrays = marks(seed)
    expected = np.zeros(STEPS)
    for start in range(STEPS):
        factor = 1.0
        for t in range(start, STEPS):
            if not valid[t]:
                break
            expected[start] += factor * (reward[t] + discount[t] * next_value[t] - value[t])
            factor *= weight * discount[t] * ~cut[t]
    result = jax.jit(generalized_advantages)(*arrays, weight)
    np.testing.assert_allclose(result, expected, atol=1e-5)


@given(st.integers(0, 10_000), st.integers(1, 4))
def test_n_step_targets_equal_the_recursion(seed, n):
    reward, discount, cut, _, _, next_value = marks(seed)

    def target(t, left):
        later = next_value[t] if cut[t] or left == 1 else target(t + 1, left - 1)
        return reward[t] + discount[t] * later

    total, factor, last = jax.jit(n_step_rewards, static_argnums=3)(reward, discount, cut, n)
    expected = [target(t, n) for t in range(STEPS - n + 1)]
    np.testing.assert_allclose(total + factor * next_value[last], expected, atol=1e-5)


@given(st.integers(0, 10_000), st.integers(2, 4))
def test_a_bonus_is_paid_at_every_row_that_a_target_passes_through(seed, n):
    _, discount, cut, _, bonus, _ = marks(seed)

    def gain(t, left):
        return 0 if cut[t] or left == 1 else discount[t] * (bonus[t + 1] + gain(t + 1, left - 1))

    result = jax.jit(n_step_bonuses, static_argnums=3)(bonus[1:], discount, cut, n)
    np.testing.assert_allclose(result, [gain(t, n) for t in range(STEPS - n + 1)], atol=1e-5)

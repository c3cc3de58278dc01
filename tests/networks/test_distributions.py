import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from matinee.networks.distributions import Hybrid, draw_noise
from matinee.utils import Action, ActionLayout, Argument, Category, EnvSpec, Real


def hybrid(actions, mean=(), log_std=(), logits=(), mask=None, squash=False, arguments=()):
    layout = ActionLayout(EnvSpec(Real(), actions, mask is not None, arguments=arguments))
    arrays = (jnp.asarray(x, jnp.float32) for x in (mean, log_std, logits))
    return Hybrid.masked(*arrays, np.array([] if mask is None else mask, bool), layout, squash)


def test_log_prob_and_entropy_match_scipy():
    logits = np.array([0.1, -1, 2, 0, 0.5, 1, -2, 3, 0.3])
    actions = Real(2), Category([2, 2, 5])
    policy = hybrid(actions, [0.5, -1], [0.2, -0.3], logits)
    normal = stats.norm([0.5, -1], np.exp([0.2, -0.3]))
    branches = [special.log_softmax(part) for part in np.split(logits, [2, 4])]
    action = Action(np.float32([0, 1]), np.array([1, 0, 3]))
    expected = [*normal.logpdf([0, 1]), branches[0][1], branches[1][0], branches[2][3]]
    np.testing.assert_allclose(policy.log_prob(action), expected, rtol=1e-5)
    entropies = [*normal.entropy(), *(stats.entropy(np.exp(part)) for part in branches)]
    np.testing.assert_allclose(policy.entropy(), entropies, rtol=1e-5)
    assert policy.mode().discrete.tolist() == [0, 0, 3]


def test_samples_follow_the_distribution_and_the_mask():
    policy = hybrid((Real(), Category(4)), [2], [np.log(3)], np.log([1, 9, 3, 6]), [1, 0, 1, 1])
    sample = jax.vmap(policy.sample)(draw_noise(policy.layout, jax.random.key(0), (20_000,)))
    assert stats.kstest(sample.continuous[:, 0], stats.norm(2, 3).cdf).pvalue > 1e-3
    shares = np.bincount(sample.discrete[:, 0]) / 20_000
    assert shares[1] == 0
    np.testing.assert_allclose(shares, [0.1, 0, 0.3, 0.6], atol=0.015)


def test_a_saturated_tanh_keeps_its_log_probability():
    def log_prob(mean):
        return -hybrid(Real((), -1, 1), mean, [0], squash=True).sampled_entropy(jnp.zeros(1))[0]

    value, gradient = jax.value_and_grad(log_prob)(jnp.array([10.0]))
    assert value == pytest.approx(17.695, abs=1e-3)
    assert gradient[0] == pytest.approx(2)


def test_only_bounded_dimensions_are_squashed():
    policy = hybrid(Real(2, [-1, -np.inf], 1), [0.5, 0.5], [0, 0], squash=True)
    noise = jnp.ones(2)
    np.testing.assert_allclose(policy.sample(noise).continuous, [np.tanh(1.5), 1.5], rtol=1e-6)
    density = stats.norm.logpdf(1) - np.array([np.log(1 - np.tanh(1.5) ** 2), 0])
    np.testing.assert_allclose(policy.sampled_entropy(noise), -density, rtol=1e-5)


@pytest.mark.parametrize(("mask", "expected"), [((1, 1, 0), 0.693), ((1, 0, 0), 0), ((0, 0, 0), 0)])
def test_masks_leave_entropy_and_gradients_finite(mask, expected):
    def entropy(logits):
        return hybrid(Category(3), logits=logits, mask=mask).entropy()[0]

    assert entropy(jnp.zeros(3)) == pytest.approx(expected, abs=1e-3)
    gradient = np.asarray(jax.grad(entropy)(jnp.array([0.3, 0.0, 1.0])))
    assert np.isfinite(gradient).all()
    assert not gradient[np.equal(mask, 0)].any()


def test_unused_arguments_leave_log_prob_and_entropy():
    actions = {"kind": Category(2), "x": Real()}
    arguments = [Argument("x", "kind", (1,))]
    policy = hybrid(actions, [0], [0], np.log([0.75, 0.25]), arguments=arguments)
    for kind, expected in enumerate([[0, np.log(0.75)], [stats.norm.logpdf(2), np.log(0.25)]]):
        action = Action(np.float32([2]), np.array([kind]))
        np.testing.assert_allclose(policy.log_prob(action), expected, rtol=1e-5)
    assert policy.entropy()[0] == pytest.approx(0.25 * stats.norm.entropy())

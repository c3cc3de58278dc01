import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec

from matinee.utils import RunningStatistics, observation_metrics

update = jax.jit(RunningStatistics.update)
FRESH = RunningStatistics.init(0.0)


def summary(statistics):
    summed_variance = float(statistics.variance) * statistics.count
    return statistics.count, float(statistics.mean), summed_variance, float(statistics.std)


def test_two_updates():
    first = update(FRESH, np.float32([1, 2, 3]))
    assert summary(first) == pytest.approx((3, 2, 2, 0.8165), abs=1e-4)
    assert summary(update(first, np.float32([10]))) == pytest.approx((4, 4, 50, 3.5355), abs=1e-4)


def test_weights_are_repeat_counts():
    weighted = update(FRESH, np.float32([1, 4]), np.float32([2, 1]))
    assert summary(weighted) == pytest.approx((3, 2, 6, 1.4142), abs=1e-4)


def test_zero_weights_change_nothing():
    assert summary(update(FRESH, np.float32([1, 4]), np.zeros(2))) == (0, 0, 0, 1)


def test_without_rescaling_a_constant_has_the_smallest_deviation():
    constant = update(RunningStatistics.init(0.0, rescale=False), np.float32([5, 5]))
    assert constant.normalize(jnp.float32(5.001)) == pytest.approx(1000, rel=1e-3)
    assert constant.normalize(jnp.float32(5.001), 10) == 10
    assert constant.normalize(jnp.int32(6)) == 6


@given(st.integers(0, 1000), st.lists(st.integers(-30, 30), min_size=3, max_size=3))
def test_scale_alone_changes_nothing(seed, powers):
    rng = np.random.default_rng(seed)
    # Zeros come first, as from a sensor that is not yet active, and the values then grow.
    plain = rng.normal(1, 2, (4, 8, 3)) * np.reshape([0, 1, 10, 1], (4, 1, 1))
    values, counted = np.float32(plain * 10.0 ** np.array(powers)), np.arange(8) > 0
    values[:, 0] = 1e38
    statistics = RunningStatistics.init(np.zeros(3))
    for batch in values:
        statistics = update(statistics, batch, counted)
    kept = plain[:, counted]
    expected = (kept - kept.mean((0, 1))) / kept.std((0, 1))
    np.testing.assert_allclose(statistics.normalize(values[:, counted]), expected, atol=1e-4)
    metrics = jax.jit(observation_metrics)(values[1], counted / 7)
    spread = values[1, counted].astype(float).std(0).mean()
    assert metrics["observations_std"] == pytest.approx(spread, rel=1e-4, abs=0)


@given(st.floats(1, 10), st.integers(-30, 30))
def test_rounding_around_a_constant_is_not_magnified(digits, power):
    constant = np.float32(digits * 10.0**power)
    noisy = constant + np.spacing(constant) * np.float32([-2, -1, 0, 0, 0, 1, 2, 0])
    for seen in (noisy, np.full(8, constant)):
        assert np.abs(update(FRESH, seen).normalize(noisy)).max() < 0.07


def test_a_feature_that_was_always_0_is_not_magnified_either():
    assert update(FRESH, np.zeros(8, "f")).normalize(jnp.float32(1e-8)) == pytest.approx(0.01)


def test_a_wrong_shape_does_not_broadcast():
    statistics = RunningStatistics.init({"a": np.zeros(2), "b": np.zeros(3)})
    with pytest.raises(AssertionError):
        statistics.update({"a": jnp.zeros((4, 2)), "b": jnp.zeros((4, 1))})


@given(st.integers(0, 1000), st.floats(-1e3, 1e3), st.floats(0.1, 100))
def test_any_batches_match_numpy(seed, mean, std):
    rng = np.random.default_rng(seed)
    values = rng.normal(mean, std, (3, 4, 5, 2)).astype(np.float32)
    counted = rng.random((3, 4, 5)) < 0.7
    statistics = RunningStatistics.init({"x": np.zeros(2)})
    for batch, weights in zip(values, counted, strict=True):
        statistics = update(statistics, {"x": batch}, weights)
    kept = values[counted].astype(float)
    np.testing.assert_allclose(statistics.mean["x"], kept.mean(0), rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(statistics.std["x"], kept.std(0), rtol=2e-3)


def test_large_and_fixed_features_stay_sound():
    rng, statistics = np.random.default_rng(0), RunningStatistics.init(np.zeros(2))
    for _ in range(1000):
        batch = np.stack([np.full(100, 1800), rng.normal(10_000, 1, 100)], 1).astype(np.float32)
        statistics = update(statistics, batch)
        assert np.min(statistics.variance) >= 0
    assert statistics.normalize(batch, 10)[0, 0] == 0
    assert statistics.std[1] == pytest.approx(1, rel=0.02)
    assert statistics.normalize(np.float32([1801, 10_000]), 10)[0] == 10


def test_devices_share_their_statistics():
    def on_device(batch):
        statistics = FRESH.update(batch, axis="devices")
        return jax.tree.map(lambda x: x[None], statistics)

    mesh, each = Mesh(np.array(jax.devices("cpu")[:2]), "devices"), PartitionSpec("devices")
    run = jax.shard_map(on_device, mesh=mesh, in_specs=each, out_specs=each, check_vma=False)
    both = jax.device_get(jax.jit(run)(np.repeat(np.float32([0, 10]), 100)))
    for device in range(2):
        own = jax.tree.map(lambda x, device=device: x[device], both)
        assert (own.count, own.mean, own.variance) == pytest.approx((200, 5, 25))


@pytest.mark.parametrize("start", [2**24, 2**31 - 1])
def test_the_count_keeps_rising(start):
    statistics = RunningStatistics.init(0.0, count=start)
    for added in range(1, 4):
        statistics = update(statistics, np.float32([3]))
        assert statistics.count == start + added
    assert np.isfinite([statistics.mean, statistics.std]).all()


def test_observation_metrics_of_leaves_of_unequal_width():
    observation = {"vel": np.array([[1, 2], [3, 6]]), "hp": np.array([-10, -20])}
    metrics = observation_metrics(observation, jnp.full(2, 0.5))
    assert metrics == pytest.approx({"observations_mean": 7, "observations_std": 2.6667}, abs=1e-4)

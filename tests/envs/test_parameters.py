import gymnasium
import numpy as np
import pytest
from gym_toys import Tunable, play
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given
from hypothesis import strategies as st

from matinee import MatineeError, make_env
from matinee.envs import Gaussian, MultiRange, Uniform


def wrapped(length):
    """A function that another process can call without importing this module."""
    return lambda: gymnasium.Wrapper(Tunable(length))


def opened(way, makers=None):
    makers = makers or [wrapped(2)] * 2
    if way in ("single", "workers"):
        return make_env(wrapped(2), 2, workers=2 if way == "workers" else None)
    if way == "sync":
        return make_env(VectorWrapper(SyncVectorEnv(makers, autoreset_mode="Disabled")))
    return make_env(lambda: AsyncVectorEnv(makers, autoreset_mode=way))


def levels(lanes, seeds=(3, 4)):
    return np.array([before[:, 0] for before, _ in play(lanes, 6, seeds=list(seeds))])


@pytest.mark.parametrize("way", ["workers", "sync", *AutoresetMode])
def test_every_kind_of_lanes_draws_the_same_for_each_episode(way):
    plain, lanes = opened("single"), opened(way)
    with pytest.raises(MatineeError, match=r"parameter 'levl'\. Did you mean 'level'"):
        lanes.set_parameters({"length": 1, "levl": 1})
    for each in (plain, lanes):
        each.set_parameters({"level": Uniform(low=1, high=2)})
    seen = levels(lanes)
    np.testing.assert_array_equal(seen, levels(plain))
    np.testing.assert_array_equal(seen[::2], seen[1::2])
    assert len(np.unique(seen)) == 6 and ((seen >= 1) & (seen <= 2)).all()
    np.testing.assert_array_equal(levels(lanes, (4, 3)), seen[:, ::-1])
    lanes.close()


@pytest.mark.parametrize("way", ["sync", AutoresetMode.SAME_STEP, "bare"])
def test_a_change_waits_for_each_lanes_next_episode(way):
    makers = wrapped(1), wrapped(3)
    lanes = make_env(make_env(SyncVectorEnv(makers))) if way == "bare" else opened(way, makers)
    lanes.reset([0, 1])
    lanes.set_parameters({"level": 5})
    lanes.set_parameters({})
    seen = [lanes.step(np.zeros(2, int)).observation[:, 0].tolist() for _ in range(3)]
    lanes.close()
    assert seen == [[5, 0], [5, 0], [5, 5]]


def test_setting_a_sampler_again_does_not_repeat_its_draws():
    lanes, seen = make_env(env := Tunable(1)), set()
    lanes.reset([0])
    for _ in range(5):
        lanes.set_parameters({"level": Gaussian(mean=0, std=1, seed=-7), "length": 1})
        seen.add(lanes.step(np.zeros(1, int)).observation.item())
    assert len(seen) == 5 and type(env.length) is int


def test_what_cannot_take_parameters_says_so():
    for env in (gymnasium.make_vec("CartPole-v1", 2), VectorWrapper(SyncVectorEnv([Tunable]))):
        with pytest.raises(MatineeError, match="reset one at a time"):
            make_env(env).set_parameters({"gravity": 1})
    with pytest.raises(MatineeError, match="parameters cannot be"):
        make_env(Tunable).set_parameters({"level": float("nan")})


def test_samplers_have_their_distributions():
    generator = np.random.default_rng(0)
    normal = [Gaussian(mean=3, std=2).draw(generator) for _ in range(2000)]
    np.testing.assert_allclose([np.mean(normal), np.std(normal)], [3, 2], atol=0.2)
    ranges = MultiRange(intervals=[(0, 1), (5, 8)])
    assert np.mean([ranges.draw(generator) > 2 for _ in range(2000)]) == pytest.approx(0.75, 0.06)


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 3)), min_size=1), st.integers(0))
def test_a_draw_lies_in_one_of_the_intervals(spans, seed):
    intervals = [(low, low + width) for low, width in spans]
    value = MultiRange(intervals=intervals).draw(np.random.default_rng(seed))
    assert any(low <= value <= high for low, high in intervals)

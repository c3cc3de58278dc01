"""Holding an action for several of the simulator's steps, in every kind of lanes."""

import jax
import numpy as np
import pytest
from gym_toys import Stairs, play
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given, settings
from hypothesis import strategies as st

from matinee import MatineeError, make_env
from matinee.utils import Category, Real


class JaxStairs:
    observation_spec, action_spec = Real(), Category(3)

    def reset(self, key):
        return 0, 0.0

    def step(self, key, height, action):
        height += action + 1
        return height, height * 1.0, height, height >= 7, {"cost": 0.5}


def worked(action, repeat, limit, count, top=7):
    """For each action: the successor, the reward, whether it ended, the discount and the cost."""
    rows, height, age = [], 0, 0
    for _ in range(count):
        heights = []
        while len(heights) < repeat and height < top and age != limit:
            height, age = height + action + 1, age + 1
            heights.append(height)
        ended = height >= top or age == limit
        rows.append((height, sum(heights), ended, height < top, len(heights) / 2))
        height, age = (0, 0) if ended else (height, age)
    return rows


def check(steps, repeat, limit, top=7):
    rows = [(x.next_observation, x.reward, x.ended, x.discount, x.info["cost"]) for x in steps]
    expected = [worked(lane, repeat, limit, len(steps), top) for lane in range(3)]
    np.testing.assert_array_equal(np.transpose(rows, (2, 0, 1)), expected)
    assert all(x.valid.all() and not x.observation[x.ended].any() for x in steps)


def host_steps(env, repeat, limit, **options):
    lanes = make_env(
        env, 3, action_repeat=repeat, max_episode_steps=limit, info={"cost": ()}, **options
    )
    steps = [step for _, step in play(lanes, 8, lambda _: np.arange(3))]
    lanes.close()
    return steps


@settings(max_examples=30)
@given(
    st.integers(1, 5),
    st.none() | st.integers(1, 6),
    st.integers(1, 12),
    st.sampled_from([None, *AutoresetMode]),
)
def test_each_lane_stops_at_its_own_ending(repeat, limit, top, mode):
    def make():
        return (
            SyncVectorEnv([lambda: Stairs(top)] * 3, autoreset_mode=mode) if mode else Stairs(top)
        )

    check(host_steps(make, repeat, limit), repeat, limit, top)


def test_subprocesses_hold_actions_too():
    check(host_steps(Stairs, 3, 5, workers=2), 3, 5)
    check(host_steps(lambda: AsyncVectorEnv([Stairs] * 3), 3, 5), 3, 5)


@pytest.mark.usefixtures("unoptimized")
def test_jax_lanes_hold_actions_too():
    lanes = make_env(JaxStairs, action_repeat=3, max_episode_steps=5, info={"cost": ()})
    keys, steps = jax.random.split(jax.random.key(0), 3), []
    state, take_step = lanes.reset(keys)[0], jax.jit(lanes.step)
    for _ in range(8):
        state, step = take_step(keys, state, np.arange(3))
        steps.append(jax.device_get(step))
    check(steps, 3, 5)


def test_a_pool_earns_as_much_as_it_does_step_by_step():
    pytest.importorskip("envpool")

    def first_returns(repeat):
        lanes = make_env("envpool:CartPole-v1", 6, action_repeat=repeat)
        steps = [step for _, step in play(lanes, 15)]
        ends = np.argmax([step.ended for step in steps], axis=0)
        return np.cumsum([step.reward for step in steps], axis=0)[ends, range(6)].tolist()

    assert first_returns(3) == first_returns(1) and len(set(first_returns(1))) > 1


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("matinee:Beacon", "action masks"),
        (lambda: VectorWrapper(SyncVectorEnv([Stairs])), "reset single lanes"),
        ("unity:", "Decision Period"),
    ],
)
def test_what_cannot_hold_an_action_is_refused(env, message):
    with pytest.raises(MatineeError, match=message):
        make_env(env, action_repeat=2)

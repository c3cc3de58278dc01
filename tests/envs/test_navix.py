import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_toys import play

from matinee.envs import make_env
from matinee.envs.compiled.navix import make
from matinee.utils import Category, Image, MatineeError

navix = pytest.importorskip("navix")
ROOM, RIGHT, FORWARD, PLAYER = "navix:Navix-Empty-5x5-v0", 1, 2, 10


def along_the_wall(key, observation, mask):
    """East, and at the corner south, which reaches the goal in five steps."""
    is_in_corner = (observation[1, 3, 0] == PLAYER) & (observation[1, 3, 2] == 0)
    return jnp.where(is_in_corner, RIGHT, FORWARD)


def test_an_episode_is_that_of_navix_and_its_goal_outranks_the_limit():
    lanes = make_env(ROOM, env_args={"max_steps": 5})
    first, step = play(lanes, along_the_wall, 6, 1)
    env = navix.make("Navix-Empty-5x5-v0", max_steps=5)
    timestep, advance = jax.jit(env.reset)(jax.random.key(0)), jax.jit(env.step)
    np.testing.assert_array_equal(first[0], timestep.observation)
    for t in range(5):
        timestep = advance(timestep, along_the_wall(None, timestep.observation, None))
        np.testing.assert_array_equal(step.next_observation[t, 0], timestep.observation)
        assert (step.reward[t, 0], step.ended[t, 0]) == (timestep.reward, timestep.is_done())
    assert (step.reward[4, 0], step.discount[4, 0], step.scalars["goal_reach"][4, 0]) == (1, 0, 1)
    np.testing.assert_array_equal(step.observation[4], first)
    assert step.valid.all() and not step.scalars["goal_reach"][5, 0]

    state, *_ = jax.jit(lanes.reset)(jax.random.split(jax.random.key(0), 1))
    picture = jax.jit(lambda key: navix.observations.rgb(env.reset(key).state))(jax.random.key(0))
    np.testing.assert_array_equal(lanes.render(state)[::4, ::4], picture)


def test_the_limit_truncates_and_the_setting_replaces_it():
    lanes = make_env(navix.make("Navix-Empty-5x5-v0", max_steps=2), max_episode_steps=3)
    _, step = play(lanes, along_the_wall, 6, 1)
    assert step.ended[:, 0].tolist() == [False, False, True] * 2 and step.discount.all()


def test_an_event_is_remembered_until_its_episode_ends():
    env = make("Navix-Empty-5x5-v0")
    state, advance, hits = env.reset(jax.random.key(0))[0], jax.jit(env.step), []
    for action in FORWARD, FORWARD, FORWARD, RIGHT, RIGHT:
        state, *_, info = advance(jax.random.key(0), state, action)
        hits.append(bool(info["grid_hit"]))
    assert hits == [False, False, True, True, True]


def test_views_are_chosen_by_name():
    def spec(view):
        return make_env(ROOM, env_args={"observation_fn": view}).spec.observation

    assert spec("symbolic_first_person") == Category([11, 6, 4], (7, 7, 3), dtype="uint8")
    assert spec("rgb") == Image((40, 40, 3))
    with pytest.raises(MatineeError, match="Unknown observation_fn 'set_radius'"):
        spec("set_radius")


def test_mistakes_are_named():
    with pytest.raises(MatineeError, match="Did you mean 'Navix-FourRooms-v0'"):
        make_env("navix:Navix-FourRooms")
    with pytest.raises(MatineeError, match="max_step"):
        make_env(ROOM, env_args={"max_step": 1})

import jax
import numpy as np
import pytest

from matinee import MatineeError
from matinee.agents import PPO, Policy
from matinee.utils import Category, EnvSpec, Real

OBSERVATION = {"x": [0.5, 1]}


def make(**settings):
    observations = {"x": Real(2), "secret": Real()}
    actions = Category(3, start=5, dtype="int64"), Real(2, 0, 5, "float64")
    spec = EnvSpec(observations, actions, masked=True, privileged=("secret",))
    init = jax.jit(PPO(hidden=(4,), **settings).resolve(spec, 1).init_model, static_argnums=0)
    return Policy(init(spec, jax.random.key(0)))


@pytest.fixture(scope="module")
def policy():
    return make()


def test_the_action_has_the_environments_form_and_needs_no_privileged_leaf(policy):
    choice, push = policy(OBSERVATION, mask=[0, 0, 1])
    assert (choice, choice.dtype, push.dtype, push.shape) == (7, np.int64, np.float64, (2,))
    assert policy(OBSERVATION | {"action_mask": np.array([0, 1, 0])})[0] == 6


def test_it_is_deterministic_unless_given_a_key(policy):
    def push(key):
        return tuple(policy(OBSERVATION, [1, 1, 1], key)[1])

    assert len({push(None), push(None), push(jax.random.key(0)), push(jax.random.key(1))}) == 3
    assert push(jax.random.PRNGKey(1)) == push(jax.random.key(1))
    for key in (0, np.random.default_rng(0), jax.random.split(jax.random.key(0))):
        with pytest.raises(MatineeError, match=r"like jax\.random\.key"):
            push(key)


@pytest.mark.parametrize(
    ("observation", "mask", "cause"),
    [
        (OBSERVATION, [0, 0, 0], "forbids every option"),  # P12
        (OBSERVATION, None, "trained with action masks"),
        (OBSERVATION, [1, 1], "2 entries"),
        ({"x": [0.5, 1, 2]}, [1, 1, 1], "observation/x has the shape"),
        ({"x": [np.nan, 1]}, [1, 1, 1], "The observation/x is not finite"),
        ({"y": 1}, [1, 1, 1], "lacks the keys"),
    ],
)
def test_bad_input_is_named(policy, observation, mask, cause):
    with pytest.raises(MatineeError, match=cause):
        policy(observation, mask)


def test_memory_is_carried_through_step():
    policy = make(memory="gru", memory_size=4)
    with pytest.raises(MatineeError, match=r"policy\.step"):
        policy(OBSERVATION, [1, 1, 1])
    first, memory = policy.step(OBSERVATION, None, [1, 1, 1])
    second, _ = policy.step(OBSERVATION, memory, [1, 1, 1])
    assert memory.shape == (4,) and not np.array_equal(first[1], second[1])

"""Each unusual or bad thing that an environment may return, by each way of passing one."""

from decimal import Decimal
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tree
from gym_toys import Counter, Returning, play
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from hypothesis import given
from hypothesis import strategies as st

from matinee import MatineeError, make_env
from matinee.envs.lanes import describe_fault, faults

BOX, ONE = (spaces.Box(-9, 9, (2,)), np.zeros(2, np.float32)), (spaces.Box(0, 9, (1,)), [0.0])
CATEGORY = spaces.Discrete(3, start=1), 1
CATEGORIES = spaces.MultiDiscrete([2, 5]), np.zeros(2, int)
NESTED = spaces.Dict(a=BOX[0], b=spaces.Tuple([CATEGORY[0]])), {"a": BOX[1], "b": (1,)}
IMAGE = spaces.Box(0, 255, (5, 5, 1), np.uint8), np.zeros((5, 5, 1), np.uint8)


class Tensor:
    """As a tensor of PyTorch's that carries a gradient."""

    def __init__(self, value):
        self.value = value

    def __array__(self, *_, **__):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad.")

    def detach(self):
        return self

    def cpu(self):
        return np.asarray(self.value)


# The space with its usual value, what comes instead, and a field of the step with its value.
TAKEN = [
    (ONE, {"observation": 2.0}, "next_observation", [2]),
    (ONE, {"observation": [[2.0]]}, "next_observation", [2]),
    (BOX, {"observation": (1, 2)}, "next_observation", [1, 2]),
    (BOX, {"observation": np.float32([[1], [2]])}, "next_observation", [1, 2]),
    (BOX, {"observation": np.array([1, 2.0], object)}, "next_observation", [1, 2]),
    (BOX, {"observation": np.array([1, 2], jnp.bfloat16)}, "next_observation", [1, 2]),
    (BOX, {"observation": Tensor([1, 2])}, "next_observation", [1, 2]),
    *((CATEGORY, {"observation": x}, "next_observation", 3) for x in ([3], np.array([[3]]), 3.0)),
    (CATEGORIES, {"observation": [1.0, 4.0]}, "next_observation", [1, 4]),
    (NESTED, {"observation": {"a": [[1, 2]], "b": [[2]]}}, "next_observation", [1, 2, 2]),
    (IMAGE, {"observation": np.full((5, 5), 255)}, "next_observation", [255] * 25),
    (IMAGE, {"observation": np.full((5, 5, 1), 127.5)}, "next_observation", [127] * 25),
    *(
        (BOX, {"reward": x}, "reward", 2)
        for x in (2, [2.0], np.full((1, 1), 2), np.float16(2), Decimal(2), Tensor(2.0))
    ),
    *((BOX, {"terminated": x}, "discount", 0) for x in (1, 1.0, 2, np.array([True]))),
    *((BOX, {"terminated": x}, "ended", False) for x in (0, None, [False])),
    (BOX, {"truncated": {}}, "ended", False),
    (BOX, {"truncated": 1}, "ended", True),
    (BOX, {"info": None}, "ended", False),
    (BOX, {"mask": np.array([[0.0, 2.0]])}, "next_mask", [False, True]),
    # Nothing depends on what a termination observes.
    (BOX, {"observation": None, "terminated": True}, "next_observation", [0, 0]),
    (CATEGORY, {"observation": 4, "terminated": True}, "discount", 0),
]
REFUSED = [
    (BOX, {"observation": 1.0}, r"observation has the shape \(\), but \(2,\)"),
    (BOX, {"observation": np.zeros(3)}, r"observation has the shape \(3,\), but \(2,\)"),
    (BOX, {"observation": None, "truncated": True}, "observation should be real numbers, not None"),
    (BOX, {"observation": ["1", "2"]}, r"observation should be real numbers, not .*\['1', '2'\]"),
    (BOX, {"observation": np.array([1j, 1])}, "observation should be real numbers, not .*complex"),
    *(
        (CATEGORY, {"observation": x}, rf"observation should .* categories 1 to 3, not {shown}\.")
        for x, shown in [(0, 0), (4, 4), (1.5, 1.5), (np.nan, "nan"), (2**32 + 1, 4294967297)]
    ),
    (CATEGORIES, {"observation": np.array([2, 2])}, r"0 to \[1 4\], not \[2 2\]"),
    (NESTED, {"observation": {"a": BOX[1], "b": (7,)}}, "observation/b/0 .* 1 to 3, not 7"),
    (NESTED, {"observation": {"a": BOX[1]}}, r"lacks the keys \['b'\]"),
    *(
        (IMAGE, {"observation": np.full((5, 5, 1), x)}, f"0 to 255 of a uint8 image, .* from {x}")
        for x in (0.5, 300, -1, np.nan)
    ),
    (BOX, {"reward": None}, "reward should be one real number, not None"),
    (BOX, {"reward": "1"}, "reward should be one real number, not the str '1'"),
    (BOX, {"reward": 1j}, "reward should be one real number, not the complex 1j"),
    (BOX, {"reward": np.ones(2)}, r"reward has the shape \(2,\), but it should be one number"),
    (BOX, {"terminated": np.nan}, "terminated should be true or false, not the float nan"),
    (BOX, {"terminated": 0.5}, "terminated should be true or false, not the float 0.5"),
    (BOX, {"terminated": "False"}, "terminated should be one real number, not the str 'False'"),
    (BOX, {"truncated": {"lives": 1}}, "truncated should be one real number, not a dict"),
    (BOX, {"info": "text"}, "info should be a dict, not the str 'text'"),
    (BOX, {"result": (BOX[1], 0.0, False, {})}, "terminated, truncated, info.* old gym"),
    (BOX, {"mask": np.array([np.nan, 1])}, r"action_mask should be true .* not \[nan 1\]"),
    (BOX, {"mask": [0, -1e9]}, r"action_mask should be true .* not \[0 -1000000000\]"),
    (BOX, {"mask": np.array(["", "yes"])}, "action_mask should be real numbers"),
    (BOX, {"mask": np.array([1j, 1])}, "action_mask should be real numbers"),
]


class Native(VectorEnv):
    """A vector environment of a user's own, which batches in plain lists and casts nothing."""

    num_envs = 1

    def __init__(self, make):
        self.env = make()
        self.single_observation_space = self.env.observation_space
        self.single_action_space = self.env.action_space

    def batch(self, value):
        if isinstance(value, dict):
            return {"a": [value["a"]], **{key: ([value[key][0]],) for key in value.keys() - {"a"}}}
        return None if value is None else [value]

    def action_masks(self):
        return [self.env.action_masks()]

    def reset(self, *, seed=None, options=None):
        return self.batch(self.env.reset()[0]), {}

    def step(self, actions):
        observation, *rest, info = self.env.step(actions[0])
        return self.batch(observation), *([x] for x in rest), info


def spawned(make, **options):
    return AsyncVectorEnv([make] * 2, context="spawn", **options)


# Each takes a function that makes one environment, and gives the arguments of `make_env`.
WAYS = {
    "function": lambda make: (make, {"num_envs": 2}),
    "instance": lambda make: (gymnasium.Wrapper(make()), {}),
    "sync": lambda make: (SyncVectorEnv([make] * 2), {}),
    "wrapped": lambda make: (VectorWrapper(SyncVectorEnv([make] * 2)), {}),
    "same step": lambda make: (
        VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode="SameStep")),
        {},
    ),
    "workers": lambda make: (make, {"workers": 1}),
    "async": lambda make: (partial(spawned, make, shared_memory=False), {}),
    "shared memory": lambda make: (partial(spawned, make), {}),
    "native": lambda make: (Native(make), {}),
}
IN_PROCESS = list(WAYS)[:5]


def second_step(way, space, odd):
    env, options = WAYS[way](partial(Returning, *space, **odd))
    lanes = make_env(env, **options)
    try:
        return play(lanes, 2)[1][1]
    finally:
        lanes.close()


def assert_taken(way, space, odd, field, expected):
    step = second_step(way, space, odd)
    assert step.valid.all() and not step.fault.any()
    found = [x[0].ravel() for x in tree.flatten(getattr(step, field))]
    assert np.concatenate(found).tolist() == np.ravel(expected).tolist()


@pytest.mark.parametrize("way", IN_PROCESS)
@pytest.mark.parametrize("case", TAKEN)
def test_unusual_forms_arrive_with_their_values(way, case):
    assert_taken(way, *case)


@pytest.mark.parametrize("way", IN_PROCESS)
@pytest.mark.parametrize("space, odd, message", REFUSED)
def test_a_bad_value_is_named_with_what_was_expected(way, space, odd, message):
    with pytest.raises(MatineeError, match=message):
        second_step(way, space, odd)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["workers", "async", "shared memory"])
def test_the_same_holds_across_processes(way):
    odd = {"observation": 2.0, "reward": [3], "terminated": 0, "truncated": None, "info": None}
    assert_taken(way, ONE, odd, "reward", 3)
    for space, odd, message in [
        (CATEGORY, {"observation": 4}, "categories 1 to 3, not 4"),
        (BOX, {"terminated": np.nan}, "terminated should be true or false"),
        (BOX, {"observation": np.zeros(3)}, r"observation .*\(3,\)"),
    ]:
        with pytest.raises(MatineeError, match=message):
            second_step(way, space, odd)


@pytest.mark.parametrize("space, odd, _", REFUSED)
def test_a_natively_vectorised_environment_is_refused_alike(space, odd, _):
    field = {"mask": "action_mask", "result": "old gym"}.get(name := next(iter(odd)), name)
    with pytest.raises(MatineeError, match=field):
        second_step("native", space, odd)


@given(st.floats(-2, 6) | st.integers(-2, 6) | st.integers(-(2**63), 2**63 - 1))
def test_a_category_arrives_intact_or_not_at_all(value):
    if value in (1, 2, 3):
        assert_taken("function", CATEGORY, {"observation": value}, "observation", value)
    else:
        with pytest.raises(MatineeError, match="categories 1 to 3"):
            second_step("function", CATEGORY, {"observation": value})


@pytest.mark.parametrize("way", [*IN_PROCESS, "native"])
def test_a_first_observation_is_checked_too(way):
    with pytest.raises(MatineeError, match="categories 1 to 3, not 4"):
        second_step(way, (CATEGORY[0], 4), {})


class Unseeded(Counter):
    def reset(self):
        return super().reset()


@pytest.mark.parametrize("way", IN_PROCESS)
def test_a_reset_without_a_seed_is_named(way):
    with pytest.raises(MatineeError, match="`reset` must take a seed"):
        make_env(WAYS[way](Unseeded)[0])


@pytest.mark.parametrize("way", ["function", "sync", "wrapped"])
def test_one_object_cannot_serve_several_lanes(way):
    shared = Counter()
    env, options = WAYS[way](lambda: gymnasium.Wrapper(shared))
    with pytest.raises(MatineeError, match="the same environment object"):
        make_env(env, **options)


def test_lanes_may_differ_only_in_the_bounds_of_what_they_observe():
    def lanes(*differing):
        made = iter(differing)
        return make_env(lambda: Returning(next(made), [0]), 2)

    assert lanes(spaces.Box(0, 1), spaces.Box(0, 2)).num_envs == 2
    with pytest.raises(MatineeError, match=r"same spaces, but the observation .*sizes=3"):
        lanes(spaces.Discrete(2), spaces.Discrete(3))


OLD_SPACE = type("Box", (), {"__module__": "gym.spaces.box"})()


@pytest.mark.parametrize(
    "env, message",
    [
        (type("Task", (gymnasium.Env,), {}), "Task has no observation_space"),
        (type("Task", (Counter,), {"action_space": None}), "Task has no action_space"),
        (type("Task", (Counter,), {"action_space": OLD_SPACE}), "Box of the old gym package"),
        (type("Task", (), {"__module__": "gym.core"}), "environment of the old gym package"),
        (type("Task", (), {"observation_space": BOX[0]}), "neither a gymnasium.Env"),
    ],
)
def test_what_an_environment_lacks_is_named(env, message):
    with pytest.raises(MatineeError, match=message):
        make_env(env)


class Traced:
    """A JAX environment whose every step returns the values in `odd`."""

    action_spec = spaces.Discrete(2)

    def __init__(self, space, usual, **odd):
        self.observation_spec, self.usual, self.odd = space, usual, odd

    def action_masks(self, steps):
        return self.odd.get("mask", [1, 1]) if steps is STEPPED else [1, 1]

    def reset(self, key):
        return 0, self.usual

    def step(self, key, state, action):
        usual = {"observation": self.usual, "reward": 0.0, "terminated": False}
        info = self.odd.get("info", {"truncated": self.odd.get("truncated", False)})
        return STEPPED, *(self.odd.get(name, value) for name, value in usual.items()), info


STEPPED = np.int32(1)


def jax_step(space, odd):
    lanes = make_env(Traced(*space, **odd))
    keys = jax.random.split(jax.random.key(0), 1)

    def step():
        return lanes.step_within_episode(keys, lanes.reset(keys)[0], jnp.zeros(1, int))[1]

    return lanes.spec, jax.jit(step)()


@pytest.mark.parametrize(
    "space, odd, phrase",
    [
        (CATEGORY, {"observation": [[3.0]], "reward": [1], "terminated": None, "info": None}, ""),
        (CATEGORY, {"observation": 4, "terminated": True}, ""),
        (CATEGORY, {"observation": 4}, "the observation is outside its categories 1 to 3"),
        (NESTED, {"observation": {"a": BOX[1], "b": (1.5,)}}, "observation/b/0 is outside"),
        (IMAGE, {"observation": np.full((5, 5), 0.5)}, "0 to 255 of a uint8 image"),
        (IMAGE, {"observation": np.full((5, 5), 300)}, "0 to 255 of a uint8 image"),
        (BOX, {"terminated": np.nan}, "terminated is neither true nor false"),
        (BOX, {"mask": [np.nan, 1]}, "action_mask is negative or NaN"),
    ],
)
def test_in_jax_a_value_that_does_not_fit_is_a_fault(space, odd, phrase):
    spec, step = jax_step(space, odd)
    assert step.valid[0] == (not phrase) == (step.fault[0] == 0)
    if phrase:
        assert phrase in describe_fault(spec, faults(spec)[step.fault[0]])
    else:
        assert step.next_observation[0] == 3


@pytest.mark.parametrize(
    "space, odd, message",
    [case for case in REFUSED if any(x in case[2] for x in ("real number", "shape", "lacks"))],
)
def test_in_jax_a_wrong_form_is_refused_when_the_environment_is_made(space, odd, message):
    with pytest.raises(MatineeError, match=message):
        make_env(Traced(*space, **odd))

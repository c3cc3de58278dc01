import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.sharding import PartitionSpec
from jax_toys import Constant, Counter, Everything, NanOnce, always, play

from matinee.envs import JaxEnv, make_env
from matinee.envs.lanes import EMPTY_MASK, faults
from matinee.utils import Category, MatineeError, Real

KEYS = jax.random.split(jax.random.key(0), 4)


def custom(**members):
    """A `Counter` with some members replaced. Functions take no `self`."""
    methods = {name: staticmethod(x) for name, x in members.items() if callable(x)}
    env = type("Custom", (Counter,), members | methods)
    return env(**{n: members[n] for n in ("action_spec", "max_episode_steps") if n in members})


@pytest.mark.parametrize(("ending", "discount"), [("truncated", 1), ("terminated", 0), ("both", 0)])
def test_only_termination_removes_the_bootstrap(ending, discount):
    assert isinstance(Constant(ending), JaxEnv)
    _, step = play(make_env(Constant(ending)), always(0), 2)
    assert step.ended.all() and step.valid.all() and (step.discount == discount).all()
    assert not step.scalars


@pytest.mark.parametrize("limit", [None, 2, 5])
def test_a_limit_keeps_the_last_observation_and_then_shows_the_first(limit):
    first, step = play(make_env(Counter(), max_episode_steps=limit), always(0), 10, 1)
    counts = np.arange(10) % (limit := limit or 3) + 1
    assert first == 0 and step.discount.all() and step.mask.shape == (10, 1, 0)
    np.testing.assert_array_equal(step.next_observation[:, 0], counts)
    np.testing.assert_array_equal(step.observation[:, 0], counts % limit)
    np.testing.assert_array_equal(step.ended[:, 0], counts == limit)
    assert (step.scalars["count"][step.ended] == limit).all()


def test_starts_are_fresh_and_independent_of_the_step_s_draws():
    def step(key, state, action):
        draws = jax.vmap(jax.random.uniform)(jax.random.split(key, 3))
        return state, 0.0, 0.0, True, dict(enumerate([jax.random.uniform(key), *draws]))

    env = custom(reset=lambda key: ((), jax.random.uniform(key)), step=step)
    _, result = play(make_env(env), always(0), 50)
    starts = set(result.observation.ravel())
    assert len(starts) == 100
    assert starts.isdisjoint(np.ravel(list(result.scalars.values())))


stoppable = make_env(custom(step=lambda key, n, stop: (n + 1, n + 1, stop, stop, {})))


@jax.jit
def follow(stops):
    state, *_ = stoppable.reset(KEYS)
    return jax.lax.scan(lambda state, stop: stoppable.step(KEYS, state, stop), state, stops)[1]


@hypothesis.given(st.lists(st.booleans(), min_size=32, max_size=32))
def test_lanes_end_independently_as_in_a_plain_loop(stops):
    stops = np.int32(stops).reshape(8, 4)
    step = jax.device_get(follow(stops))
    for lane in range(4):
        count = 0
        for t, stop in enumerate(stops[:, lane]):
            count += 1
            assert step.next_observation[t, lane] == count
            assert step.ended[t, lane] == (stop or count == 3)
            assert step.discount[t, lane] == 1 - stop
            count *= not (stop or count == 3)
            assert step.observation[t, lane] == count


def test_types_settle_and_the_state_is_plain_arrays():
    def reset(key):
        return {"a": 0, "b": 0, "key": key, "none": None, "empty": jnp.zeros((0, 3))}, 0

    def step(key, state, action):
        # "b" turns into a float only once "a" has.
        after = {**state, "a": state["a"] + 0.25, "b": state["a"]}
        after["key"] = jax.random.split(state["key"])[0]
        return after, after["b"], jnp.int8(1), 0.0, {}

    lanes = make_env(custom(reset=reset, step=step))
    state, *_ = jax.jit(lanes.reset)(KEYS)
    after, _ = jax.jit(lanes.step)(KEYS, state, jnp.zeros(4, int))
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, state)
    for leaf in jax.tree.leaves(state):
        assert np.asarray(leaf).size and len(leaf) == 4 and not leaf.weak_type
    assert play(lanes, always(0), 3, 1)[1].next_observation[:, 0].tolist() == [0, 0.25, 0.5]


def test_restart_carries_state_over_and_may_widen_it():
    env = custom(max_episode_steps=1, restart=lambda key, n: (n / 2, n / 2))
    assert play(make_env(env), always(0), 3, 1)[1].observation[:, 0].tolist() == [0.5, 0.75, 0.875]


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (NanOnce("reward"), "reward"),
        (NanOnce("observation", ends=False), "observation/sensor"),
        (NanOnce("reward", ends=False, value=-np.inf), "reward"),
    ],
)
def test_a_non_finite_step_is_named_dropped_and_reset(env, name):
    lanes = make_env(env)
    _, step = play(lanes, always(0), 12, 1)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(step))
    assert [faults(lanes.spec)[code] for code in step.fault[:, 0]] == [""] * 6 + [name] + [""] * 5
    assert np.flatnonzero(~step.valid).tolist() == [6]
    assert np.flatnonzero(step.ended).tolist() == [4, 6, 11]


def test_a_non_finite_start_is_reported_by_the_step_from_it():
    lanes = make_env(custom(reset=lambda key: (0, jnp.nan)))
    first, step = play(lanes, always(0), 2)
    assert np.isfinite(first).all() and np.isfinite(step.observation).all()
    assert (step.fault == faults(lanes.spec).index("observation")).all() and step.ended.all()
    assert np.isnan(step.scalars["count"]).all()


def allowed(count):
    return jnp.arange(2) == count % 2


MASK_SOURCES = {
    "another name": {
        "observation_spec": {"n": Real(), "legal_action_mask": Category(2, (2,))},
        "reset": lambda key: (0, {"n": 0, "legal_action_mask": allowed(0)}),
        "step": lambda k, n, a: (n + 1, {"n": n, "legal_action_mask": allowed(n + 1)}, 0, 0, {}),
    },
    "method": {"action_masks": allowed},
    "info": {
        "reset": lambda key: (0, 0, {"action_mask": allowed(0)}),
        "step": lambda key, n, a: (n + 1, n + 1, 0, False, {"action_mask": allowed(n + 1)}),
    },
    "observation": {
        "observation_spec": spaces.Dict(n=spaces.Discrete(4), action_mask=spaces.MultiBinary(2)),
        "action_spec": spaces.Discrete(2),
        "reset": lambda key: (0, {"n": 0, "action_mask": allowed(0)}),
        "step": lambda key, n, a: (n + 1, {"n": n + 1, "action_mask": allowed(n + 1)}, 0, 0, {}),
    },
}


@pytest.mark.parametrize("source", MASK_SOURCES)
def test_masks_follow_the_observations(source):
    lanes = make_env(custom(**MASK_SOURCES[source]))
    assert lanes.spec.masked and len(jax.tree.leaves(lanes.spec.observation)) == 1
    _, step = play(lanes, always(0), 3, 1)
    assert step.mask[:, 0].tolist() == [[False, True], [True, False], [True, False]]
    assert step.next_mask[2, 0].tolist() == [False, True]


@pytest.mark.parametrize(("empty_at", "expected"), [(0, [1] * 3), (2, [0, 1, 0]), (3, [0] * 3)])
def test_an_empty_branch_is_a_fault_unless_the_episode_is_over(empty_at, expected):
    env = custom(
        action_spec=Category([2, 3]),
        action_masks=lambda n: (jnp.ones(2), jnp.full(3, n != empty_at)),
    )
    _, step = play(make_env(env), always(np.zeros(2, int)), 3, 1)
    assert step.fault[:, 0].tolist() == [EMPTY_MASK * x for x in expected]


def test_declarations_come_from_the_environment_unless_overridden():
    lanes = make_env(Everything)
    assert lanes.spec.privileged == ("secret",) and lanes.spec.arguments[0].options == (0, 1)
    plain = make_env(Everything, privileged=(), arguments={}).spec
    assert plain.privileged == plain.arguments == ()

    def policy(key, observation, mask):
        return {"gear": 1, "kind": mask[2:].argmax(), "push": jnp.zeros(2)}

    _, step = play(lanes, policy, 12)
    assert step.valid.all() and not step.scalars["illegal"].any() and not step.mask.all()
    assert step.observation["image"].dtype == np.uint8
    assert step.observation["mode"].dtype == np.int32


def test_actions_arrive_in_their_declared_type_and_only_scalars_are_kept():
    def step(key, n, action):
        assert action.dtype == np.int8
        return n, 0, 0, True, {"terms": {"speed": 2}, "vector": jnp.ones(2), "text": "", "key": key}

    env = custom(action_spec=spaces.MultiBinary(2), step=step)
    assert play(make_env(env), always(np.ones(2, int)), 1, 1)[1].scalars == {"terms/speed": 2}


def test_resets_run_only_when_a_lane_ends_under_vmap_and_shard_map():
    resets = []

    def restart(key, state):
        jax.debug.callback(lambda: resets.append(1))
        return 0, 0

    lanes = make_env(custom(restart=restart))

    def run(keys, limit_starts):
        state = {**lanes.reset(keys)[0], "steps": limit_starts}
        return lanes.step(keys, state, jnp.zeros(2, int), "seed")[1].observation

    mesh = jax.sharding.Mesh(jax.devices()[:1], "device")
    lanes_axis = PartitionSpec(None, "device")
    mapped = jax.vmap(run, axis_name="seed")
    sharded = jax.jit(
        jax.shard_map(mapped, mesh=mesh, in_specs=lanes_axis, out_specs=lanes_axis, check_vma=False)
    )
    assert sharded(KEYS.reshape(2, 2), np.int32([[0, 0], [0, 0]])).tolist() == [[1, 1], [1, 1]]
    jax.effects_barrier()
    assert not resets
    assert sharded(KEYS.reshape(2, 2), np.int32([[0, 0], [0, 2]])).tolist() == [[1, 1], [1, 0]]
    jax.effects_barrier()
    assert resets


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"reset": lambda key: 0}, r"reset must return \(state, observation\)"),
        ({"reset": lambda key: (0, jnp.zeros(2))}, r"shape \(2,\), but it should be one"),
        ({"reset": lambda key: ("text", 0)}, "state must hold only"),
        ({"step": lambda *_: (0, 0, 0, False)}, "step must return"),
        ({"step": lambda *_: (0, 0, 0, False, 3)}, "info should be a dict, not the int 3"),
        ({"step": lambda *_: (0, 0, jnp.ones(2), False, {})}, r"reward has the shape \(2,\)"),
        ({"step": lambda *_: (0, 0, 0, "no", {})}, "terminated should be one real number"),
        ({"step": lambda *_: (jnp.ones(2), 0, 0, 0, {})}, r"int32\[\] after reset but float32\[2"),
        ({"step": lambda *_: ({"n": 0}, 0, 0, 0, {})}, "keep its structure"),
        ({"step": lambda k, n, a: (n, 1 if a else 0, 0, 0, {})}, "step cannot be compiled"),
        ({"step": lambda *_: (0, 0, 0, 0, {"action_mask": [1, 1]})}, "Only one of reset and step"),
        ({"restart": lambda key, n: ((n, n), 0)}, "keep its structure"),
        ({"action_masks": lambda n: jnp.ones(3)}, "3 entries"),
        ({"observation_spec": {"a": Real()}}, "should be a dict"),
        ({"max_episode_steps": 0}, "max_episode_steps cannot be 0"),
    ],
)
def test_a_broken_environment_is_refused_when_it_is_made(members, message):
    with pytest.raises(MatineeError, match=message):
        make_env(custom(**members))


def test_render_gets_the_first_lane_and_is_checked():
    state = {"arrays": [np.int32([7, 8])], "steps": np.int32([0, 0])}
    picture = make_env(custom(render=lambda n: np.full((2, 2, 3), n, np.uint8))).render(state)
    assert (picture == 7).all()
    with pytest.raises(MatineeError, match=r"needs render\(state\)"):
        make_env(Counter()).render(state)
    with pytest.raises(MatineeError, match="not float64"):
        make_env(custom(render=lambda n: np.zeros((2, 2, 3)))).render(state)

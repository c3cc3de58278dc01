"""Scale alone never matters, and what is of ordinary size stays exactly as it is."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export_policies import open_file
from loops import Loop

import matinee
from matinee.agents import PPO, SAC, Policy
from matinee.agents.magnitudes import Magnitude
from matinee.agents.reward_scale import RewardScale
from matinee.utils import Block, Category, Entities, EnvSpec, Image, Real

pytestmark = pytest.mark.usefixtures("unoptimized")
KEY = jax.random.key(0)


@jax.jit
def take_in(scale, reward):
    return scale.after(Block(*[None] * 12)._replace(reward=reward, valid=reward != 7), None)


def unit(*blocks):
    scale = RewardScale.init()
    for rewards in blocks:
        scale = take_in(scale, np.resize(np.float32(rewards), 100))
    return float(scale.unit)


def test_ordinary_rewards_have_the_unit_1():
    crumbs, crash = [1e-20] * 99 + [0.02], [1] * 99 + [-1000]
    assert {unit(x) for x in ([0], [1], [-16], [0, 100], crumbs, crash)} == {1}
    assert unit([1e-20], [0.5], [1e-20]) == 1


@pytest.mark.parametrize("size", [1e-30, 1e-9, 1e-4, 1e4, 1e9, 1e30])
def test_extreme_rewards_are_their_own_unit(size):
    assert unit([0], [0, size, -size, 7], [size]) == pytest.approx(size, rel=1e-5, abs=0)


def test_the_unit_has_no_jump():
    units = np.log([unit([size]) for size in np.logspace(-5, 5, 201)])
    assert np.diff(units).min() >= 0 and np.diff(units).max() < 2.01 * np.log(10) / 20


def gain(leaf, *largest):
    magnitude = Magnitude.init(leaf)
    for value in largest:
        rows = np.stack([np.full(leaf.shape, x, leaf.dtype) for x in (0, value, 255)])
        magnitude = magnitude.after(leaf, rows, np.array([True, True, False]), None)
    return np.unique(magnitude.gain).item()


def test_small_codes_are_enlarged_and_pictures_are_not():
    grid = Image((7, 7, 3))
    assert gain(grid, 0, 8) == gain(grid, 8, 10) == pytest.approx(32)
    assert gain(grid, 0) == gain(grid, 255) == gain(grid, 40) == gain(grid, 3, 200) == 1


@pytest.mark.parametrize("leaf", [Entities((2, 3)), Image((2, 3, 5, 5), "float32", True)])
def test_a_gain_stays_while_it_will_do(leaf):
    assert gain(leaf, 0.5) == gain(leaf, -10) == gain(leaf, 10, 50) == 1
    assert gain(leaf, 2.0**-30, 2.0**-27) == pytest.approx(2.0**30, rel=1e-5)
    assert gain(leaf, 2.0**-30, 2.0**70) == pytest.approx(2.0**-70, rel=1e-5, abs=0)


def test_the_policy_sees_the_same_at_any_scale():
    leaves = {"list": Entities((3, 2)), "depth": Image((2, 2), "float32"), "state": Real(2)}
    spec, random = EnvSpec(leaves, Category(2)), np.random.default_rng(0)
    agent = PPO(hidden=(), encoder={"list": {"builtin": "attention", "width": 4}}).resolve(spec, 1)
    observation = {name: random.uniform(-1, 1, (32, *x.shape)) for name, x in leaves.items()}
    observation["list"][:, 2] = 0

    @jax.jit
    def encode(observation):
        fresh = agent.init_model(spec, KEY)
        models = fresh, fresh.observe(observation, jnp.ones(32, bool))
        return [model.features(observation, jnp.zeros((32, 0)))[0].encoded for model in models]

    expected = encode(jax.tree.map(np.float32, observation))[1]
    for scale in (2.0**-80, 2.0**-30, 2.0**70):
        before, after = encode({k: np.float32(scale * x) for k, x in observation.items()})
        assert np.isfinite(before).all()
        np.testing.assert_allclose(after, expected, atol=1e-3)


@dataclass(frozen=True)
class Cue:
    """Pays 1 for the option that the observation's sign names."""

    observation_spec, action_spec, max_episode_steps = Real(), Category(2), 4

    def reset(self, key):
        cue = jax.random.normal(key)
        return cue, cue

    def step(self, key, cue, action):
        return *self.reset(key), action == (cue > 0), False, {}


@pytest.mark.parametrize(
    "agent",
    [
        PPO(rollout=16, epochs=2, minibatches=1, memory="gru", memory_size=2, sequence=4),
        SAC(rollout=8, batch=16, warmup=0, capacity=256),
    ],
    ids=["ppo", "sac"],
)
def test_an_agent_learns_the_same_from_rewards_of_any_scale(agent):
    loop = Loop(dataclasses.replace(agent, hidden=(4,)), Cue())

    @jax.jit
    def train(scale):
        def iterate(carry, key):
            lanes, block = loop.collect(*carry, key)
            block = block._replace(reward=block.reward * scale)
            state, metrics = loop.agent.learn(carry[0], block, key)
            return (state, lanes), metrics["value"]

        (state, _), values = jax.lax.scan(iterate, loop.start(KEY), jax.random.split(KEY, 4))
        return jax.flatten_util.ravel_pytree(state.model.params)[0], values

    weights, values = train(1.0)
    for scale in (1e-9, 1e9, 1e25):
        scaled_weights, scaled_values = train(scale)
        np.testing.assert_allclose(scaled_weights, weights, atol=1e-4)
        np.testing.assert_allclose(scaled_values / scale, values, atol=1e-3)


@pytest.mark.parametrize("unity", [False, True])
def test_gains_units_stacks_and_many_leaves_are_exported(unity, tmp_path):
    picture = Image((3, 4, 2) if unity else (2, 3, 4, 2))
    leaves = (picture, Entities((3, 2), 0.01 * unity), *[Real(1)] * 9)
    spec, random = EnvSpec(leaves, {"continuous": Real(2, -1, 1)}), np.random.default_rng(0)
    sizes = [9, 1e3, *np.logspace(-20, 20, 9)]
    observation = tuple(
        (size * random.random((16, *leaf.shape))).astype(leaf.dtype)
        for leaf, size in zip(leaves, sizes, strict=True)
    )
    agent = PPO(hidden=(4,)).resolve(spec, 1)
    model = jax.jit(lambda: agent.init_model(spec, KEY).observe(observation, jnp.ones(16, bool)))()
    assert model.gains["0"] == pytest.approx(32)
    policy = Policy(model)
    form = {"unity": True, "engine": "barracuda"} if unity else {}
    path = matinee.to_onnx(policy, tmp_path / "policy.onnx", **form)  # which checks it too
    if not unity:
        found = open_file(path)({f"observation/{i}": x for i, x in enumerate(observation)})
        expected = jax.jit(policy.act)(observation, np.zeros((16, 0), bool), np.zeros((16, 0)))[0]
        np.testing.assert_allclose(found["action/continuous"], expected["continuous"], atol=1e-6)

"""What both agents learn, and what they must never be shown."""

import dataclasses
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax_toys import Counter
from loops import Loop

from matinee.agents import PPO, SAC
from matinee.networks import ImpalaEncoder
from matinee.utils import Category, Image, Real


class Endings:
    """One step and reward 1. The observation says if it is truncated, terminated or both."""

    observation_spec, action_spec = Category(3), Category(1)

    def reset(self, key):
        kind = jax.random.randint(key, (), 0, 3)
        return kind, kind

    def step(self, key, kind, action):
        return kind, kind, 1.0, kind > 0, {"truncated": kind != 1}


class TwoLegal:
    """Two of ten options are legal, the first of them pays, and so does a push near 1."""

    observation_spec: ClassVar = {"vel": Real(2), "hp": Real(), "id": Category(10, shape=(1,))}
    action_spec: ClassVar = {"option": Category(10), "push": Real(2, [0, -0.1], [5, 0.1])}
    max_episode_steps = 4

    def reset(self, key):
        first = jax.random.randint(key, (), 0, 10)
        return first, {"vel": jnp.array([3.0, -3.0]), "hp": 9.0, "id": first[None]}

    def action_masks(self, first):
        return (jnp.arange(10) - first) % 10 < 2

    def step(self, key, first, action):
        reward = (action["option"] == first) - 0.2 * (action["push"][0] - 1) ** 2
        return *self.reset(key), reward, False, {}


def all_legal(blocks):
    return np.take_along_axis(blocks.mask, blocks.action.discrete, axis=-1).all()


@pytest.mark.parametrize(
    ("agent", "iterations"),
    [
        (PPO(rollout=8, epochs=4, minibatches=1, normalize_returns=False, learning_rate=0.01), 600),
        (SAC(batch=16, warmup=0, capacity=256, tau=0.2, learning_rate=0.01), 600),
    ],
    ids=["ppo", "sac"],
)
def test_only_termination_removes_the_bootstrap(agent, iterations):
    state = Loop(dataclasses.replace(agent, gamma=0.9, hidden=()), Endings()).run(iterations)[0]
    model = state.model
    (features,) = model.features(jnp.arange(3), jnp.zeros((3, 0)), sides=("critic",))
    is_ppo = isinstance(agent, PPO)
    value = (
        model.value(features)
        if is_ppo
        else model.q(features, jnp.zeros((3, 0)), jnp.ones((3, 1)))[0]
    )
    np.testing.assert_allclose(value * state.reward_unit, [10, 1, 1], atol=0.15)


@pytest.fixture(scope="module")
def ppo_run():
    return Loop(PPO(hidden=(16,), rollout=32, minibatches=2, learning_rate=0.01), TwoLegal()).run(
        40
    )


@pytest.fixture(scope="module")
def sac_run():
    sizes = {"hidden": (32,), "rollout": 1, "batch": 32, "warmup": 4000, "capacity": 2000}
    agent = SAC(gamma=0.5, learning_rate=0.005, **sizes)
    return Loop(agent, TwoLegal()).run(2000)


@pytest.mark.parametrize("run", ["ppo_run", "sac_run"])
def test_hybrid_actions_are_learned_and_always_legal(run, request):
    _, blocks, _ = request.getfixturevalue(run)
    assert all_legal(blocks)
    assert blocks.reward[:1].mean() < 0.3
    assert blocks.reward[-len(blocks.reward) // 20 :].mean() > 0.8


@pytest.mark.parametrize("run", ["ppo_run", "sac_run"])
def test_observation_metrics_of_scalar_and_vector_leaves(run, request):
    state, _, metrics = request.getfixturevalue(run)
    # The id is uniform on 0 to 9, and the other three elements are constant.
    assert metrics["observations_mean"][-20:].mean() == pytest.approx((15 + 4.5) / 4, abs=0.05)
    assert metrics["observations_std"][-20:].mean() == pytest.approx(2.87 / 4, abs=0.05)
    assert set(state.model.statistics.mean) == {"vel", "hp"}  # P20: none for the category


def test_warm_up_is_uniform_on_the_policys_scale(sac_run):
    stored = sac_run[1].action.continuous
    assert np.abs(stored).max() <= 1
    quartiles = np.quantile(stored[:1000], [0.25, 0.5, 0.75])
    np.testing.assert_allclose(quartiles, [-0.5, 0, 0.5], atol=0.04)


def test_temperatures_level_off_at_reachable_targets(sac_run):
    metrics = sac_run[2]
    temperature = metrics["discrete_temperature"]
    assert temperature[-200:].mean() == pytest.approx(temperature[-400:-200].mean(), rel=0.25)
    target = 2 * SAC.continuous_entropy + SAC.discrete_entropy * np.log(2)
    assert metrics["entropy"][-200:].mean() == pytest.approx(target, abs=0.15)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WatchedPPO(PPO):
    def policy_loss(self, log_ratio, advantage, progress):
        loss, metrics = super().policy_loss(log_ratio, advantage, progress)
        return loss, metrics | {"drifted": (jnp.abs(log_ratio) > 1e-4).any(-1)}


class Rising(TwoLegal):
    def restart(self, key, state):
        return self.step(key, state, {"option": 0, "push": jnp.zeros(2)})[:2]

    def reset(self, key):
        first, observation = super().reset(key)
        return (first, 0.0), observation

    def action_masks(self, state):
        return super().action_masks(state[0])

    def step(self, key, state, action):
        first, observation = super().reset(key)
        return (first, state[1] + 1), observation | {"hp": state[1] + 1}, 1.0, False, {}


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_the_ratio_is_one_while_the_weights_stand_still(memory):
    class Sharp(WatchedPPO):
        def init_model(self, spec, key):
            model = super().init_model(spec, key)
            head = jax.tree.map(lambda x: 100 * x, model.params["actor_head"])
            return model.with_params({"actor_head": head})

    sizes = {"hidden": (8,), "rollout": 10, "minibatches": 3, "sequence": 3, "memory_size": 8}
    with jax.default_matmul_precision("highest"):
        state, _, metrics = Loop(Sharp(learning_rate=0, memory=memory, **sizes), Rising()).run(5)
    assert state.model.statistics.mean["hp"] > 20
    assert not metrics["drifted"].any()


def test_the_kl_stop_ends_a_phase():
    agent = PPO(hidden=(), rollout=16, epochs=50, minibatches=1, learning_rate=0.05, target_kl=0.01)
    assert 2 <= Loop(agent, TwoLegal()).run(1)[0].updates < 10


class Stale(PPO):
    """As if an earlier policy had collected the rows."""

    def learn(self, state, block, *rest):
        return super().learn(
            state, block._replace(extras={"log_prob": block.extras["log_prob"] - 1}), *rest
        )


def test_the_rate_falls_after_a_large_move_but_not_for_a_divergence_that_was_there_before():
    sizes = {"hidden": (), "rollout": 16, "epochs": 8, "minibatches": 1, "steer_kl": 0.002}
    metrics = Loop(PPO(learning_rate=0.05, **sizes), TwoLegal()).run(12)[2]
    rates, changes = metrics["learning_rate"], np.sqrt(0.002 / metrics["kl"]).clip(1 / 1.5, 1.2)
    np.testing.assert_allclose(rates[1:], np.minimum(rates * changes, 0.05)[:-1], rtol=1e-3)
    assert rates[0] == pytest.approx(0.05) and rates.min() < 0.025
    metrics = Loop(Stale(learning_rate=1e-6, **sizes), TwoLegal()).run(3)[2]
    assert metrics["kl"].min() > 0.5 and metrics["learning_rate"] == pytest.approx(1e-6)


def test_a_huber_critic_with_an_optimiser_of_its_own_and_fractional_updates():
    class HuberSAC(SAC):
        def critic_loss(self, q, target):
            error = q - target
            return optax.huber_loss(error).sum(0), {"large_errors": (abs(error) > 1).mean(0)}

    optimizer = optax.adamw(optax.cosine_decay_schedule(0.01, 100))
    sizes = {"hidden": (4,), "critic_hidden": (6,), "batch": 8, "capacity": 64, "warmup": 10}
    loop = Loop(HuberSAC(optimizer=optimizer, rollout=1, updates_per_step=0.1, **sizes), Counter())
    state, blocks, metrics = loop.run(25)
    assert state.updates == 9
    assert 0 < metrics["large_errors"].max() <= 1
    assert state.model.params["critic_head_1"]["Dense_0"]["kernel"].shape[0] == 6
    assert state.model.params["actor_head"]["Dense_0"]["kernel"].shape[0] == 4
    # P3: the time limit is a cut with the true successor, and the policy next sees a new start.
    assert blocks.observation[:4, 0, 0].tolist() == [0, 1, 2, 0]
    assert blocks.next_observation[:4, 0, 0].tolist() == [1, 2, 3, 1]
    assert blocks.cut[:4, 0, 0].tolist() == [False, False, True, False]
    assert blocks.discount.all()


def test_a_loop_of_ones_own_under_jit_and_vmap_with_a_traced_setting():
    def final_reward(key, learning_rate):
        loop = Loop(PPO(hidden=(16,), rollout=32, minibatches=2), TwoLegal())
        loop.agent = loop.agent.with_traced({"learning_rate": learning_rate})
        return loop.train(key, 40)[1].reward[-4:].mean()

    keys = jax.random.split(jax.random.key(0), 3)
    rewards = jax.jit(jax.vmap(final_reward))(keys, jnp.array([0.0, 0.01, 0.01]))
    assert rewards[0] < 0.3 < 0.8 < rewards[1:].min()


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(4)(x))
        return nn.Dropout(0.5, deterministic=not train)(x)


class Pictures(Counter):
    observation_spec: ClassVar = {"image": Image((6, 6, 1)), "x": Real(2)}

    def reset(self, key):
        image = jax.random.randint(key, (6, 6, 1), 0, 255)
        return 0, {"image": image, "x": jax.random.normal(key, (2,))}

    def step(self, key, state, action):
        return *self.reset(key), action, False, {}


@pytest.mark.parametrize(
    "agent",
    [
        PPO(rollout=4, minibatches=1, share_encoder=False),
        SAC(batch=4, warmup=0, capacity=16, precision="bfloat16"),
    ],
    ids=["ppo, separate", "sac, shared, bfloat16"],
)
def test_encoders_with_dropout_and_batch_norm_train(agent):
    encoder = {
        "x": Noisy(),
        "image": ImpalaEncoder(width=4, channels=(2,), blocks=1, batch_norm=True),
    }
    state, _, metrics = Loop(
        dataclasses.replace(agent, encoder=encoder, hidden=()), Pictures()
    ).run(3)
    assert all(np.isfinite(x).all() and x.dtype == np.float32 for x in metrics.values())
    assert all(x.dtype == np.float32 for x in jax.tree.leaves(state.model.params))
    means = [
        x for path, x in jax.tree.leaves_with_path(state.model.collections) if "mean" in str(path)
    ]
    assert len(means) == (3 if agent.share_encoder else 6)
    assert all(x.any() for x in means)


def test_separate_encoders_start_from_independent_weights():
    loop = Loop(PPO(encoder={"x": Noisy()}, share_encoder=False), Pictures())
    params = jax.jit(loop.start)(jax.random.key(0))[0].model.params
    sides = (jax.tree.leaves(params[f"{side}_encoder"]) for side in ("actor", "critic"))
    kernels = [(a, b) for a, b in zip(*sides, strict=True) if a.ndim > 1]
    assert kernels and not any(np.allclose(a, b) for a, b in kernels)

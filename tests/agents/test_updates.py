"""Single updates, against values worked out by other means."""

import dataclasses
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec
from jax_toys import Counter, Everything
from loops import Loop

from matinee.agents import PPO, SAC, Agent
from matinee.agents.agent import Loss
from matinee.agents.ppo.values import block_values
from matinee.agents.sac.expectation import expected_prediction
from matinee.networks import MLP
from matinee.networks.distributions import draw_noise, one_hot
from matinee.utils import Argument, Category, EnvSpec, Image, Real, RunningStatistics
from matinee.utils.specs import without, zeros
from matinee.utils.trees import take

pytestmark = pytest.mark.usefixtures("unoptimized")
KEY = jax.random.key(0)


class Plain(Everything):
    """Without the image and the entities, which only cost compilation here."""

    observation_spec = without(Everything.observation_spec, ("image", "others"))


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def test_the_clipped_loss_on_worked_values():
    log_ratio, advantage = np.log([[1.5], [1.5], [0.5], [0.5]]), np.array([2, -2, 2, -2])
    loss, metrics = PPO(clip=0.3, final_clip=0.1).policy_loss(log_ratio, advantage, progress=0.5)
    np.testing.assert_allclose(loss, [-2.4, 3, -1, 1.6], rtol=1e-6)
    assert metrics["clip_fraction"].all()


def test_a_stored_value_keeps_its_meaning_when_the_statistics_move():
    sizes = {"hidden": (), "memory_size": 2, "rollout": 4, "epochs": 1, "minibatches": 1}
    loop = Loop(PPO(memory="gru", **sizes), Counter(), num_envs=1)
    state, block = loop.first_block()
    returns = RunningStatistics.init(0.0).update(jnp.float32([30, 70]))
    later = state.replace(model=dataclasses.replace(state.model, returns=returns))
    metrics = jax.jit(loop.agent.learn)(later, block, KEY)[1]
    assert metrics["value"] == pytest.approx(block.extras["value"].mean(), abs=1e-5)
    # The same weights now stand for 20 times as much, and 50 more.
    row = take((block.observation, block.mask, block.memory), 0)
    stored = jax.jit(loop.agent.act)(later, *row, loop.agent.noise(later, KEY, 1))[1]["value"]
    np.testing.assert_allclose(stored, 20 * block.extras["value"][0] + 50, rtol=1e-5)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_every_successor_is_valued_with_the_memory_that_led_to_it(memory, platform):
    loop = Loop(PPO(hidden=(8,), rollout=40, memory=memory, memory_size=4), Plain(), num_envs=8)
    state, block = loop.first_block()
    model, bootstraps = state.model, block.discount > 0
    assert (block.cut & bootstraps).sum() > 16
    assert not block.memory[block.first].any()

    @jax.jit
    def step_by_step(block):
        def advance(memory, row):
            sides = model.features(row.observation, jnp.where(row.first[:, None], 0, memory))
            memory = jnp.concatenate([side.memory for side in sides], -1)
            successor = model.features(row.next_observation, memory)[1]
            return memory, (model.value(sides[1]), model.value(successor))

        return jax.lax.scan(advance, block.memory[0], block)[1]

    (value, next_value), expected = jax.jit(block_values)(model, block), step_by_step(block)
    np.testing.assert_allclose(value, expected[0], atol=1e-5)
    np.testing.assert_allclose(next_value[bootstraps], expected[1][bootstraps], atol=1e-5)


def test_padding_never_reaches_the_loss():
    # With so many narrow dimensions, the ratio of a row of zeros overflows.
    agent = PPO(hidden=(), rollout=7, minibatches=4, epochs=1, initial_std=0.05)
    _, _, metrics = Loop(agent, Counter(action_spec=Real(56, -1, 1)), num_envs=3).run(1)
    chex.assert_tree_all_finite(metrics)


class Reporting(SAC):
    def critic_loss(self, q, target):
        return super().critic_loss(q, target)[0], {"target": target}


class Choices(Plain):
    action_spec = {"kind": Category(3), "gear": Category(2)}  # noqa: RUF012
    arguments = None

    def step(self, key, state, action):
        return super().step(key, state, action | {"push": jnp.zeros(2)})


def test_the_sac_target_uses_the_next_mask():
    loop = Loop(Reporting(hidden=(8,), rollout=2, n_step=2, capacity=16), Choices(), num_envs=1)
    state, block = loop.first_block()
    only = np.array([[[0, 1, 0, 0, 1]]] * 2, bool)
    block = block._replace(next_mask=only, cut=np.zeros((2, 1), bool), discount=np.ones((2, 1)))
    block = block._replace(
        mask=only, action=block.action._replace(discrete=np.int32([[[1, 2]]] * 2))
    )
    model, gamma = state.model, loop.agent.gamma
    successor = model.features(take(block.next_observation, 1), jnp.zeros((1, 0)))[1]
    q = model.q(successor, jnp.zeros((1, 0)), only[1].astype(float))
    update, observe = jax.jit(loop.agent.update), jax.jit(loop.agent.observe, static_argnums=2)
    # The mean of the critics, until an episode has terminated; from then on the lower one.
    for discount, successor_q in [(1, q.mean()), (0, q.min()), (1, q.min())]:
        seen = observe(state, block._replace(discount=discount * block.discount), None)
        state = state.replace(has_terminated=seen.has_terminated)
        expected = block.reward[0, 0] + gamma * block.reward[1, 0] + gamma**2 * successor_q
        assert update(state, block, KEY)[1]["target"] == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_sac_target_stops_before_an_option_that_the_policy_avoids(memory):
    sizes = {"hidden": (8,), "memory_size": 4, "burn_in": 0, "sequence": 1, "capacity": 16}
    agent = Reporting(rollout=3, n_step=3, gamma=0.5, initial_temperature=1e-9, **sizes)
    loop = Loop(dataclasses.replace(agent, memory=memory), Choices(), num_envs=1)
    state, block = loop.first_block()
    # Every value is 0, and everywhere the logits are these.
    blank = jax.tree.map(np.zeros_like, state.model.params)
    head = jax.tree.map(
        lambda x: np.float32([5, 3, 0, -0.9, -1.1]) if x.ndim == 1 else x, blank["actor_head"]
    )
    model = state.model.with_params(blank | {"actor_head": head})
    model = model.with_params({"log_temperature": state.model.params["log_temperature"]})
    state, update = loop.agent.adopt(state, model), jax.jit(loop.agent.update)
    block = block._replace(
        reward=np.float32([[1], [2], [8]]),
        cut=np.zeros((3, 1), bool),
        discount=np.ones((3, 1)),
        mask=np.ones_like(block.mask),
    )
    assert model.layout.branches == (2, 3)
    for options, expected in [
        ([(1, 2), (0, 0), (0, 1)], 1 + 2 / 2 + 8 / 4),
        ([(0, 0), (0, 1), (0, 2)], 1 + 2 / 2),
        ([(0, 0), (1, 0), (0, 0)], 1),
    ]:
        action = block.action._replace(discrete=np.int32(options)[:, None])
        target = update(state, block._replace(action=action), KEY)[1]["target"]
        assert target == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_sac_target_is_the_soft_return(memory):
    sizes = {"hidden": (), "memory_size": 2, "burn_in": 1, "sequence": 1, "capacity": 16}
    agent = Reporting(n_step=3, gamma=0.5, initial_temperature=2.0, memory=memory, **sizes)
    before = int(bool(memory))
    loop = Loop(dataclasses.replace(agent, rollout=before + 3), Choices(), num_envs=1)
    state, block = loop.first_block()
    # Every value is 0, and the policy is uniform over the 2, 3 and then 6 actions that are legal.
    blank = jax.tree.map(np.zeros_like, state.model.params)
    blank["log_temperature"] = state.model.params["log_temperature"]
    state = loop.agent.adopt(state, state.model.with_params(blank))
    masks = [[1, 0, 1, 0, 0]] * (before + 1) + [[1, 1, 1, 0, 0], [1, 0, 1, 1, 1], [1, 1, 1, 1, 1]]
    masks, zero = np.array(masks, bool)[:, None], np.zeros_like(block.reward)
    action = jax.tree.map(np.zeros_like, block.action)
    block = block._replace(mask=masks[:-1], next_mask=masks[1:], action=action, reward=zero)
    terms, update = 2 * np.log([2, 3, 6]) * [1 / 2, 1 / 4, 1 / 8], jax.jit(loop.agent.update)
    for row, ends, counted in [(2, False, 3), (1, False, 2), (1, True, 1), (0, False, 1)]:
        cut = np.arange(len(zero))[:, None] == before + row
        windows = block._replace(cut=cut, discount=np.float32(~(cut & ends)))
        assert update(state, windows, KEY)[1]["target"] == pytest.approx(terms[:counted].sum())
    if not memory:
        plain = dataclasses.replace(loop.agent, n_step_entropy=False)
        windows = block._replace(cut=zero > 0, discount=zero + 1)
        assert jax.jit(plain.update)(state, windows, KEY)[1]["target"] == pytest.approx(terms[-1])


def test_the_expected_q_equals_a_sum_over_all_joint_actions():
    actions = {"kind": Category(3), "other": Category([2, 4]), "x": Real(2, -1, 1)}
    arguments = Argument("x", "kind", (0,), 0), Argument("x", "kind", (1,), 1)
    spec = EnvSpec(Real(3), actions, arguments=arguments)
    model = jax.jit(SAC(hidden=(8,)).resolve(spec, 1).init_model, static_argnums=0)(spec, KEY)
    twin = {f"critic_{part}_1": model.params[f"critic_{part}_0"] for part in ("body", "head")}
    model = model.with_params(twin)
    actor, critic = model.features(jnp.ones((1, 3)), jnp.zeros((1, 0)))
    policy = model.distribution(actor, jnp.zeros((1, 0), bool))
    sample = policy.sample(draw_noise(model.layout, KEY, (1,)))
    joint = one_hot(np.array([*itertools.product(range(3), range(2), range(4))]), (3, 2, 4))
    q = jax.vmap(lambda options: model.q(critic, sample.continuous, options[None])[0, 0])(joint)

    def by_enumeration(logits):
        return jnp.exp(joint @ policy.replace(logits=logits).log_probabilities[0]) @ q

    def by_passes(logits):
        head, changed = model.network.critic_head_kind, policy.replace(logits=logits)
        return head.mean(expected_prediction(model, critic, changed, sample, head.lowest))[0]

    logits = jax.random.normal(KEY, (1, 9))
    ours, theirs = (jax.jit(jax.value_and_grad(f))(logits) for f in (by_passes, by_enumeration))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)
    # The third kind uses neither argument, so the critics must not see them.
    both = [model.q(critic, jnp.full((1, 2), x), joint[-1:]) for x in (-1.0, 1.0)]
    np.testing.assert_array_equal(*both)


def test_four_forms_of_one_picture_are_encoded_alike():
    pixels = np.random.default_rng(0).integers(256, size=(1, 60, 60, 3), dtype=np.uint8)
    encoded = []
    for scaled, first in itertools.product([False, True], repeat=2):
        picture = np.float32(pixels / 255) if scaled else pixels
        picture = np.moveaxis(picture, -1, 1) if first else picture
        spec = EnvSpec(Image(picture.shape[1:], picture.dtype, first), Category(2))

        @jax.jit
        def encode(picture, spec=spec):
            model = (
                PPO(encoder="simple", encoder_width=4, hidden=())
                .resolve(spec, 1)
                .init_model(spec, KEY)
            )
            model = model.observe(picture, jnp.ones(1))
            return model.features(picture, jnp.zeros((1, 0)))[0].encoded

        encoded.append(encode(picture))
    np.testing.assert_allclose(encoded, [encoded[0]] * 4, atol=1e-5)


@pytest.mark.parametrize(
    ("encoder", "widths"),
    [
        ("fully_connected", (2 + 5, 2 + 5 + 5 + 3)),
        ({"1": "fully_connected"}, (2 + 128, 2 + 128 + 5 + 3)),
        ({"1/state": MLP((7,))}, (2 + 128, 2 + 128 + 128 + 7)),
    ],
)
def test_an_encoder_serves_the_privileged_leaves_under_its_path(encoder, widths):
    picture = Image((4, 4, 1))
    observation = (Real(2), picture), {"map": picture, "state": Real(3)}
    spec = EnvSpec(observation, Category(2), privileged=("1",))

    def encode():
        model = PPO(encoder=encoder, encoder_width=5).resolve(spec, 1).init_model(spec, KEY)
        return model.features(zeros(spec.observation, 1), jnp.zeros((1, 0)))

    assert tuple(side.encoded.shape[1] for side in jax.eval_shape(encode)) == widths


def test_bfloat16_does_not_round_the_memory():
    @jax.jit
    def step():
        agent = PPO(hidden=(), memory="gru", memory_size=4, precision="bfloat16")
        spec = EnvSpec(Real(1), Category(2))
        model = agent.resolve(spec, 1).init_model(spec, KEY)
        # Both memories are 1 in bfloat16.
        return model.features(jnp.zeros((2, 1)), jnp.ones((2, 8)).at[1].add(2**-10))[0].memory

    first, second = np.asarray(step())
    assert (second > first).all()


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_an_update_on_four_devices_equals_that_on_one(name):
    # Plain gradient descent, because Adam would hide a gradient of the wrong size.
    common = {"hidden": (8,), "optimizer": optax.sgd(0.01)}
    if name == "ppo":
        loop = Loop(PPO(rollout=8, epochs=2, minibatches=4, **common), Plain(), num_envs=8)
    else:
        loop = Loop(SAC(rollout=3, n_step=3, capacity=32, **common), Plain(), num_envs=8)
    state, block = loop.first_block()
    state = state.replace(replay=None)
    # Unequal numbers of valid rows on the devices.
    valid = np.arange(block.valid.size).reshape(block.valid.shape) != 0
    block = block._replace(valid=valid, cut=block.cut | ~valid)
    update = loop.agent.learn if name == "ppo" else loop.agent.update

    def on_devices(state, block):
        after, metrics = update(state, block, KEY, 0.0, "devices")
        return after, metrics if name == "ppo" else jax.lax.psum(metrics, "devices")

    whole, lanes = PartitionSpec(), PartitionSpec(None, "devices")
    mesh = Mesh(np.array(jax.devices("cpu")[:4]), "devices")
    sharded = jax.shard_map(
        on_devices, mesh=mesh, in_specs=(whole, lanes), out_specs=whole, check_vma=False
    )
    four, one = jax.jit(sharded)(state, block), jax.jit(update)(state, block, KEY)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), four, one)
    moved = jax.tree.map(lambda a, b: np.abs(a - b).max(), one[0].model.params, state.model.params)
    assert max(jax.tree.leaves(moved)) > 1e-3


def test_small_and_large_arrays_take_the_steps_of_plain_adam():
    agent = Agent(hidden=(128, 128), learning_rate=0.01, schedule="constant", max_grad_norm=0.5)
    spec = EnvSpec(Real((3,)), Category(2))
    state = jax.jit(lambda: agent.init(spec, KEY, 1))()
    reference = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.01))

    def loss(params):
        return optax.tree.sum(jax.tree.map(lambda x: jnp.sin(x + 1), params))

    @jax.jit
    def step(state, params, moments):
        state, _ = agent.descend(state, lambda m: Loss(loss(m.params), {}), jnp.ones(1), 0, None)
        changes, moments = reference.update(jax.grad(loss)(params), moments)
        return state, optax.apply_updates(params, changes), moments

    both = state, state.model.params, reference.init(state.model.params)
    state, params, _ = step(*step(*step(*both)))
    chex.assert_trees_all_close(state.model.params, params, atol=1e-5)
    assert (128, 128) in [x.shape for x in jax.tree.leaves(state.optimizer)]

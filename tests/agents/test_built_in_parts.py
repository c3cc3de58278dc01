"""Each built-in part's mathematics, against NumPy or worked values."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import part_toys
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, PartitionSpec
from jax_toys import Constant, Everything
from loops import Loop
from part_toys import Line, on_host
from scipy.special import expit, log_softmax

from matinee import MatineeError
from matinee.agents import (
    GAIL,
    PPO,
    RND,
    SAC,
    Cloning,
    Curiosity,
    Hindsight,
    Part,
    RandomShift,
    Stream,
    Transitions,
    Weights,
)
from matinee.agents.built_in.catalogue import BUILT_IN
from matinee.agents.built_in.goal_functions import goal_function
from matinee.agents.state import State
from matinee.envs.tasks import BitFlip
from matinee.training import task_of
from matinee.utils import Category, EnvSpec, Image, Real
from matinee.utils.settings import hints

KEY = jax.random.key(0)
SPEC = EnvSpec(Real((3,)), {"gear": Category(3), "push": Real((2,), -1, 1)})
GOALS = EnvSpec(dict.fromkeys(("achieved_goal", "desired_goal"), Line.goal_spec), Real((1,), -1, 1))
SMALL = {"hidden": (4,), "normalize_observations": False}


@pytest.fixture(scope="module")
def model():
    return on_host(lambda: PPO(**SMALL).resolve(SPEC, 1).init_model(SPEC, KEY))


def prepared(part, spec=SPEC, agent=None, **task):
    return part.prepare(part_toys.task(spec, **task), agent or PPO())


def linear(weights, x):
    return x @ weights["kernel"] + weights["bias"]


def swish_layer(weights, x):
    x = linear(weights["Dense_0"], x)
    return x * expit(x)


def taken(rows):
    return np.concatenate(
        [rows.action.continuous.clip(-1, 1), np.eye(3)[rows.action.discrete[..., 0]]], -1
    )


def test_rnd_pays_the_error_on_the_successor_over_its_mean(model):
    part, rows = RND(hidden=(4,), strength=2, reward_limit=3), part_toys.rows(model, 5, 2)

    def run():
        own = part.learn(part.init(model, KEY), model, rows, KEY, None)[0]
        loss = part.loss(own, model, rows, (), KEY, 0.0).value
        return own, loss, part.transform(own, model, rows, KEY).streams["rnd"]

    own, loss, reward = on_host(run)
    seen = (rows.next_observation - rows.observation.mean((0, 1))) / rows.observation.std((0, 1))
    learned, fixed = (
        swish_layer(x["params"]["MLP_0"], seen) for x in (own.params, own.statistics["fixed"])
    )
    error = np.square(learned - fixed).sum(-1)
    np.testing.assert_allclose(loss, error, rtol=1e-4)
    np.testing.assert_allclose(reward, np.minimum(error / error.mean(), 1.5), rtol=1e-4)
    assert reward.max() == 1.5


class Echo(RND):
    def error(self, own, model, rows):
        return rows.reward


def test_a_bonus_does_not_vanish_after_the_large_errors_of_an_untrained_network(model):
    part, rows = Echo(**SMALL), part_toys.rows(model, 3, 2)

    def run():
        own = Weights(statistics=part.first_statistics(model))
        for error in 1e4, 1.0, 1.0, 1.0:
            latest = rows._replace(reward=jnp.full((3, 2), error))
            own = part.learn(own, model, latest, KEY, None)[0]
        return part.transform(own, model, latest, KEY).streams[part.name]

    np.testing.assert_allclose(on_host(run), 0.1, rtol=1e-4)


def test_curiosity_pays_the_forward_error_and_also_learns_the_inverse_model(model):
    part, rows = Curiosity(normalize_rewards=False, **SMALL), part_toys.rows(model, 6)

    def run():
        own = part.init(model, KEY)
        loss = part.loss(own, model, rows, (), KEY, 0.0).value
        return own, loss, part.transform(own, model, rows, KEY).streams["curiosity"]

    own, loss, reward = on_host(run)
    weights, action = own.params["params"], taken(rows)
    now, then = (
        swish_layer(weights["body"]["MLP_0"], x) for x in (rows.observation, rows.next_observation)
    )
    predicted, guess = (
        linear(weights[f"Dense_{n}"], swish_layer(weights[f"MLP_{n}"], np.hstack([now, other])))
        for n, other in enumerate((action, then))
    )
    forward = np.square(predicted - then).sum(-1) / 2
    inverse = np.square(guess - action)[:, :2].sum(-1)
    inverse -= (action[:, 2:] * log_softmax(guess[:, 2:], -1)).sum(-1)
    np.testing.assert_allclose(reward, forward, rtol=1e-4)
    np.testing.assert_allclose(loss, 2 * forward + 8 * inverse, rtol=1e-4)


class Endless(Part):
    def streams(self):
        return {"endless": Stream(gamma=0.5, episodic=False), "usual": Stream(gamma=0.5)}

    def transform(self, own, model, rows, key):
        return rows.with_stream("endless", rows.reward).with_stream("usual", rows.reward)


def test_a_stream_that_is_not_episodic_bootstraps_at_a_termination():
    sizes = {"rollout": 2, "epochs": 1, "minibatches": 1, "normalize_returns": False}
    loop = Loop(PPO(parts=[Endless()], **sizes, **SMALL), Constant("terminated"), num_envs=1)
    state, block = loop.first_block()
    metrics = on_host(loop.agent.learn, state, block, KEY)[1]
    for name, gamma in ("endless", 0.5), ("usual", 0):
        value = metrics[f"{name}/value"]
        assert metrics[f"{name}/value_loss"] == pytest.approx(
            (1 + gamma * value - value) ** 2, 1e-4
        )

    def discounts():
        batch = Transitions(block.with_stream("a", block.reward), 1, 0, None)
        return [batch.returns(0.5, "a", episodic)[1].max() for episodic in (False, True)]

    assert on_host(discounts) == [0.5, 0]
    assert not RND().streams()["rnd"].episodic


def test_gail_has_the_discriminators_loss_and_each_form_of_reward(model):
    shown, rows = part_toys.episodes(SPEC, [1]), part_toys.rows(model, 5)
    part = prepared(GAIL(demonstrations="x", **SMALL), shown=shown)
    forms = [replace(part, reward=x) for x in ("positive", "neutral", "negative")]
    # The expert's one step as the policy's too, so that every blend of the two is that step.
    same = jax.tree.map(lambda x: x[0], part.expert.sample(KEY, 1))

    def run():
        own = part.init(model, KEY)
        own = own._replace(params=jax.tree.map(lambda x: 3 * x, own.params))
        rewards = [x.transform(own, model, rows, KEY).streams["gail"] for x in forms]
        return own, rewards, *(part.loss(own, model, x, (), KEY, 0.0) for x in (rows, same))

    own, rewards, loss, at_expert = on_host(run)
    weights = own.params["layers"]["params"]

    def estimate(step):
        return expit(linear(weights["Dense_0"], swish_layer(weights["MLP_0"], step))[..., 0])

    gear = np.eye(3)[shown.action["gear"][0]]
    step = np.hstack([shown.observation[0], shown.action["push"][0], gear, 1])  # which terminates
    ours = estimate(np.hstack([rows.observation, taken(rows), np.zeros((5, 1))]))
    expected = -np.log1p(-ours), np.log(ours) - np.log1p(-ours), np.log(ours)
    np.testing.assert_allclose(rewards, expected, atol=1e-5)
    entropy = -np.log(estimate(step)) - np.log1p(-ours)
    np.testing.assert_allclose(loss.value - loss.metrics["gradient_penalty"], entropy, rtol=1e-4)
    slope = (estimate(step + 1e-6 * np.eye(9)) - estimate(step)) / 1e-6
    penalty = 10 * (np.linalg.norm(slope) - 1) ** 2
    assert at_expert.metrics["gradient_penalty"] == pytest.approx([penalty], rel=1e-3)


def test_the_bottlenecks_weight_follows_the_excess_of_information_and_stays_positive(model):
    part = prepared(GAIL(demonstrations="x", use_vail=True, gradient_penalty=0, **SMALL))
    rows, optimizer = part_toys.rows(model, 5), part.optimizer()

    def step(scale):
        own = part.init(model, KEY)
        own.params["layers"]["params"]["Dense_0"]["kernel"] *= scale

        def loss(params):
            found = part.loss(own._replace(params=params), model, rows, (), KEY, 0.0)
            return found.value.mean(), found.metrics["kl"].mean()

        gradients, information = jax.grad(loss, has_aux=True)(own.params)
        changes, _ = optimizer.update(gradients, optimizer.init(own.params), own.params)
        return information, optax.apply_updates(own.params, changes)["beta"]

    (little, much), betas = on_host(jax.vmap(step), np.float32([0, 30]))
    assert little == pytest.approx(0, abs=1e-4) and much > 1
    assert betas == pytest.approx([0, 5e-4 * (much - 0.5)], rel=1e-4)


def test_cloning_learns_the_action_alike_on_any_number_of_devices_until_it_has_faded(model):
    shown = part_toys.episodes(SPEC, [8])
    shown.action["gear"][:], shown.action["push"][:] = 2, (0.5, -3)
    part = prepared(Cloning(demonstrations="x", learning_rate=0.05, epochs=60), shown=shown)
    rows = part_toys.rows(model, 1, 4)

    def refine(rows, progress, axis):
        _, after, metrics = part.refine(part.init(model, KEY), model, rows, KEY, progress, axis)
        (actor,) = after.features(shown.observation, np.zeros((8, 0)), sides=("actor",))
        return after.params, after.distribution(actor, shown.mask).mode(), metrics

    alone = jax.jit(lambda progress: refine(rows, progress, None))
    params, action, metrics = alone(0.125)
    np.testing.assert_allclose(action.continuous, [[0.5, -1]] * 8, atol=0.1)
    assert (action.discrete == 2).all() and metrics["learning_rate"] == pytest.approx(0.0375)
    np.testing.assert_equal(jax.device_get(params["critic_body_0"]), model.params["critic_body_0"])
    faded, _, metrics = jax.device_get(alone(0.5))
    np.testing.assert_equal((faded, metrics["loss"]), (model.params, 0))
    shared = jax.shard_map(
        lambda valid: refine(rows._replace(valid=valid), 0.125, "devices")[1].continuous,
        mesh=Mesh(np.array(jax.devices("cpu")[:4]), "devices"),
        in_specs=PartitionSpec(None, "devices"),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    np.testing.assert_allclose(on_host(shared, rows.valid), action.continuous, atol=1e-3)


def test_with_replay_cloning_is_a_fading_term_that_a_temperature_can_outweigh(model):
    shown, rows = part_toys.episodes(SPEC, [1]), part_toys.rows(model, 1, 4)
    shown.action["gear"][:], shown.action["push"][:] = 2, (0.5, -1)
    part = prepared(Cloning(demonstrations="x"), agent=SAC(), shown=shown)

    def run():
        own = part.init(model, KEY)
        (actor,) = model.features(shown.observation, np.zeros((1, 0)), sides=("actor",))
        policy = model.distribution(actor, shown.mask)
        losses = [part.loss(own, model, rows, (), KEY, x).value for x in (0.125, 0.5)]
        refined = part.refine(own, model, rows, KEY, 0.0, None)[1]
        head = jax.tree.map(jnp.zeros_like, model.params["actor_head"])
        head["Dense_0"]["bias"] = jnp.array([0.5, -1, 0, 0, np.log(4)])  # a probability of 2 / 3
        sure = part.loss(own, model.with_params({"actor_head": head}), rows, (), KEY, 0.0).value
        return policy.mean[0], policy.probabilities[0], [*losses, sure], refined.params

    mean, probabilities, losses, params = on_host(run)
    error = np.square(mean - [0.5, -1]).mean() - np.log(probabilities[2] / 0.6)
    np.testing.assert_allclose(losses, [5 * 0.75 * error, 0, 0], rtol=1e-5)
    np.testing.assert_equal(params, model.params)


def test_cloning_with_memory_takes_sequences_from_the_starts_of_episodes(model):
    agent = PPO(memory="gru", sequence=4)
    part = prepared(Cloning(demonstrations="x"), agent=agent)
    rows = on_host(jax.vmap(lambda x: part._batch(model, x, None)[0]), jax.random.split(KEY, 20))
    columns = (x.swapaxes(1, 2).reshape(-1, 4) for x in (rows.reward, rows.valid))
    found = {tuple(steps[valid]) for steps, valid in zip(*columns, strict=True)}
    assert found == {(0, 1, 2), (3, 4, 5, 6), (7,), (8, 9)}


def test_demonstrations_join_replayed_batches_with_their_true_successors(model):
    shown, windows = part_toys.episodes(SPEC), part_toys.rows(model, 2, 400)
    part = prepared(Cloning(demonstrations="x"), agent=SAC())
    mixed = on_host(lambda: part.resample(windows, None, None, KEY))
    np.testing.assert_array_equal(mixed.observation[:, 100:], windows.observation[:, 100:])
    rows = jax.tree.map(lambda x: x[0, :100], mixed)
    steps, successors = rows.reward.astype(int), np.roll(shown.observation, -1, 0)
    successors[[2, 7, 9]] = shown.final_observation
    assert set(steps) == set(range(10)) and rows.valid.all()
    np.testing.assert_array_equal(rows.next_observation, successors[steps])
    np.testing.assert_allclose(rows.action.continuous, shown.action["push"][steps])
    np.testing.assert_array_equal(rows.cut, np.isin(steps, [2, 7, 9]))
    np.testing.assert_array_equal(rows.discount, steps != 2)


def test_a_share_of_less_than_one_window_holds_on_average(model):
    windows = part_toys.rows(model, 2, 1)
    part = prepared(Cloning(demonstrations="x"), agent=SAC())
    draw = jax.vmap(lambda key: part.resample(windows, None, None, key).observation)
    is_shown = (on_host(draw, jax.random.split(KEY, 1000)) != windows.observation).any((1, 2, 3))
    assert is_shown.mean() == pytest.approx(0.25, abs=0.05)


def test_demonstrations_keep_their_goals_even_if_hindsight_is_listed_after_them():
    shown, parts = part_toys.episodes(GOALS), [Cloning(demonstrations="x"), Hindsight(share=1)]
    agent = SAC(parts=parts, batch=8, capacity=4, rollout=4, **SMALL).resolve(GOALS, 1)
    agent = agent.prepare(part_toys.task(GOALS, shown, Line()))
    state = jax.eval_shape(lambda: agent.init(GOALS, KEY, 1))
    replay = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state.replay)
    block = part_toys.rows(state.model, 4, 1)
    block.next_observation["achieved_goal"][:] = block.observation["achieved_goal"][:] = 7
    windows = on_host(lambda x: agent.sample(x.insert(block), KEY), replay)
    goals = windows.observation["desired_goal"][0]
    assert np.isin(goals[:2], shown.observation["desired_goal"]).all() and (goals[2:] == 7).all()


class Zeroing(Part):
    def refine(self, own, model, rows, key, progress, axis):
        return own, model.with_params(jax.tree.map(np.zeros_like, model.params)), {}


def test_freezing_holds_against_parts_and_leaves_their_own_statistics_free():
    agent = PPO(hidden=(4,), parts=[Zeroing()]).resolve(SPEC, 1)
    model = on_host(lambda: agent.init_model(SPEC, KEY))
    model = replace(model, frozen=model.select(["actor_body"]))
    cloning, rnd, rows = prepared(Cloning(demonstrations="x")), RND(), part_toys.rows(model, 2, 1)
    state = State(model, None, 0, parts={"zeroing": Weights()})

    def run():
        cloned = cloning.refine(cloning.init(model, KEY), model, rows, KEY, 0.0, None)[1]
        own = Weights(statistics=rnd.first_statistics(model))
        own = replace(rnd, normalize_rewards=False).learn(own, model, rows, KEY, None)[0]
        zeroed = agent.refine_model(state, rows, KEY, 0.0, None)[0].model
        return (cloned.params, zeroed.params), own.statistics["observations"].mean[""]

    refined, mean = on_host(run)
    for params in refined:
        np.testing.assert_equal(params["actor_body"], model.params["actor_body"])
        assert not np.array_equal(
            *(ravel_pytree(x["actor_head"])[0] for x in (params, model.params))
        )
    np.testing.assert_allclose(mean, rows.observation.mean((0, 1)), rtol=1e-5)


def test_gail_shifts_the_demonstrations_if_the_agents_images_are_shifted():
    shown, network = part_toys.episodes(PICTURE, [1]), PPO().network(PICTURE)
    model = SimpleNamespace(spec=PICTURE, network=network)
    parts = [
        prepared(GAIL(demonstrations="x"), PICTURE, SAC(parts=others), shown=shown)
        for others in ([], [RandomShift()])
    ]
    images = on_host(lambda: [part._expert_rows(model, KEY, 99).observation for part in parts])
    assert [len(np.unique(x, axis=0)) for x in images] == [1, 9]


def test_hindsight_gives_a_later_goal_with_its_reward_and_its_termination():
    sizes = {"rollout": 30, "batch": 2000, "capacity": 120, **SMALL}
    loop = Loop(SAC(parts=[Hindsight()], **sizes), BitFlip(bits=4))
    agent = loop.agent.prepare(task_of(loop.env))
    state, block = loop.first_block()

    def sample():
        replay = jax.tree.map(jnp.asarray, state.replay).insert(block)
        places = replay.draw(KEY, 2000)
        before = replay.read(places)
        return before, agent.parts[0].resample(before, replay, places, KEY), places

    before, after, places = on_host(sample)
    goal, achieved = (
        after.observation["desired_goal"][0],
        after.next_observation["achieved_goal"][0],
    )
    is_reached = (goal == achieved).all(-1)
    np.testing.assert_array_equal(after.next_observation["desired_goal"][0], goal)
    np.testing.assert_array_equal(after.reward[0], is_reached - 1.0)
    np.testing.assert_array_equal(after.discount[0], ~is_reached)
    assert (before.discount == 0).any() and agent.parts[0].horizon == 4
    is_new = (goal != before.observation["desired_goal"][0]).any(-1)
    assert 0.6 < is_new.mean() < 0.8  # some later steps achieved the old goal
    for lane, age, own in zip(*(x[is_new] for x in (*places, goal)), strict=True):
        end = 30 - age + np.append(block.cut[29 - age :, lane], True).argmax()
        later = block.next_observation["achieved_goal"][29 - age : end, lane]
        assert (later == own).all(-1).any()


def test_hindsight_shortens_sacs_targets_unless_their_length_is_given():
    agents = SAC(), SAC(parts=[Hindsight()]), SAC(parts=[Hindsight()], n_step=2)
    spec = replace(GOALS, action=Category(2))
    assert [agent.resolve(spec, 1).n_step for agent in agents] == [3, 1, 2]


def test_hindsight_keeps_a_termination_that_the_goal_does_not_explain_and_widens_statistics():
    part = prepared(Hindsight(share=1), GOALS, env=Line())
    model = on_host(lambda: PPO(hidden=(4,)).resolve(GOALS, 1).init_model(GOALS, KEY))
    rows = part_toys.rows(model, 1, 3)
    # It fell; it reached the old goal; it reaches the new one.
    rows.next_observation["achieved_goal"][0, :, 0], rows.discount[0] = (1, 8, 5), (0, 0, 1)
    rows.observation["desired_goal"][:] = 8
    later = SimpleNamespace(valid=rows.valid[0], next_observation={"achieved_goal": 5.0})
    replay = SimpleNamespace(future=lambda *_: later)

    def run():
        refined = part.refine(Weights(), model, rows, KEY, 0.0, None)[1]
        return part.resample(rows, replay, None, KEY), refined.statistics.mean["desired_goal"]

    after, mean = on_host(run)
    assert (after.reward.tolist(), after.discount.tolist()) == ([[-1, -1, 0]], [[0, 1, 0]])
    assert mean == pytest.approx(rows.observation["achieved_goal"].mean())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_numpy_reward_is_called_once_for_a_batch_and_works_under_vmap(is_compiled):
    shapes = []

    def compute_reward(achieved_goal, desired_goal, info):
        shapes.append(np.asarray(achieved_goal).shape)
        return Line().compute_reward(achieved_goal, desired_goal, info)

    task = part_toys.task(GOALS, None, SimpleNamespace(compute_reward=compute_reward), is_compiled)
    function = goal_function(task, "compute_reward", Line.goal_spec)
    achieved = np.float32(np.arange(12).reshape(2, 2, 3, 1) % 2)
    shapes.clear()
    rewards = on_host(jax.vmap(function), achieved, 0 * achieved)
    assert (rewards == -achieved[..., 0]).all() and shapes == [(6, 1)] * 2


@pytest.mark.parametrize(
    ("image", "sides", "memory"),
    [
        (Image((5, 6)), (0, 1), None),
        (Image((2, 5, 6), channels_first=True), (1, 2), "gru"),
        (Image((2, 5, 6, 3)), (1, 2), None),
    ],
)
def test_random_shift_moves_each_image_and_repeats_its_edge(image, sides, memory):
    spec = EnvSpec({"image": image, "other": Real((5, 6))}, Category(2))
    network = PPO(memory=memory).network(spec)
    model = SimpleNamespace(spec=spec, network=network, layout=network.layout)
    part, rows = prepared(RandomShift(), spec), part_toys.rows(model, 2, 60)
    after = on_host(lambda: part.transform(Weights(), model, rows, KEY))
    np.testing.assert_array_equal(after.observation["other"], rows.observation["other"])

    def shifts(before, after):
        found = np.full((2, 60), -1)
        for number, shift in enumerate(np.ndindex(3, 3)):
            moved = before["image"]
            for axis, by, size in zip(sides, shift, (5, 6), strict=True):
                moved = moved.take(np.arange(size) + by - 1, 2 + axis, mode="clip")
            found[(moved == after["image"]).reshape(2, 60, -1).all(-1)] = number
        return found

    now = shifts(rows.observation, after.observation)
    then = shifts(rows.next_observation, after.next_observation)
    assert set(now.ravel()) == set(then.ravel()) == set(range(9))
    assert (now == then).all() == (now[0] == now[1]).all() == bool(memory)


class Goals(Everything):
    observation_spec = Everything.observation_spec | dict.fromkeys(GOALS.observation, Real())

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal)

    def _draw(self, key, illegal):
        state, observation = super()._draw(key, illegal)
        return state, observation | {"achieved_goal": state[0][0], "desired_goal": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [PPO, SAC])
def test_all_parts_fit_together_with_memory_and_every_kind_of_leaf(kind):
    shown = {"demonstrations": "x"}
    parts = [RandomShift(), RND(), Curiosity(), GAIL(use_vail=True, **shown), Cloning(**shown)]
    parts += [Hindsight()] if kind is SAC else []
    network = {"memory": "gru", "sequence": 4, "encoder": "fully_connected", "hidden": (4,)}
    loop = Loop(kind(parts=parts, **network), Goals())
    loop.agent = loop.agent.prepare(part_toys.task(loop.env.spec, None, Goals(), True))
    metrics = jax.eval_shape(lambda: loop.train(KEY, 1))[2]
    assert {"rnd/reward", "curiosity/inverse_loss", "gail/beta", "cloning/loss"} < metrics.keys()


class Costly(Part):
    def info(self):
        return {"cost": ()}


NEEDS_INFO = SimpleNamespace(compute_reward=lambda achieved, desired, info: info["cost"])
UNLIKE = EnvSpec({"achieved_goal": Real(2), "desired_goal": Real(3)}, Category(2))
PICTURE = EnvSpec(Image((5, 6)), Category(2))
CLONING = {"part": "cloning", "demonstrations": "x"}


@pytest.mark.parametrize(
    ("kind", "parts", "spec", "env", "message"),
    [
        (PPO, ["curiousity"], SPEC, None, "Did you mean 'curiosity'"),
        (PPO, [{"strength": 1}], SPEC, None, "mappings such as"),
        (PPO, [{"part": "rnd", "strenght": 1}], SPEC, None, "part rnd: .* mean 'strength'"),
        (PPO, [{"part": "rnd", "strength": 0}], SPEC, None, "strength cannot be 0"),
        (PPO, [{"part": "rnd", "encoder_width": 8}], SPEC, None, "would be ignored"),
        (PPO, ["gail"], SPEC, None, "GAIL needs the setting demonstrations"),
        (PPO, [CLONING | {"replay_share": 0.5}], SPEC, None, "needs replay"),
        (PPO, [CLONING | {"learning_rate": 0}], SPEC, None, "would do nothing"),
        (PPO, [CLONING | {"epoch_size": 9}], SPEC, None, "Give epochs too"),
        (PPO, [CLONING | {"weight": 1, "learning_rate": 1}], SPEC, None, "not both"),
        (SAC, [CLONING | {"epochs": 2}], SPEC, None, "epochs would be ignored"),
        (PPO, [CLONING | {"digest": "other"}], SPEC, None, "have changed"),
        (SAC, [CLONING, Costly()], SPEC, None, "needs the info 'cost'"),
        (PPO, ["hindsight"], GOALS, Line(), "needs replay"),
        (SAC, ["hindsight"], SPEC, None, "with the keys achieved_goal"),
        (SAC, ["hindsight"], UNLIKE, None, "but they differ"),
        (SAC, ["hindsight"], GOALS, None, "a method compute_reward"),
        (SAC, ["hindsight"], GOALS, NEEDS_INFO, "empty info.*KeyError"),
        (SAC, ["random-shift"], SPEC, None, "has no image"),
        (SAC, [RandomShift(pixels=5)], PICTURE, None, "5 pixels by 5"),
    ],
)
def test_mistakes_are_named_before_training(kind, parts, spec, env, message):
    with pytest.raises(MatineeError, match=message):
        kind(parts=parts).prepare(part_toys.task(spec, env=env))


def test_the_manual_names_every_setting_of_every_built_in_part():
    text = (Path(__file__).parents[2] / "docs/sparse-rewards.md").read_text(encoding="utf-8")
    assert [
        name for kind in BUILT_IN.values() for name in hints(kind) if f"`{name}`" not in text
    ] == []


def test_a_part_that_was_not_prepared_says_how_to(model):
    with pytest.raises(MatineeError, match=r"agent.prepare\("):
        GAIL(demonstrations="x").init(model, KEY)

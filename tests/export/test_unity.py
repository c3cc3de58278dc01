"""The Unity form: its tensors, its graph and its samples."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export_policies import ACTIONS, onnx, open_file, random_masks, random_policy, signature
from scipy import stats

from matinee.agents import PPO, SAC
from matinee.export import to_onnx, unity_support
from matinee.networks import ImpalaEncoder, ResNetEncoder
from matinee.networks.catalogue import BUILT_IN
from matinee.utils.errors import MatineeError
from matinee.utils.specs import Category, Entities, EnvSpec, Image, Real

# What Unity's own policies and trainer use.
SEEN_IN_UNITY = {
    *("Add", "ArgMax", "Cast", "Clip", "Concat", "Conv", "Div", "Exp", "Gemm", "Identity"),
    *("LeakyRelu", "Less", "MatMul", "MaxPool", "Mul", "Multinomial", "RandomNormalLike"),
    *("ReduceSum", "Relu", "Reshape", "Sigmoid", "Slice", "Softmax", "Sqrt", "Sub", "Tanh"),
    "Transpose",
}
SENSORS = {
    "mlp": Real(5),
    "attention": Entities((4, 3), padding=0.01),
    "impala": Image((9, 8, 1)),
    "resnet": Image((16, 15, 3)),
    "nature": Image((36, 37, 2)),
    "simple": Image((20, 24, 3), "float32"),
    "match3": Image((5, 6, 2), "float32"),
    "small": Image((2, 4, 5), channels_first=True),
    "fully_connected": Image((3, 4)),
}


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def combinations():
    """All of them; the quick ones still cover each encoder, and each action with each agent."""
    pairs = list(itertools.product((PPO, SAC), ACTIONS))
    for (i, encoder), (j, pair) in itertools.product(enumerate(BUILT_IN), enumerate(pairs)):
        yield pytest.param(encoder, *pair, marks=() if i % len(pairs) == j else pytest.mark.slow)


@pytest.mark.parametrize(("encoder", "agent", "action"), list(combinations()))
def test_every_encoder_with_every_action_in_both_forms(encoder, agent, action, tmp_path):
    spec = EnvSpec((SENSORS[encoder], Real(2)), ACTIONS[action], masked=action != "continuous")
    policy = random_policy(agent(hidden=(8,), encoder={"0": encoder}, encoder_width=8), spec)
    # Each export compares its model with the policy.
    to_onnx(policy, tmp_path / "generic.onnx")
    path = to_onnx(policy, tmp_path / "unity.onnx", unity=True, engine="barracuda")
    assert set(operators(path)) <= SEEN_IN_UNITY
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    assert {len(shape) for _, shape in signature(graph.value_info).values()} <= {2, 3, 4}
    transposed = {node.output[0] for node in graph.node if node.op_type == "Transpose"}
    assert encoder == "attention" or not transposed
    assert not any(n.op_type == "Transpose" and n.input[0] in transposed for n in graph.node)


@pytest.mark.parametrize("kind", [ImpalaEncoder, ResNetEncoder])
def test_residual_networks_stay_channel_first_and_flatten_to_a_constant(kind, tmp_path):
    encoder = kind(width=8, channels=(4, 6), blocks=1, batch_norm=True)
    spec = EnvSpec((Image((15, 15, 3)),), ACTIONS["continuous"])
    path = to_onnx(random_policy(PPO(encoder=encoder), spec), tmp_path / "policy.onnx", unity=True)
    graph = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    targets = [stored[node.input[1]].tolist() for node in graph.node if node.op_type == "Reshape"]
    assert [-1, 6 * (4 if kind is ImpalaEncoder else 3) ** 2] in targets
    assert operators(path)[:2] == ["Conv", "MaxPool"]
    assert not {"Shape", "Transpose", "Expand"} & set(operators(path))


@pytest.mark.parametrize(
    ("agent", "cell", "engine"), [(PPO, "gru", "barracuda"), (SAC, "lstm", "sentis")]
)
def test_everything_at_once_fed_as_unity_feeds_it(agent, cell, engine, tmp_path):
    sensors = (Image((5, 6, 3)), Entities((4, 3), 0.01), Real(2), Real(7), Real(3))
    spec = EnvSpec(sensors, ACTIONS["hybrid"], masked=True, privileged=("3",), goals=("2",))
    settings = {"hidden": (8,), "encoder_width": 8, "goal_conditioning": "hyper"}
    policy = random_policy(agent(memory=cell, memory_size=6, **settings), spec)
    path = to_onnx(policy, tmp_path / "policy.onnx", unity=True, engine=engine)
    model = onnx.load(path)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 9)]
    assert set(operators(path)) <= SEEN_IN_UNITY
    assert not any("obs_3" in node.input for node in model.graph.node)
    assert signature(model.graph.input) == {
        "obs_0": ("float32", ["batch", 3, 5, 6]),
        "obs_1": ("float32", ["batch", 4, 3]),
        "obs_2": ("float32", ["batch", 2]),
        "obs_3": ("float32", ["batch", 7]),  # privileged, but Unity feeds every sensor by place
        "obs_4": ("float32", ["batch", 3]),
        "action_masks": ("float32", ["batch", 5]),
        "recurrent_in": ("float32", ["batch", 1, 6]),
    }
    run, random = open_file(path), np.random.default_rng(0)
    ours, theirs = None, np.zeros((1, 1, 6), np.float32)
    for count, mask in enumerate(random_masks(random, 5, (3, 2))):
        image = random.integers(256, size=(5, 6, 3), dtype=np.uint8)
        entities = random.normal(size=(4, 3)) * (np.arange(4) < count)[:, None]
        goal, vector = random.normal(size=2), random.normal(size=3)
        action, ours = policy.step((image, entities, goal, None, vector), ours, mask)
        if engine == "barracuda":  # it reads the game's rows as [features, entities]
            entities = entities.reshape(3, 4).T
        feed = {"obs_0": image.transpose(2, 0, 1) / 255, "obs_1": entities, "obs_2": goal}
        feed |= {"obs_3": np.full(7, np.nan), "obs_4": vector, "action_masks": mask}
        found = run({name: np.float32([x]) for name, x in feed.items()} | {"recurrent_in": theirs})
        theirs = found["recurrent_out"]
        continuous = found["deterministic_continuous_actions"]
        np.testing.assert_allclose(continuous[0], action["continuous"], 0, 1e-4)
        assert found["deterministic_discrete_actions"].tolist() == [action["discrete"].tolist()]
    constants = {name: x.tolist() for name, x in found.items() if not name.endswith(("s", "out"))}
    assert constants == {
        "version_number": [3],
        "memory_size": [6],
        "continuous_action_output_shape": [2],
        "discrete_action_output_shape": [[3, 2]],
    }


@pytest.mark.parametrize("agent", [PPO, SAC])
@pytest.mark.parametrize("unity", [False, True])
def test_samples_follow_the_policys_distribution(agent, unity, tmp_path):
    actions = {"continuous": Real(2, -1, 1), "discrete": Category([3, 3])}
    policy = random_policy(agent(hidden=(8,)), EnvSpec((Real(3),), actions, masked=True))
    count, x, mask = 20_000, np.float32([[0.3, -1, 0.5]]), np.array([[1, 1, 1, 1, 0, 1]], bool)
    pytest.importorskip("onnxruntime").set_seed(0)
    run = open_file(to_onnx(policy, tmp_path / "policy.onnx", unity=unity, sample=True))
    xs, masks = x.repeat(count, 0), mask.repeat(count, 0)
    if unity:
        found = run({"obs_0": xs, "action_masks": masks.astype(np.float32)})
        continuous, discrete = found["continuous_actions"], found["discrete_actions"]
    else:
        found = run({"observation/0": xs, "action_mask": masks})
        continuous, discrete = found["sampled_action/continuous"], found["sampled_action/discrete"]

    distribution, _ = jax.jit(policy.distribution)((x,), mask, np.zeros((1, 0)))
    weights = np.exp(np.float64(distribution.logits[0]))
    joint = np.outer(weights[:3], weights[3:]).ravel()  # so the branches must be independent too
    counts = np.bincount(discrete @ [3, 1], minlength=9)
    assert not counts[joint == 0].any()
    assert stats.chisquare(counts[joint > 0], joint[joint > 0] / joint.sum() * count).pvalue > 1e-4
    levels = np.linspace(-0.99, 0.99, 21)[:, None]
    before = np.arctanh(levels) if agent is SAC else levels
    chance = stats.norm.cdf(before, distribution.mean[0], np.exp(distribution.log_std[0]))
    np.testing.assert_allclose((continuous[:, None] <= levels).mean(0), chance, 0, 0.016)
    assert abs(np.corrcoef(continuous.T)[0, 1]) < 0.03
    assert np.abs(continuous).max() <= 1


def test_masks_hold_for_a_policy_trained_without_them(tmp_path):
    seen = {"b": Real(()), "a": Real(2), "answer": Category(3)}  # named leaves have no places
    spec = EnvSpec(seen, (Category(4), Real((), 0, 9), Category([2])), privileged=("answer",))
    path = to_onnx(random_policy(PPO(hidden=(8,)), spec), tmp_path / "policy.onnx", unity=True)
    random = np.random.default_rng(0)
    masks = random_masks(random, 200, (4, 2))
    feed = {
        "obs_0": random.normal(size=(200, 2)),
        "obs_1": np.ones((200, 1)),
        "action_masks": masks,
    }
    found = open_file(path)({name: np.float32(x) for name, x in feed.items()})
    for name in ("discrete_actions", "deterministic_discrete_actions"):
        assert np.take_along_axis(masks, found[name] + [0, 4], axis=1).all()


@pytest.mark.parametrize(
    ("observation", "action", "message"),
    [
        (Entities((4, 3)), Category(2), "'barracuda' for .* 2.x, or 'sentis'"),
        (Real((4, 3)), Category(2), "Give the engine"),
        ({"cell": Category(5)}, Category(2), "No Unity sensor gives the observation 'cell'"),
        (Real((2, 2, 2)), Category(2), "No Unity sensor"),
        (Real(2), Category(3, start=-1), "counts options from 0"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(observation, action, message, tmp_path):
    policy = random_policy(PPO(hidden=()), EnvSpec(observation, action))
    with pytest.raises(MatineeError, match=message):
        to_onnx(policy, tmp_path / "policy.onnx", unity=True)


def test_an_encoder_that_importers_would_misread_is_rewritten_for_unity_alone(tmp_path):
    def pool(x):
        return jnp.tril(nn.max_pool(x, (1, 2), (1, 2))).argmax(2) / 4

    encoder = nn.Sequential([nn.Conv(3, (3, 3), strides=(2, 1)), pool])
    spec = EnvSpec(Image((6, 8, 2)), Category([1, 3]))
    policy = random_policy(PPO(hidden=(), encoder=encoder), spec)
    assert "MaxPool" in operators(to_onnx(policy, tmp_path / "generic.onnx", check=False))
    found = operators(to_onnx(policy, tmp_path / "unity.onnx", unity=True))
    assert not {"MaxPool", "ArgMax"} & set(found)


def test_five_axes_are_for_sentis_only(tmp_path):
    encoder = nn.Sequential([lambda x: x.reshape(-1, 2, 2, 2, 2).transpose(0, 4, 3, 2, 1)])
    policy = random_policy(PPO(hidden=(), encoder=encoder), EnvSpec(Real(16), Category(2)))
    with pytest.raises(MatineeError, match="5 axes"):
        to_onnx(policy, tmp_path / "policy.onnx", unity=True)
    assert not list(tmp_path.iterdir())
    assert to_onnx(policy, tmp_path / "policy.onnx", unity=True, engine="sentis").exists()


@pytest.mark.parametrize(
    ("version", "engine", "loads"),
    [
        ("1.9.1-preview", "barracuda", False),
        ("2.0.1", "barracuda", True),
        ("2.3.0-exp.3", "barracuda", True),
        ("3.0.0-exp.1", "sentis", True),
        ("10.0.0", "sentis", True),
        ("", None, False),
    ],
)
def test_package_versions(version, engine, loads):
    support = unity_support(version)
    assert (support.engine, support.problem is None) == (engine, loads)

"""The generic form, and the checks that come before any file is written."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from export_policies import onnx, open_file, random_masks, random_policy, signature, with_params
from hypothesis import given, settings
from hypothesis import strategies as st

from matinee.agents import PPO, SAC, Policy
from matinee.export import forms, lowering, scalar_rules, to_onnx
from matinee.utils.errors import MatineeError
from matinee.utils.specs import Category, Entities, EnvSpec, Image, Real, join, leaves

BOUNDED = EnvSpec(Real(3), {"push": Real(2, 0, 5), "tool": Category(4)}, masked=True)


@pytest.fixture(scope="module")
def policy():
    return random_policy(PPO(hidden=(8,)), BOUNDED)


@pytest.mark.parametrize("agent", [PPO, SAC])
def test_raw_inputs_and_masks_give_the_policys_actions(agent, tmp_path):
    policy, random = random_policy(agent(hidden=(8,)), BOUNDED), np.random.default_rng(0)
    run = open_file(to_onnx(policy, tmp_path / "policy.onnx", sample=True))
    raw = (random.normal(size=(105, 3)) * 10.0 ** random.integers(-1, 9, (105, 1))).astype("f")
    masks = random_masks(random, 105, [4])
    expected = [policy(x, mask) for x, mask in zip(raw, masks, strict=True)]
    for size in (1, 7):
        for start in range(0, 105, size):
            rows = slice(start, start + size)
            found = run({"observation": raw[rows], "action_mask": masks[rows]})
            pushes = [action["push"] for action in expected[rows]]
            np.testing.assert_allclose(found["action/push"], pushes, 0, 1e-4)
            assert found["action/tool"].tolist() == [action["tool"] for action in expected[rows]]
            assert masks[rows][np.arange(size), found["sampled_action/tool"]].all()
            assert np.all(np.abs(found["sampled_action/push"] - 2.5) <= 2.5)


def test_nested_leaves_keep_their_paths_and_types(tmp_path):
    cards = tuple(Category(n, start=1, dtype="int64") for n in (32, 11, 2))
    observation = {
        "action": Real(3, dtype="float64"),
        "cards": cards,
        "eye": Image((2, 4, 5), channels_first=True),
        "nothing": Real(0),
        "secret": Real(2),
    }
    action = (
        Category(3, start=-1, dtype="int64"),
        Real((2, 2), [[0, -np.inf], [-np.inf, -1e4]], [[np.inf, 1], [np.inf, 1e4]]),
        Real((), -5, 5, "int32"),
        Category(2, (2,), dtype="int8"),
    )
    spec = EnvSpec(observation, action, privileged=("secret",))
    policy = random_policy(PPO(hidden=(8,), encoder_width=8), spec)
    path = to_onnx(policy, tmp_path / "new" / "policy.onnx")
    graph = onnx.load(path).graph
    assert signature(graph.input) == {
        "observation/action": ("float32", ["batch", 3]),
        **{f"observation/cards/{i}": ("int64", ["batch"]) for i in range(3)},
        "observation/eye": ("uint8", ["batch", 2, 4, 5]),
    }
    assert signature(graph.output) == {
        "action/0": ("int64", ["batch"]),
        "action/1": ("float32", ["batch", 2, 2]),
        "action/2": ("int32", ["batch"]),
        "action/3": ("int8", ["batch", 2]),
    }
    eye, numbers = np.arange(200, 240, dtype=np.uint8).reshape(2, 4, 5), np.float32([1, -2, 3])
    feed = {f"observation/cards/{i}": np.int64([n]) for i, n in enumerate((32, 4, 1))}
    found = open_file(path)(
        feed | {"observation/action": numbers[None], "observation/eye": eye[None]}
    )
    expected = policy({"action": numbers, "cards": (32, 4, 1), "eye": eye, "nothing": []})
    for index, part in enumerate(expected):
        np.testing.assert_allclose(found[f"action/{index}"][0], part, 1e-4, 1e-4)


@pytest.mark.parametrize(("agent", "cell"), [(PPO, "lstm"), (SAC, "gru")])
def test_memory_follows_the_policy_through_an_episode(agent, cell, tmp_path):
    spec = EnvSpec(Real(2), Real(1, -1, 1))
    policy = random_policy(agent(hidden=(8,), memory=cell, memory_size=6), spec)
    run = open_file(to_onnx(policy, tmp_path / "policy.onnx"))
    ours, theirs = None, np.zeros((1, 6), np.float32)
    for x in np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32):
        action, ours = policy.step(x, ours)
        found = run({"observation": x[None], "memory": theirs})
        theirs = found["next_memory"]
        np.testing.assert_allclose(found["action"][0], action, 0, 1e-4)
    np.testing.assert_allclose(theirs[0], ours, 0, 1e-4)


def trees(leaf):
    return st.recursive(
        leaf,
        lambda part: (
            st.tuples(part, part) | st.dictionaries(st.sampled_from("ab"), part, min_size=1)
        ),
        max_leaves=4,
    )


SHAPES = st.sampled_from([(), (1,), (3,), (2, 2)])
REALS = st.builds(
    Real,
    SHAPES,
    st.sampled_from([-np.inf, -1, 0]),
    st.sampled_from([1, 1000, np.inf]),
    st.sampled_from(["float32", "float64", "int64"]),
)
CATEGORIES = st.builds(Category, st.integers(1, 3), SHAPES, st.integers(-1, 1))
OTHERS = st.sampled_from(
    [Image((3, 4)), Image((4, 4, 2), "bool"), Entities((1, 2)), Entities((3, 3))]
)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.builds(
        EnvSpec, trees(REALS | CATEGORIES | OTHERS), trees(REALS | CATEGORIES), st.booleans()
    ),
    st.builds(
        lambda agent, **chosen: agent(hidden=(4,), encoder_width=4, memory_size=2, **chosen),
        st.sampled_from([PPO, SAC]),
        activation=st.sampled_from(["tanh", "relu", "swish", "elu", "gelu", "leaky_relu"]),
        layer_norm=st.sampled_from(["none", "both"]),
        residual=st.booleans(),
        memory=st.sampled_from([None, "lstm", "gru"]),
    ),
)
def test_any_spec_and_settings_pass_the_comparison(tmp_path_factory, spec, agent):
    path = tmp_path_factory.mktemp("any") / "policy.onnx"
    graph = onnx.load(to_onnx(random_policy(agent, spec), path, sample=True)).graph
    shapes = {name: tuple(shape[1:]) for name, (_, shape) in signature(graph.output).items()}
    for name, leaf in leaves(spec.action).items():
        assert shapes[join("action", name)] == shapes[join("sampled_action", name)] == leaf.shape


def test_bfloat16_policies_are_exported_in_float32(policy, tmp_path):
    coarse = random_policy(PPO(hidden=(8,), precision="bfloat16"), BOUNDED)
    files = to_onnx(coarse, tmp_path / "a.onnx"), to_onnx(policy, tmp_path / "b.onnx")
    assert files[0].read_bytes() == files[1].read_bytes()


def test_a_users_encoder_is_exported_or_its_primitive_named(tmp_path):
    class Sorting(nn.Module):
        sort: bool

        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train)(nn.Dense(4)(x))
            return jnp.sort(x) if self.sort else nn.Dropout(0.5, deterministic=not train)(x)

    policy = random_policy(PPO(hidden=(), encoder=Sorting(False)), EnvSpec(Real(3), Real(2)))
    x = np.float32([1, 2, 3])
    found = open_file(to_onnx(policy, tmp_path / "policy.onnx"))({"observation": x[None]})
    np.testing.assert_allclose(found["action"][0], policy(x), 0, 1e-4)
    with pytest.raises(MatineeError, match=r"'sort'.*test_files\.py"):
        to_onnx(random_policy(PPO(encoder=Sorting(True)), policy.spec), tmp_path / "other.onnx")


def test_a_faulty_graph_is_caught_and_the_old_file_kept(policy, tmp_path, monkeypatch):
    path = tmp_path / "policy.onnx"
    path.write_bytes(b"old")
    monkeypatch.setitem(lowering._RULES, "tanh", scalar_rules.RULES["sin"])
    with pytest.raises(MatineeError, match="differs from the policy in the action 'push'"):
        to_onnx(policy, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    to_onnx(policy, path, check=False)
    assert [file.name for file in tmp_path.iterdir()] == [path.name]
    assert onnx.load(path).producer_name == "matinee"


def test_a_wrong_choice_is_caught_but_a_near_tie_may_flip(policy, tmp_path, monkeypatch):
    def second_best(distribution):
        best = distribution.logits.max(1, keepdims=True)
        others = distribution.logits - 1e3 * (distribution.logits == best)
        return distribution.mode()._replace(discrete=others.argmax(1, keepdims=True))

    monkeypatch.setattr(forms, "likeliest", second_best)
    with pytest.raises(MatineeError, match="in the action 'tool',"):
        to_onnx(policy, tmp_path / "policy.onnx")
    assert to_onnx(with_params(policy, lambda x: x * 1e-6), tmp_path / "policy.onnx").exists()


def test_a_diverged_policy_is_refused(policy, tmp_path):
    with pytest.raises(MatineeError, match="not finite"):
        to_onnx(with_params(policy, lambda x: x * np.nan), tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_a_fresh_policy_on_the_device_is_exported_unchanged(tmp_path):
    agent = PPO(hidden=(8,)).resolve(BOUNDED, 1)
    model = jax.jit(lambda key: agent.init_model(BOUNDED, key))(jax.random.key(0))
    policy = Policy(model)
    run = open_file(to_onnx(policy, str(tmp_path / "policy.onnx")))
    found = run(
        {"observation": np.zeros((1, 3), "f"), "action_mask": np.array([[0, 0, 1, 0]], bool)}
    )
    assert (found["action/push"].tolist(), found["action/tool"].tolist()) == ([[2.5, 2.5]], [2])
    assert policy.model is model


def test_mistaken_arguments_are_explained(policy, tmp_path):
    with pytest.raises(MatineeError, match="takes a policy"):
        to_onnx("runs/a", tmp_path / "policy.onnx")
    with pytest.raises(MatineeError, match="Did you mean 'sentis'"):
        to_onnx(policy, tmp_path / "policy.onnx", unity=True, engine="Sentis")
    with pytest.raises(MatineeError, match="only to Unity"):
        to_onnx(policy, tmp_path / "policy.onnx", engine="sentis")
    with pytest.raises(MatineeError, match="Cannot write"):
        to_onnx(policy, tmp_path)

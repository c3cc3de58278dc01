import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy_layers import count_parameters, random_variables

from matinee import networks
from matinee.networks import MLP, EntityEncoder, ImpalaEncoder, ObservationEncoder, describe_encoder
from matinee.utils import Category, Entities, Image, MatineeError, Real
from matinee.utils.specs import zeros

KEY = jax.random.key(0)
SPEC = {
    "arm": (Real((2,)), None, {"camera": Image((6, 6, 3))}),
    "foes": Entities((4, 3)),
    "map": Image((5, 5)),
    "tool": Category(3, start=1),
}


class Calling(nn.Module):
    function: object

    def __call__(self, x):
        return self.function(x)


class Wrapping(nn.Module):
    inner: nn.Module

    def __call__(self, x):
        return self.inner(x)


def shapes(encoder, spec=SPEC, **options):
    module = ObservationEncoder(spec, encoder, **options)
    output, variables = jax.eval_shape(module.init_with_output, KEY, zeros(spec, 2))
    return output.shape, jax.tree.map(jnp.shape, variables.get("params", {}))


def test_categories_are_one_hot_and_reals_pass_unchanged():
    spec = {"b": (Category(2), None, Category([2, 2, 3], start=[0, 5, -1])), "a": Real()}
    observation = {
        "a": np.float32([0.5]),
        "b": (np.int32([1]), np.ones(1), np.int32([[0, 6, 0]])),
        "unlisted": np.ones(1),
    }
    features = ObservationEncoder(spec).apply({}, observation)
    assert features.tolist() == [[0.5, 0, 1, 1, 0, 0, 1, 0, 1, 0]]


@pytest.mark.parametrize("channels_first", [False, True])
def test_stacked_frames_are_joined_along_their_channels(channels_first):
    frames = np.random.default_rng(0).integers(256, size=(2, 4, 40, 44, 3), dtype=np.uint8)
    stack = np.moveaxis(frames, -1, 2) if channels_first else frames
    spec = Image(stack.shape[1:], channels_first=channels_first)
    seen = ObservationEncoder(spec, Calling(lambda x: x)).apply({}, stack)
    joined = np.concatenate([frames[:, index] for index in range(4)], axis=-1)
    np.testing.assert_allclose(seen, joined.reshape(2, -1) / 255, rtol=1e-6)
    assert shapes(None, spec) == shapes("nature", Image((40, 44, 12)))


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(-3, 3)), min_size=1, max_size=5))
def test_each_branch_gets_its_own_code(branches):
    sizes, starts = np.array(branches).T
    picked = np.arange(4)[:, None] % sizes
    encoder = ObservationEncoder(Category(sizes, start=starts))
    expected = np.hstack([np.eye(size)[picked[:, i]] for i, size in enumerate(sizes)])
    np.testing.assert_array_equal(jax.jit(encoder.apply)({}, np.int32(picked + starts)), expected)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_every_form_of_a_picture_reaches_the_encoder_as_the_same_numbers(dtype, channels_first):
    picture = np.random.default_rng(0).integers(0, 256, (1, 60, 60, 3), np.uint8)
    given = picture if dtype == "uint8" else np.float32(picture / 255)
    given = given.transpose(0, 3, 1, 2) if channels_first else given
    spec = Image(given.shape[1:], dtype, channels_first)
    seen = ObservationEncoder(spec, Calling(lambda x: x)).apply({}, given)
    np.testing.assert_allclose(seen, picture.reshape(1, -1) / 255, atol=1e-6)


def test_a_built_in_encoder_does_not_scale_a_second_time():
    alone, board = networks.SmallEncoder(4), np.eye(4, dtype=np.uint8)[None]
    encoder = ObservationEncoder(Image((4, 4), "bool"), alone)
    variables = random_variables(encoder, board)
    expected = alone.apply({"params": variables["params"]["encoder"]}, np.float32(board[..., None]))
    np.testing.assert_allclose(encoder.apply(variables, board), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("side", "expected"),
    [
        (36, networks.NatureEncoder(64)),
        (35, networks.SimpleEncoder(64)),
        (20, networks.SimpleEncoder(64)),
        (19, networks.SmallEncoder(128)),
        (2, networks.FullyConnectedEncoder(128)),
    ],
)
def test_the_default_stack_follows_the_shorter_side(side, expected):
    spec = Image((3, 40, side), channels_first=True)
    count = count_parameters(ObservationEncoder(spec, width=64), zeros(spec, 1))
    assert count == count_parameters(expected, np.zeros((1, 40, side, 3), np.float32))


def test_entities_come_last_with_the_rest_as_context_and_their_own_padding():
    spec = {"a": Entities((2, 1), padding=0.01), "b": Real((1,))}
    encoder = ObservationEncoder(spec)
    observation = {
        "a": np.float32([[1, 0], [1, 0.05], [1, 0.5], [1, 0]])[..., None],
        "b": np.float32([[1], [1], [1], [2]]),
    }
    features = jax.jit(encoder.apply)(random_variables(encoder, observation), observation)
    np.testing.assert_array_equal(features[:, :1], observation["b"])
    same = [np.allclose(row, features[0, 1:], atol=1e-6) for row in features[1:, 1:]]
    assert same == [True, False, False]


def test_a_name_serves_every_image_with_weights_of_its_own():
    shape, params = shapes("match3", width=7)
    assert shape == (2, 2 + 7 + 7 + 3 + 32)
    assert set(params) == {"encoder.arm.2.camera", "encoder.map", "encoder.foes"}


def test_a_module_gets_the_whole_tree():
    seen = []
    shape, _ = shapes(Calling(lambda x: seen.append(x) or x["map"]))
    assert shape == (2, 25)
    assert jax.tree.map(lambda x: (x.dtype.name, *x.shape), seen[0]) == {
        "arm": (("float32", 2, 2), None, {"camera": ("float32", 2, 6, 6, 3)}),
        "foes": ("float32", 2, 4, 3),
        "map": ("float32", 2, 5, 5, 1),
        "tool": ("int32", 2),
    }


def test_a_dict_assigns_leaves_and_subtrees():
    encoder = {
        "arm": Calling(lambda arm: arm[0]),
        "map": "fully_connected",
        "tool": nn.Embed(4, 6),
        "": EntityEncoder(128, 4),
    }
    assert shapes(encoder, width=9)[0] == (2, 2 + 9 + 6 + 128)


def test_leaves_may_have_awkward_names():
    spec = {"code": Real((1,)), "a/b": Real((2,)), "a/c": Real((3,)), "a.b": Real((4,))}
    assert shapes({"code": "mlp", "a/b": MLP([5]), "a.b": MLP([6])}, spec, width=7)[0] == (2, 21)
    assert shapes({"a": Calling(lambda a: a["a/c"])}, spec)[0] == (2, 1 + 3 + 4)


@pytest.mark.parametrize("as_dict", [False, True])
def test_two_encoders_given_one_module_have_independent_weights(as_dict):
    class Pair(nn.Module):
        encoder: object

        def setup(self):
            self.actor = ObservationEncoder(
                {"x": Real((2,))} if as_dict else Real((2,)), self.encoder
            )
            self.critic = self.actor.copy()

        def __call__(self, x):
            return self.actor(x), self.critic(x)

    module, x = Wrapping(nn.Dense(3)), np.ones((1, 2), np.float32)
    pair, x = (Pair({"x": module}), {"x": x}) if as_dict else (Pair(module), x)
    (actor, critic), variables = jax.jit(pair.init_with_output)(KEY, x)
    assert set(variables["params"]) == {"actor", "critic"}
    assert len(jax.tree.leaves(variables)) == 4
    assert not np.allclose(actor, critic)


def test_dropout_and_batch_norm_follow_the_mode():
    class Normalised(nn.Module):
        @nn.compact
        def __call__(self, x, *, is_training):
            return nn.BatchNorm(use_running_average=not is_training)(x)

    spec = {"a": Real((50,)), "b": Real((1,))}
    encoder = ObservationEncoder(spec, {"a": nn.Dropout(0.5), "b": Normalised()})
    observation = {"a": np.ones((2, 50), np.float32), "b": np.float32([[1], [3]])}
    acting, variables = jax.jit(encoder.init_with_output)(KEY, observation)
    np.testing.assert_allclose(acting, np.hstack(list(observation.values())), atol=1e-4)
    training, updated = encoder.apply(
        variables, observation, train=True, rngs={"dropout": KEY}, mutable="batch_stats"
    )
    assert set(training[:, :50].ravel().tolist()) == {0, 2}
    np.testing.assert_allclose(training[:, 50], [-1, 1], atol=1e-4)
    assert updated["batch_stats"]["encoder.b"]["BatchNorm_0"]["mean"] == pytest.approx(0.02)


def test_a_user_s_own_convolution_gets_the_fast_gradient_and_is_left_as_it_was():
    layer, spec = nn.Conv(4, (3, 3)), Image((5, 5))
    encoder, x = ObservationEncoder(spec, Wrapping(layer)), zeros(spec, 2)
    assert "custom_vjp" in str(jax.make_jaxpr(encoder.apply)(random_variables(encoder, x), x))
    assert layer.conv_general_dilated is None


@pytest.mark.parametrize("name", [None, "impala", "resnet"])
def test_bfloat16_all_the_way_through(name):
    spec = {**SPEC, "arm": Real((2,)), "map": Image((15, 15))}
    encoder = ObservationEncoder(spec, name, dtype=jnp.bfloat16)
    observation = {**zeros(spec, 2), "arm": np.zeros((2, 2), jnp.bfloat16)}
    variables = jax.tree.map(
        lambda w: w.astype(jnp.bfloat16), random_variables(encoder, observation)
    )
    assert jax.eval_shape(encoder.apply, variables, observation).dtype == jnp.bfloat16


@pytest.mark.parametrize("name", [None, "impala"])
def test_a_symbolic_batch_traces_to_plain_operations(name):
    encoder = ObservationEncoder(SPEC, name)
    (batch,) = jax.export.symbolic_shape("batch")
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), zeros(SPEC))
    text = str(jax.make_jaxpr(encoder.apply)(random_variables(encoder, zeros(SPEC, 1)), inputs))
    assert "conv_general_dilated" in text
    assert not [word for word in ("scan[", "gather[", "cond[", "while[", "pad[") if word in text]


def test_encoders_with_dicts_are_hashable():
    def build(sizes):
        return ObservationEncoder(dict(SPEC), {"arm/0": MLP(sizes), "": {"builtin": "small"}})

    assert len({build([4]), build([4]), build([5])}) == 2


@pytest.mark.parametrize(
    ("encoder", "description"),
    [
        (None, None),
        ("small", "small"),
        (
            ImpalaEncoder(channels=[4, 8], blocks=1),
            {"builtin": "impala", "width": 256, "channels": [4, 8], "blocks": 1},
        ),
        (
            {"arm/0": MLP([4], "relu"), "foes": EntityEncoder(16, 4), "map": "small"},
            {
                "arm/0": {"builtin": "mlp", "sizes": [4], "activation": "relu"},
                "foes": {"builtin": "attention", "width": 16, "heads": 4},
                "map": "small",
            },
        ),
    ],
    ids=["default", "name", "instance", "dict"],
)
def test_a_description_is_json_and_rebuilds_the_same_network(encoder, description):
    assert json.loads(json.dumps(describe_encoder(encoder))) == description
    assert describe_encoder(description) == description
    assert shapes(description, width=9) == shapes(encoder, width=9)


@pytest.mark.parametrize("module", [Calling(abs), MLP([4], jnp.sin)], ids=["own", "function"])
def test_code_is_described_but_never_imported(module):
    description = describe_encoder(module)
    assert description == {"code": f"{type(module).__module__}:{type(module).__name__}"}
    with pytest.raises(MatineeError, match="never imported"):
        shapes(description)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (abs, "flax.linen.Module"),
        (0, "flax.linen.Module"),
        ({"arm": {"0": "mlp"}}, "paths such as"),
        (ImpalaEncoder, r"Pass an instance: ImpalaEncoder\(\)"),
        ("impalla", "Did you mean 'impala'"),
        ({"builtin": "impala", "chanels": [4]}, "Did you mean 'channels'"),
        ({"builtin": "impala", "channels": [0]}, "channels of the impala encoder"),
        ({"mapp": "small"}, "Did you mean 'map'"),
        ({"tool": "small"}, "Image leaves, but 'tool' has none"),
        ({"map": "attention"}, "Entities leaves"),
        ("nature", "at least 36x36"),
        ("mlp", "one array"),
        ({"": "small", "map": "match3"}, "Two encoders .* 'map'"),
        (Calling(lambda x: x), "one float array"),
        (Calling(lambda x: x["tool"]), r"returned int32\[2\]"),
        (Calling(lambda x: x["map"].ravel()), r"returned float32\[50\]"),
        (Calling(lambda x: "features"), "returned features"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_explained(encoder, message):
    with pytest.raises(MatineeError, match=message):
        shapes(encoder)

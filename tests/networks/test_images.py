import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy_layers import conv, count_parameters, dense, pool, random_variables, relu, swish

from matinee import networks
from matinee.networks import ImpalaEncoder, ResNetEncoder
from matinee.utils import MatineeError

KEY = jax.random.key(0)
PLAIN = {
    networks.NatureEncoder(8): [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    networks.SimpleEncoder(8): [(16, 8, 4), (32, 4, 2)],
    networks.Match3Encoder(8): [(35, 3, 1), (144, 3, 1)],
    networks.SmallEncoder(8): [(16, 3, 1)],
    networks.FullyConnectedEncoder(8): [],
}


def pictures(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def name(value):
    return type(value).__name__


@pytest.mark.parametrize(
    ("encoder", "side", "count"),
    [
        (ImpalaEncoder(), 64, 622_144),
        (ImpalaEncoder(), 84, 1_089_088),
        (ImpalaEncoder(batch_norm=True), 64, 622_144 + 640),
        (ImpalaEncoder(64), 64, 228_736),
        (ImpalaEncoder(64, channels=[128, 128, 64]), 64, 1_815_552),
        (ImpalaEncoder(global_pool=True), 64, 97_600 + 33 * 256),
        (ResNetEncoder(), 64, 499_264),
        (ResNetEncoder(), 84, 761_408),
    ],
    ids=name,
)
def test_parameter_counts(encoder, side, count):
    assert count_parameters(encoder, pictures(1, side, side, 3)) == count


@pytest.mark.parametrize(
    ("encoder", "activation", "padding"),
    [
        (ImpalaEncoder(), relu, 1),
        (ImpalaEncoder(8, (4,), 1, final_relu=False, global_pool=True), relu, 1),
        (ResNetEncoder(), swish, 0),
    ],
    ids=name,
)
def test_residual_encoders_equal_numpy(encoder, activation, padding):
    images = pictures(2, 24, 33, 3)
    variables = random_variables(encoder, images)
    layers = (variables["params"][f"Conv_{index}"] for index in range(15))
    x = images.transpose(0, 3, 1, 2) / 255
    for _ in encoder.channels:
        x = pool(conv(next(layers), x, padding=1), padding)
        for _ in range(encoder.blocks):
            inner = conv(next(layers), activation(x), padding=1)
            x = x + conv(next(layers), activation(inner), padding=1)
    x = activation(x).mean((2, 3)) if encoder.global_pool else activation(x).reshape(2, -1)
    x = dense(variables["params"]["Dense_0"], x)
    expected = relu(x) if encoder.final_relu else x
    np.testing.assert_allclose(jax.jit(encoder.apply)(variables, images), expected, atol=1e-4)


@pytest.mark.parametrize(("encoder", "layers"), PLAIN.items(), ids=name)
def test_plain_encoders_equal_numpy_for_bytes_and_for_scaled_floats(encoder, layers):
    images = pictures(2, encoder.smallest_side + 8, encoder.smallest_side + 1, 3)
    variables = random_variables(encoder, images)
    x = images.transpose(0, 3, 1, 2) / 255
    for index, (filters, side, stride) in enumerate(layers):
        layer = variables["params"][f"Conv_{index}"]
        assert layer["kernel"].shape == (side, side, x.shape[1], filters)
        x = conv(layer, x, stride)
        x = np.maximum(x, 0.01 * x)
    x = dense(variables["params"]["Dense_0"], x.reshape(2, -1))
    for given in (images, np.float32(images / 255)):
        output = jax.jit(encoder.apply)(variables, given)
        np.testing.assert_allclose(output, np.maximum(x, 0.01 * x), atol=1e-5)


@pytest.mark.parametrize(
    ("encoder", "side"),
    [*zip(PLAIN, [36, 20, 5, 3, 1], strict=True), (ResNetEncoder(8), 15), (ImpalaEncoder(8), 1)],
    ids=name,
)
def test_the_smallest_side_works_and_a_smaller_one_is_refused(encoder, side):
    output, _ = jax.eval_shape(encoder.init_with_output, KEY, pictures(2, side, side, 1))
    assert output.shape == (2, 8)
    with pytest.raises(MatineeError, match=f"at least {side}x{side}"):
        encoder.init(KEY, pictures(2, 40, side - 1, 1))


def test_an_image_with_no_batch_is_refused():
    with pytest.raises(MatineeError, match="batch, height, width, channels"):
        ImpalaEncoder().init(KEY, pictures(8, 8, 3))


def test_normed_init_gives_each_unit_its_length():
    encoder = ImpalaEncoder(4, channels=(3,), blocks=2)
    params = jax.jit(encoder.init)(KEY, pictures(1, 4, 4, 3))["params"]
    for layer, weights in params.items():
        lengths = np.linalg.norm(weights["kernel"].reshape(-1, len(weights["bias"])), axis=0)
        expected = {"Conv_0": 1, "Dense_0": 1.4}.get(layer, 2**-0.25)
        np.testing.assert_allclose(lengths, expected, rtol=1e-5)
        assert not weights["bias"].any()


def test_resnet_starts_from_pytorch_s_ranges():
    encoder = ResNetEncoder(channels=(32,), blocks=0)
    params = jax.jit(encoder.init)(KEY, pictures(1, 5, 5, 4))["params"]
    for weights in params["Conv_0"].values():
        assert 0.7 / 6 < np.abs(weights).max() <= 1 / 6
    assert params["Dense_0"]["kernel"].std() == pytest.approx(1.41 / np.sqrt(128), rel=0.02)


def test_batch_norm_uses_the_batch_only_in_training():
    encoder, images = ImpalaEncoder(4, (2,), 1, False, batch_norm=True), pictures(4, 6, 6, 1)
    variables = jax.tree.map(np.abs, random_variables(encoder, images))

    def run(images, train):
        return jax.jit(lambda x: encoder.apply(variables, x, train, mutable=train))(images)

    np.testing.assert_allclose(run(images, False)[0], run(images[:1], False)[0], 1e-5)
    (whole, updated), (alone, _) = run(images, True), run(images[:1], True)
    assert not np.allclose(whole[0], alone[0])
    before, after = (v["batch_stats"]["BatchNorm_0"]["mean"] for v in (variables, updated))
    assert not np.allclose(before, after)


@pytest.mark.parametrize(
    "encoder", [ImpalaEncoder(4, (2,), 1), networks.SimpleEncoder(4)], ids=name
)
def test_a_batch_in_chunks_has_the_gradient_of_its_parts(encoder):
    images = pictures(48, 64, 64, 1)
    variables = random_variables(encoder, images)
    weights = np.linspace(0, 1, 48, dtype=np.float32)[:, None]
    gradient = jax.jit(jax.grad(lambda v, x, w: (encoder.apply(v, x) * w).sum()))
    assert "scan" in str(jax.make_jaxpr(encoder.apply)(variables, images))
    halves = [gradient(variables, images[part], weights[part]) for part in np.s_[:24, 24:]]
    chex.assert_trees_all_close(
        gradient(variables, images, weights), jax.tree.map(jnp.add, *halves), rtol=1e-3, atol=1e-3
    )

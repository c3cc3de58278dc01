import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from matinee.networks import max_pool


@pytest.mark.parametrize(("padding", "expected"), [(1, [2, 4]), (0, [3])])
def test_the_windows_of_a_worked_row(padding, expected):
    image = np.tile(np.float32([1, 2, 3, 4]), (3, 1)).reshape(1, 3, 4, 1)
    assert max_pool(image, 3, 2, padding)[0, 0, :, 0].tolist() == expected


@settings(max_examples=4)
@given(
    side=st.integers(2, 4),
    stride=st.integers(1, 3),
    padding=st.integers(0, 1),
    size=st.tuples(st.integers(4, 9), st.integers(4, 9)),
)
@example(side=3, stride=2, padding=1, size=(1, 2))
@example(side=3, stride=2, padding=1, size=(8, 7))
@example(side=3, stride=2, padding=0, size=(8, 7))
def test_values_and_gradients_equal_the_stock_operator_even_with_ties(side, stride, padding, size):
    x = np.random.default_rng(0).integers(-4, 0, (2, *size, 3)).astype(np.float32)

    def differentiate(pool):
        y, pull_back = jax.vjp(pool, x)
        return y, *pull_back(np.arange(y.size, dtype=np.float32).reshape(y.shape))

    def stock(x):
        return nn.max_pool(x, (side, side), (stride, stride), [(padding, padding)] * 2)

    run = jax.jit(differentiate, static_argnums=0)
    for ours, expected in zip(
        run(lambda x: max_pool(x, side, stride, padding)), run(stock), strict=True
    ):
        np.testing.assert_array_equal(ours, expected)

import collections

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from matinee import MatineeError
from matinee.utils import batch_concat

OBSERVATION = {"vel": np.array([[1, 2], [3, 6]]), "hp": np.array([-10, -20])}


def test_keys_are_sorted_and_a_scalar_leaf_is_one_column():
    assert batch_concat(OBSERVATION).tolist() == [[-10, 1, 2], [-20, 3, 6]]


def test_an_ordered_dict_is_sorted_too():
    assert batch_concat(collections.OrderedDict(OBSERVATION)).tolist()[0] == [-10, 1, 2]


def test_leaves_are_flattened_behind_the_batch():
    leaves = [np.zeros(shape) for shape in [(32, 2), (32, 5, 3), (32, 1), (32,)]]
    assert batch_concat(leaves).shape == (32, 19)


def test_the_number_of_batch_axes_decides_the_shape():
    pair = np.zeros(3), np.zeros(3)
    assert batch_concat(pair, 1).shape == (3, 2)
    assert batch_concat(pair, 0).shape == (6,)


def test_mixed_types_are_promoted():
    result = batch_concat([np.uint8([255]), np.array([True]), np.float32([0.5])])
    assert result.dtype == jnp.float32
    assert result.tolist() == [[255, 1, 0.5]]


def test_python_numbers_and_an_empty_batch():
    assert batch_concat({"b": 2.5, "a": (1, True)}, 0).tolist() == [1, 1, 2.5]
    assert batch_concat([np.zeros((0, 2, 2)), np.zeros(0)]).shape == (0, 5)


@pytest.mark.parametrize("bad", [np.float32(1), np.zeros((3, 2)), None, "text"])
def test_the_offending_leaf_is_named(bad):
    with pytest.raises(MatineeError, match="body/1") as caught:
        batch_concat({"arm": np.zeros(2), "body": (np.zeros((2, 4)), bad)})
    assert isinstance(caught.value, AssertionError)


def test_an_empty_tree_is_refused():
    with pytest.raises(MatineeError, match="at least one leaf"):
        batch_concat({})


sizes = st.lists(st.integers(1, 3), max_size=2).map(tuple)


@given(batch=sizes, shapes=st.lists(sizes, min_size=3, max_size=3))
def test_any_shapes_match_numpy(batch, shapes):
    rng = np.random.default_rng(0)
    a, b, c = (rng.normal(size=batch + shape).astype(np.float32) for shape in shapes)
    expected = np.concatenate([x.reshape(*batch, -1) for x in (a, b, c)], axis=-1)
    np.testing.assert_array_equal(batch_concat({"z": c, "y": [a, {"x": b}]}, len(batch)), expected)

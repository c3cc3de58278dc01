import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from matinee.agents.minibatches import as_sequences, deal, picker
from matinee.utils import assume_platform


def test_each_epoch_uses_each_item_once_and_mixes_like_a_uniform_shuffle():
    epochs, minibatches, count = 2000, 4, 24
    indices = np.asarray(deal(jax.random.key(0), count, epochs, minibatches)).reshape(epochs, count)
    assert (np.sort(indices, axis=1) == np.arange(count)).all()
    minibatch = np.argsort(indices, axis=1) // (count // minibatches)
    meetings = (minibatch[:, :, None] == minibatch[:, None, :]).mean(0)
    run = np.arange(count) // minibatches
    np.testing.assert_allclose(meetings[run[:, None] != run], 1 / minibatches, atol=0.04)
    np.testing.assert_allclose((minibatch == 0).mean(0), 1 / minibatches, atol=0.04)


def test_sequences_stay_within_a_lane_and_are_padded_with_zeros():
    rows = np.array([[1, 11], [2, 12], [3, 13]])
    expected = [[1, 2], [3, 0], [11, 12], [13, 0], [0, 0], [0, 0]]
    assert as_sequences(rows, 2, multiple=3).tolist() == expected


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 5), max_size=2), st.sampled_from("fi?")), max_size=4)
)
@settings(max_examples=10)
def test_an_accelerator_picks_the_same_items_as_indexing(fields):
    random, indices = np.random.default_rng(0), np.array([4, 0, 4, 2])
    items = [(9 * random.normal(size=(6, *shape))).astype(kind) for shape, kind in fields]
    with assume_platform("gpu"):
        picked = picker([*items, None])(indices)
    assert picked.pop() is None
    for ours, field in zip(picked, items, strict=True):
        np.testing.assert_array_equal(ours, field[indices], strict=True)

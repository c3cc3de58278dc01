import jax
import numpy as np

from matinee.agents.minibatches import as_sequences, deal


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

import chex
import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from matinee.utils import RunningStatistics, observation_metrics
from matinee.utils.joining import Joining

SHAPES = st.sampled_from([(), (1,), (3,), (2, 2), (0,), (1025,)])


@settings(max_examples=5)
@given(st.lists(st.tuples(SHAPES, st.sampled_from("fffi")), min_size=20, max_size=30))
def test_a_split_undoes_a_join(leaves):
    rng = np.random.default_rng(0)
    tree = [rng.integers(99, size=(2, *shape)).astype(kind) for shape, kind in leaves]
    joining = Joining(tree, 1)

    @jax.jit
    def both_ways(tree):
        joined = joining.join(tree)
        return joined, joining.split(joined), joining.split(joined, to_keep=True)

    joined, *results = jax.device_get(both_ways(tree))
    chex.assert_trees_all_equal(tree, joining.split(joined), *results)


def test_many_leaves_have_the_statistics_of_each_alone():
    rng = np.random.default_rng(0)
    shapes = [(), (2,), (2, 3)] * 4
    batch = {str(i): np.float32(rng.normal(i, i + 1, (16, *s))) for i, s in enumerate(shapes)}
    assert len(Joining(batch, 1).join(batch)) == 1

    @jax.jit
    def measure(batch):
        statistics = RunningStatistics.init({path: x[0] for path, x in batch.items()}).update(batch)
        return statistics.mean, statistics.std, observation_metrics(batch, np.full(16, 1 / 16))

    mean, std, metrics = measure(batch)
    chex.assert_trees_all_close(mean, {path: x.mean(0) for path, x in batch.items()}, atol=1e-5)
    chex.assert_trees_all_close(std, {path: x.std(0) for path, x in batch.items()}, rtol=1e-5)
    spreads = np.concatenate([x.std(0).ravel() for x in batch.values()])
    np.testing.assert_allclose(metrics["observations_std"], spreads.mean(), rtol=1e-5)

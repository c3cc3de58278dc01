"""Hypothesis strategies for Gymnasium spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

_shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
_some_axes = st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple)
_whole = st.sampled_from([np.int8, np.int32, np.int64])
_starts = st.integers(-3, 3)

_leaves = st.one_of(
    st.builds(
        spaces.Box,
        st.sampled_from([-np.inf, -2.0, 0.0]),
        st.sampled_from([np.inf, 0.5, 3.0]),
        _shapes,
        st.sampled_from([np.float16, np.float32, np.float64]),
    ),
    st.builds(spaces.Box, st.just(0), st.just(1), _shapes, st.sampled_from([bool, np.uint8])),
    st.builds(spaces.Box, _starts, st.just(7), _shapes, _whole),
    st.builds(spaces.Discrete, st.integers(1, 4), start=_starts),
    st.builds(
        lambda shape, dtype, start: spaces.MultiDiscrete(
            2 + np.indices(shape).sum(0), dtype, start=start - np.indices(shape).sum(0)
        ),
        _some_axes,
        _whole,
        _starts,
    ),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | _some_axes),
)

any_space = st.recursive(
    _leaves,
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        st.lists(parts, min_size=1, max_size=3).map(spaces.OneOf),
        # As pairs, which keeps the keys out of order.
        st.lists(parts, min_size=1, max_size=3).map(
            lambda x: spaces.Dict(list(zip("zam", x, strict=False)))
        ),
    ),
    max_leaves=5,
)

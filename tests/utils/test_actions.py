import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from matinee.utils import Action, ActionLayout, Argument, Category, EnvSpec, Real


def sent(leaf, values):
    values = np.float32(values)
    action = Action(values, np.zeros((len(values), 0), np.int32))
    return np.asarray(ActionLayout(EnvSpec(Real(), leaf)).to_environment(action))


def test_uneven_bounds():
    result = sent(Real(2, [0, -0.1], [5, 0.1]), [[-1, -1], [0, 0], [1, 1], [7, -7]])
    np.testing.assert_allclose(result, [[0, -0.1], [2.5, 0], [5, 0.1], [5, -0.1]], atol=1e-7)


def test_infinite_bounds_invent_no_range():
    leaf = Real(4, [-np.inf, 0, -1, -np.inf], [np.inf, np.inf, 1, 2])
    result = sent(leaf, [[-500] * 4, [0] * 4, [500] * 4])
    expected = [[-500, 0, -1, -498], [0, np.log(2), 0, 2 - np.log(2)], [500, 500, 1, 2]]
    np.testing.assert_allclose(result, expected, atol=1e-6)


def test_whole_numbers_share_the_range_equally():
    result = sent(Real(1, 2, 5, "int64"), np.linspace(-0.999, 0.999, 400)[:, None])
    assert np.bincount(result[:, 0]).tolist() == [0, 0, 100, 100, 100, 100]


@given(st.floats(-1e6, 1e6), st.floats(0.5, 1e6), st.floats(-3, 3))
def test_float64_bounds_hold(low, width, value):
    result = sent(Real(1, low, low + width, "float64"), [[value], [-1], [1]]).astype(float)
    assert (result >= low).all() and (result <= low + width).all()


def test_categories_keep_their_start_and_shape():
    spec = EnvSpec(Real(), {"b": Category([[2, 3]], start=[[5, -1]]), "a": Category(4)})
    action = ActionLayout(spec).to_environment(Action(np.zeros(0), np.array([3, 1, 0])))
    assert (action["a"], action["b"].tolist()) == (3, [[6, -1]])


def test_usage_follows_the_choice():
    actions = {"kind": Category(3, start=1), "tool": Category(2), "xy": Real(2)}
    arguments = Argument("xy", "kind", (1, 2), element=1), Argument("tool", "kind", (3,))
    layout = ActionLayout(EnvSpec(Real(), actions, arguments=arguments))
    dimensions, branches = layout.usage(np.float32([0.2, 0.3, 0.5, 1, 0]))
    np.testing.assert_allclose([dimensions, branches], [[1, 0.5], [1, 0.5]])

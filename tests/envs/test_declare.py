from types import SimpleNamespace

import numpy as np
import pytest

from matinee import MatineeError
from matinee.envs import EnvSettings
from matinee.envs.declare import declare
from matinee.utils import Argument, Category, Entities, EnvSpec, Image, Real

SPEC = EnvSpec(
    {
        "camera": Image((6, 6, 6)),
        "depth": Real((2, 8, 8), 0, 10),
        "state": {"foes": Real((5, 3)), "hp": Real()},
    },
    {"kind": Category(3), "xy": Real(2, [-np.inf, 0], [np.finfo("float32").max, 5])},
)


def declared(env=None, **settings):
    return declare(SPEC, EnvSettings(**settings), env)


def test_no_declaration_changes_nothing():
    assert declared() == SPEC


def test_images_can_be_declared_and_undeclared():
    spec = declared(images={"camera": "channels_first", "depth": "channels_first"})
    assert spec.observation["camera"] == Image((6, 6, 6), "uint8", True, 255)
    assert spec.observation["depth"] == Image((2, 8, 8), "float32", True, 10)
    assert EnvSpec.from_json(spec.to_json()) == spec
    assert declared(images={"camera": "no"}).observation["camera"] == Real(
        (6, 6, 6), 0, 255, "uint8"
    )


def test_entities_privileged_arguments_and_bounds():
    spec = declared(
        entities=["state/foes"],
        privileged=["state"],
        arguments={"xy[1]": "kind = 1, 2"},
        action_bounds=(-2, 2),
    )
    assert spec.observation["state"]["foes"] == Entities((5, 3))
    assert spec.privileged == ("state/foes", "state/hp")
    assert spec.arguments == (Argument("xy", "kind", (1, 2), 1),)
    assert spec.action["xy"] == Real(2, [-2, 0], [2, 5])


def test_settings_replace_the_environments_own_declarations():
    env = SimpleNamespace(privileged="depth", arguments={"xy": "kind=0"}, entities=["state/foes"])
    spec = declared(env)
    assert spec.privileged == ("depth",) and spec.arguments == (Argument("xy", "kind", (0,)),)
    assert declared(env, privileged=(), arguments={}, entities=()) == SPEC


def test_a_declaration_in_another_form_is_taken_or_refused_but_never_dropped():
    assert declared(SimpleNamespace(privileged={"depth"})).privileged == ("depth",)
    bounded = declared(SimpleNamespace(action_bounds=np.array([-2, 2])))
    assert bounded == declared(action_bounds=(-2, 2)) != SPEC
    with pytest.raises(MatineeError, match="privileged cannot be"):
        declared(SimpleNamespace(privileged=[1]))


def test_attributes_that_only_share_a_name_are_no_declarations():
    assert declared(SimpleNamespace(entities=[object()], images={"wall": np.zeros(3)})) == SPEC


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"images": {"camra": "no"}}, "Did you mean 'camera'"),
        ({"images": {"state/hp": "channels_last"}}, "'state/hp' is misdeclared"),
        ({"entities": ["depth"]}, r"'depth' is misdeclared.*\(count, features\)"),
        ({"privileged": [""]}, "would see nothing"),
        ({"arguments": {"xy": "kind"}}, 'as in "kind=0"'),
        ({"arguments": {"xy": "kind=3"}}, "takes 0 to 2"),
        ({"arguments": {"xy[2]": "kind=0"}}, "no element 2"),
        ({"arguments": {"kind": "xy=0"}}, "not a single discrete choice"),
        ({"action_bounds": (1, -1)}, "lower bound first"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(MatineeError, match=message):
        declared(**settings)

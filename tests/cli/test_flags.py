"""Flags mean what the same words would in a file."""

import shlex

import pytest

from matinee import MatineeError
from matinee.agents.ppo.settings import PPOSettings
from matinee.cli.flags import Parser
from matinee.training.settings import RunSettings


@pytest.fixture(scope="module")
def read():
    parser = Parser("train")
    parser.add_settings("the run", RunSettings)
    parser.add_settings("PPO", PPOSettings)
    return lambda line: parser.read(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--env-args a=no b=Off c=None d=yes", {"a": False, "b": False, "c": None, "d": True}),
        ("""--env-args "a='no'" 'b={c: no}'""", {"a": "no", "b": {"c": False}}),
        ("--env-args a=#fff b=*.xml 'c=x: y'", {"a": "#fff", "b": "*.xml", "c": "x: y"}),
        ("--env_args a=1e-3 --env-args 'b=(1,2)'", {"a": 0.001, "b": [1, 2]}),
        ("--eval-env-args '{a: off}'", {"a": False}),
        ("--images camera=no", {"camera": "no"}),
        ("--arguments xy=kind=1,2", {"xy": "kind=1,2"}),
        ("--sweep learning_rate=1e-3,0.01", {"learning_rate": [0.001, 0.01]}),
        ("--privileged 01 on", ["01", "on"]),
        *((f"--hidden {x}", [64, 32]) for x in ("64,32", "64, 32", "[64, 32]", "'(64, 32)'")),
        ("--critic-hidden none", None),
        ("--action-bounds -1e-2 1e-2", [-0.01, 0.01]),
        *((f"--steps {x}", 500_000) for x in ("500k", "0.5M", "5e5", "500,000")),
        ("\u2013seed=3", 3),
        *((x, False) for x in ("--stagger false", "--stagger=no", "--no_stagger")),
        *((x, True) for x in ("--residual True", "--no-residual off")),
    ],
)
def test_a_flag_is_read_as_it_was_meant(read, line, expected):
    assert repr(list(read(line).values())) == repr([expected])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lr 1e-3", "Did you mean '--learning-rate'"),
        ("--total_timesteps=5", "Did you mean '--steps'"),
        ("-seed 1", "Did you mean '--seed'"),
        ("--env-args a=false,b=2", "env_args.a cannot be 'false,b=2'"),
        ("--env-args 'a=no b=2'", "env_args.a cannot be 'no b=2'"),
        ("--env-args g=9,81", "env_args.g cannot be '9,81'"),
        ("--hidden 1,024", "a comma parts its items"),
        ("--seeds 3e9", "seeds cannot be 3000000000"),
        ("--quiet=maybe", "ignored explicit argument"),
        ("--env-args 'a=[&a [*a]]'", "within its own anchor"),
        pytest.param("--env-args a=" + "[" * 500, "nested more than 64", id="deep"),
    ],
)
def test_a_mistake_is_named(read, line, message):
    with pytest.raises(MatineeError, match=message) as error:
        read(line)
    assert len(str(error.value)) < 400

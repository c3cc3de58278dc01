"""The one validation that Python, flags and files share."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from matinee import MatineeError
from matinee.agents.ppo.settings import PPOSettings
from matinee.agents.sac.settings import SACSettings
from matinee.training.settings import RunSettings
from matinee.utils.errors import unknown
from matinee.utils.settings import check, hints

KINDS = (RunSettings, PPOSettings, SACSettings)
HINTS = {name: hint for kind in KINDS for name, hint in hints(kind).items()}


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("steps", ["1.5M", "1500k", "1,5 m", "1.5e6", 1.5e6, "1_500_000"], 1_500_000),
        ("steps", ["1,500,000", "1.500.000", "1 500 000", "1'500'000"], 1_500_000),
        ("steps", ["8.2B", 8.2e9], 8_200_000_000),
        ("capacity", ["4.1M"], 4_100_000),  # 4.1 * 1e6 is not whole
        ("gamma", ["0,99", "9.9e-1", np.float64(0.99)], 0.99),
        ("hidden", [64, "64", np.int32(64), [64.0]], (64,)),
        ("hidden", ["64,1k", "64 1000", "(64, 1000)", np.array([64, 1000])], (64, 1000)),
        ("privileged", ["arm camera"], ("arm camera",)),
        ("activation", ["ReLU"], "relu"),
        ("layer_norm", ["None", "off", False], "none"),
        ("images", [{"a": False}], {"a": "no"}),
        ("memory", ["none", None], None),
        ("env_args", [{"a": "no", "b": "1e3"}], {"a": "no", "b": "1e3"}),
    ],
)
def test_values_are_read_as_they_were_meant(name, values, expected):
    assert {repr(check(name, value, HINTS[name])) for value in values} == {repr(expected)}


@given(st.integers(1, 10**15))
def test_a_count_is_exact_however_it_is_written(count):
    for text in (f"{count:,}", f"{count:_}", f"{count}.0", f"{count // 1000}.{count % 1000:03}k"):
        assert check("steps", text, HINTS["steps"]) == count


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("steps", "500.000", "thousands or decimals"),
        ("observation_limit", "1,000", "thousands or decimals"),
        ("hidden", "1,024", "a comma parts its items"),
        ("steps", "1.0005k", "fractional"),
        ("learning_rate", "1m", "valid number"),
        ("sweep", {"gamma": [True]}, "should be a number"),
        ("warmup", 3e9, "at most 2,147,483,647"),
        ("steps", 1e30, "at most 1,000,000,000,000,000"),
        ("hidden", [64, 10**6], "at most 65,536"),
        ("hidden", [64] * 10**4, "at most 256 items"),
        ("learning_rate", 1e39, "float32"),
        ("initial_std", 1e-50, "float32"),
        ("action_bounds", (-1e300, 1), "float32"),
        pytest.param("seed", 10**5000, "bits", id="huge"),
        pytest.param("gamma", "9" * 10**5, "finite", id="long"),
    ],
)
def test_a_refusal_is_short_and_names_the_cause(name, value, message):
    with pytest.raises(MatineeError, match=f"{name} cannot be .*{message}") as error:
        check(name, value, HINTS[name])
    assert len(str(error.value)) < 400


@pytest.mark.parametrize(
    "name", sorted(name for name in HINTS if "int" in repr(HINTS[name]).replace("Interval", ""))
)
def test_every_whole_number_has_a_limit(name):
    with pytest.raises(MatineeError, match=r"at most|below"):
        check(name, 2**62, HINTS[name])


@pytest.mark.parametrize(
    ("kind", "names", "expected"),
    [
        (PPOSettings, "lr LR learning_rte learningrate", "learning_rate"),
        (PPOSettings, "n_steps num_steps unroll_length", "rollout"),
        (PPOSettings, "ent_coef entropy_cost beta", "entropy"),
        (PPOSettings, "batch_size num_minibatches", "minibatches"),
        (PPOSettings, "net_arch hidden_units", "hidden"),
        (PPOSettings, "gama gamam discount", "gamma"),
        (SACSettings, "batch_size", "batch"),
        (SACSettings, "ent_coef", "initial_temperature"),
        (RunSettings, "total_timesteps num_timesteps step", "steps"),
        (RunSettings, "n_envs numenvs", "num_envs"),
    ],
)
def test_the_setting_that_was_meant_is_suggested(kind, names, expected):
    for name in names.split():
        with pytest.raises(MatineeError, match=f"Did you mean '{expected}'"):
            kind(**{name: 1})


@pytest.mark.parametrize(
    "name", ["cuda", "render", "track", "use_sde", "reward_scaling", "speed_up"]
)
def test_nothing_far_fetched_is_suggested(name):
    assert "Choose from: action_bounds, " in str(unknown("setting", name, HINTS))


def test_a_setting_of_something_else_is_named():
    with pytest.raises(MatineeError, match="that is num_envs, which cannot be given here"):
        PPOSettings(n_envs=4)


def test_a_message_stays_short_whatever_the_name_and_the_choices():
    assert len(str(unknown("task", "x" * 10**6, map(str, range(5000))))) < 1500


def test_an_alias_reads_text_as_its_type_does():
    type Steps = int
    assert check("steps", "10k", Steps) == 10_000

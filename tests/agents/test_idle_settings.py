"""A setting is honoured or refused, and never ignored."""

import dataclasses

import optax
import pytest

from matinee.agents import PPO, SAC
from matinee.utils import Category, EnvSpec, Image, MatineeError, Real

NUMBERS = EnvSpec({"goal": Real(2), "state": Real(3)}, Real(1, -1, 1))
GOALS = dataclasses.replace(NUMBERS, goals=("goal",))
GRID, PICTURE = (EnvSpec(Image((side, side, 3)), Category(2)) for side in (7, 64))
SGD, FALLING = optax.sgd(0.1), optax.linear_schedule(1e-3, 0, 100)


@pytest.mark.parametrize(
    ("agent", "spec", "name"),
    [
        (PPO(goal_conditioning="hyper"), NUMBERS, "goal_conditioning"),
        (SAC(goal_conditioning="hyper", hidden=()), GOALS, "goal_conditioning"),
        (
            PPO(goal_conditioning="hyper"),
            dataclasses.replace(GOALS, privileged=("goal",)),
            "goal_conditioning",
        ),
        (PPO(optimizer=SGD, learning_rate=1e-3), NUMBERS, "learning_rate"),
        (SAC(optimizer=SGD, schedule="linear"), NUMBERS, "schedule"),
        (PPO(learning_rate=FALLING, schedule="linear"), NUMBERS, "schedule"),
        (PPO(memory_size=64), NUMBERS, "memory_size"),
        (SAC(sequence=8), NUMBERS, "sequence"),
        (SAC(burn_in=4), NUMBERS, "burn_in"),
        (PPO(memory="gru", sequence=64, rollout=16), NUMBERS, "sequence"),
        (PPO.classic(observation_limit=5), NUMBERS, "observation_limit"),
        (PPO(encoder_width=64), NUMBERS, "encoder_width"),
        (PPO(encoder_width=64), GRID, "encoder_width"),
        (PPO(encoder_width=64, encoder={"builtin": "nature", "width": 8}), PICTURE, "width"),
        (PPO(initial_std=10), NUMBERS, "initial_std"),
    ],
)
def test_a_setting_that_can_have_no_effect_is_refused(agent, spec, name):
    with pytest.raises(MatineeError, match=f"{name}=.* would be ignored"):
        agent.resolve(spec, 4).refuse_idle_settings(spec)


@pytest.mark.parametrize(
    ("agent", "spec"),
    [
        *((kind(optimizer=SGD), NUMBERS) for kind in (PPO, SAC, PPO.classic, SAC.classic)),
        (SAC(learning_rate=FALLING), NUMBERS),
        (PPO(goal_conditioning="hyper"), GOALS),
        (SAC(memory="lstm", memory_size=64, sequence=8, burn_in=4), NUMBERS),
        (PPO(memory="gru", sequence=4096), NUMBERS),
        (PPO(encoder_width=64), PICTURE),
        (PPO(encoder_width=64, encoder="small"), GRID),
        (PPO(encoder_width=64, encoder={"state": "mlp"}), NUMBERS),
        (PPO(initial_std=0.3, squash=True), GRID),
    ],
)
def test_what_a_run_records_can_start_another(agent, spec):
    recorded = agent.for_accelerator(spec, 10**8, 4, 4)[0].resolve(spec, 4)
    assert type(agent)(**vars(recorded)).resolve(spec, 4) == recorded
    recorded.refuse_idle_settings(spec)


def test_the_record_of_an_own_optimizer_has_no_rate_and_no_decay():
    agent = PPO(optimizer=SGD).resolve(NUMBERS, 4)
    assert (agent.learning_rate, agent.schedule) == (None, "constant")
    assert PPO().resolve(NUMBERS, 4).schedule == "linear"


def test_a_default_rollout_holds_a_whole_sequence():
    assert PPO(memory="gru", sequence=256).resolve(NUMBERS, 16).rollout == 256


def test_automatic_layer_norm_is_the_same_before_it_is_resolved():
    sizes = {"hidden": (8,), "activation": "relu"}
    assert SAC(**sizes).network(NUMBERS).layer_norm == ("critic",)
    assert PPO(**sizes).network(PICTURE).layer_norm == ("actor", "critic")

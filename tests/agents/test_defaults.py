"""The sizes that the agents choose from the device, the spec and the budget."""

import dataclasses
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax_toys import Toil

import matinee
from matinee.agents import PPO, SAC
from matinee.envs.lanes import Physics
from matinee.training import RunSettings
from matinee.training.hardware.devices import size_compiled
from matinee.training.launching.grid_plan import as_program, plan_grid
from matinee.utils import Argument, Category, EnvSpec, Image, Real, assume_platform

ROBOT = EnvSpec({"state": Real(48), "more": Real(123)}, Real(12, -1, 1), privileged=("more",))
SPECS = st.sampled_from([ROBOT, EnvSpec(Real(4), Category(2)), EnvSpec(Image((64, 64, 3)), Real())])
BUDGETS = st.floats(4, 10).map(lambda exponent: int(10**exponent))


def sized(agent, spec, steps, num_envs=None, most=2**15):
    agent, num_envs = agent.for_accelerator(spec, steps, num_envs, most)
    return agent.resolve(spec, num_envs), num_envs


def test_a_long_run_on_a_robot_gets_the_tuned_recipe():
    agent, num_envs = sized(PPO(), ROBOT, 40_000_000)
    assert (num_envs, agent.rollout, agent.epochs, agent.minibatches) == (4096, 16, 4, 16)
    assert (agent.hidden, agent.activation, agent.initial_std) == ((512, 256, 128), "swish", 0.3)
    assert (agent.learning_rate, agent.gamma, agent.entropy) == (5e-4, 0.97, 0.01)


@pytest.mark.parametrize(("uses", "sizes"), [(6, (2048, 8)), (2, (6144, 14)), (1, (8192, 16))])
def test_ppos_phase_grows_as_fewer_options_use_an_argument(uses, sizes):
    action, argument = {"kind": Category(6), "x": Real()}, Argument("x", "kind", (*range(uses),))
    agent = PPO().resolve(EnvSpec(Real(4), action, arguments=(argument,)), 16)
    assert (16 * agent.rollout, agent.minibatches) == sizes


@given(SPECS, BUDGETS, st.sampled_from([None, "lstm"]))
def test_ppo_has_as_many_phases_as_on_a_cpu_or_at_least_512(spec, steps, memory):
    agent, num_envs = sized(PPO(memory=memory), spec, steps)
    on_cpu = PPO(memory=memory).resolve(spec, 16)
    assert steps / (agent.rollout * num_envs) >= min(steps / (on_cpu.rollout * 16), 512)
    assert math.log2(num_envs).is_integer()
    assert agent.rollout >= agent.sequence or not memory


@given(SPECS, BUDGETS)
def test_sac_has_as_many_updates_as_on_a_cpu_or_at_least_130_thousand(spec, steps):
    agent, num_envs = sized(SAC(), spec, steps)
    assert agent.updates_per_step * steps >= min(0.5 * steps, 130_000)
    assert agent.warmup <= max(steps / 100, 1000) and num_envs <= 1024


@given(SPECS, BUDGETS, st.integers(1, 5000))
def test_sac_discards_few_updates_with_any_number_of_environments(spec, steps, num_envs):
    agent, _ = sized(SAC(), spec, steps, num_envs)
    assert agent.updates_per_step * agent.rollout * num_envs >= 4


@given(SPECS, BUDGETS)
def test_a_users_settings_stand_and_recorded_ones_do_not_move(spec, steps):
    own = {"hidden": (5,), "learning_rate": 0.1, "rollout": 3, "gamma": 0.5}
    for kind in (PPO, SAC):
        agent, num_envs = sized(kind(**own), spec, steps, num_envs=2)
        assert num_envs == 2 and {name: getattr(agent, name) for name in own} == own
        recorded, num_envs = sized(kind(), spec, steps)
        assert sized(recorded, spec, 1000 * steps, num_envs) == (recorded, num_envs)
        assert sized(kind.classic(), spec, steps)[0].hidden == kind.classic().hidden


@pytest.mark.parametrize("kind", [PPO, SAC])
def test_a_classic_agent_has_one_environment_unless_given_more(kind, platform):
    agent = dataclasses.replace(kind.classic(), gamma=0.9).with_defaults(critic_hidden=(4,))
    lanes = matinee.make_env(Toil())
    for given_envs, expected in [(None, 1), (8, 8)]:
        settings = RunSettings(steps=10**8, num_envs=given_envs)
        assert size_compiled(agent, lanes, settings)[2] == expected
    assert (agent.default_envs, PPO().default_envs, SAC().default_envs) == (1, 16, 4)


@pytest.mark.parametrize(
    ("platform", "is_physics", "settings", "expected"),
    [
        ("cpu", True, {}, (None, 16)),
        ("gpu", False, {}, (300_000, 64)),
        ("gpu", True, {}, (40_960_000, 4096)),
        ("gpu", True, {"steps": 1000}, (1000, 64)),
        ("gpu", False, {"steps": 10**8, "seeds": 2048}, (10**8, 16)),
    ],
)
def test_a_run_is_sized_by_its_device_steps_and_seeds(platform, is_physics, settings, expected):
    class Road(Toil):  # whose own names must not be taken for ours
        num_lanes, num_envs, physics = 3, 3, Physics() if is_physics else "arcade"

    with assume_platform(platform):
        lanes = matinee.make_env(Road(step_work=5000))
        _, chosen, num_envs = size_compiled(PPO(), lanes, RunSettings(**settings))
    assert (chosen.steps, num_envs) == expected
    assert chosen.devices == (1 if is_physics else None)  # on this CPU, more could deadlock


def test_the_arms_of_a_grid_get_the_same_sizes_however_many_share_their_program():
    settings = RunSettings(steps=10**8, seeds=5, grid={"max_grad_norm": [0.5, 1, None]})
    with assume_platform("gpu"):
        lanes, programs = matinee.make_env(Toil()), plan_grid(PPO(), Toil, settings).programs
        own = [as_program(arms, setups, setups[0]).settings for arms, setups in programs]
        assert [(x.seeds, size_compiled(PPO(), lanes, x)[2]) for x in own] == [
            (10, 4096),
            (5, 4096),
        ]

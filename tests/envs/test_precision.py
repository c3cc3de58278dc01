from functools import partial

import numpy as np
import pytest
from gym_toys import Streaming
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from matinee import MatineeError, make_env
from matinee.envs.lanes import describe_fault, faults


def run(steps=300, vectorised=False, trained=None, **task):
    make = partial(Streaming, **task)
    env = VectorWrapper(SyncVectorEnv([make] * 2)) if vectorised else make
    lanes = make_env(env, 2, trained=trained)
    lanes.reset([0, 1])
    for _ in range(steps):
        step = lanes.step(np.zeros(2, int))
    return lanes.spec, step


def cue(random):
    return random.choice([-1, 1])


@pytest.mark.parametrize("vectorised", [False, True])
@pytest.mark.parametrize(
    "task, message",
    [
        ({"observe": lambda t, r: [r.normal(), 1.7e9 + cue(r)]}, r"\[1\] varies by 2 .* Subtract"),
        ({"observe": lambda t, r: [1.7e9 + t + cue(r) / 2]}, "Subtract the offset"),
        ({"observe": lambda t, r: [1.7e9 + cue(r)], "dtype": np.float32}, "Subtract the offset"),
        ({"observe": lambda t, r: [2**40 + cue(r)], "dtype": np.int64}, "Subtract the offset"),
        ({"observe": lambda t, r: [1 + 1e-9 * cue(r), 0]}, "Subtract the offset"),
        ({"observe": lambda t, r: [1e-50 * cue(r), r.normal()]}, r"\[0\] varies .* Scale it up"),
        ({"observe": lambda t, r: [1e-50 * (2 + cue(r))]}, "Scale it up"),
        ({"observe": lambda t, r: [1e300]}, r"observation\[0\] is 1e\+300.* Scale it down"),
        ({"pay": lambda t, r: 1e9 + cue(r)}, "reward varies by 2 from 999999999.* Subtract"),
        ({"pay": lambda t, r: 1e-50 * (cue(r) > 0)}, "reward varies .* Scale it up"),
        ({"pay": lambda t, r: 1e300}, r"reward is 1e\+300"),
    ],
)
def test_what_float32_would_lose_is_refused(vectorised, task, message):
    with pytest.raises(MatineeError, match=message):
        run(vectorised=vectorised, **task)


@pytest.mark.parametrize(
    "value",
    [
        lambda t, r: r.normal(),
        lambda t, r: 1.7e9 + 1e6 * r.normal(),
        lambda t, r: 1.7e9 + 1,
        lambda t, r: 1e-30 * r.normal(),
        lambda t, r: 1e30 * r.normal(),
        lambda t, r: 0.42 + 1e-9 * r.normal(),  # a body at rest
        lambda t, r: 101325 + 1e-6 * r.normal(),
        lambda t, r: np.exp(-(r.uniform(10, 30) ** 2)),  # the tail of a bell curve
        lambda t, r: 1e6 + t,
    ],
)
def test_ordinary_values_pass_as_observation_and_as_reward(value):
    _, step = run(observe=lambda t, r: [value(t, r), r.normal()], pay=value)
    assert step.valid.all()


def test_a_loss_that_begins_late_is_found_on_a_sampled_step():
    with pytest.raises(MatineeError, match="Subtract the offset"):
        run(2400, observe=lambda t, r: [1.7e9 + (t > 400), r.normal()])


def test_a_trained_agent_goes_on_with_what_it_had():
    task = {"observe": lambda t, r: [1.7e9 + cue(r)]}
    spec, _ = run(1, **task)
    assert run(trained=spec, **task)[1].valid.all()


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_later_overflow_is_a_fault_that_may_be_dropped():
    spec, step = run(5, observe=lambda t, r: [1e300 if t == 5 else 1.0])
    assert not step.valid.any()
    assert "too large for float32" in describe_fault(spec, faults(spec)[step.fault[0]])

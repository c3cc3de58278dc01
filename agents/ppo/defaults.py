"""The sizes that PPO chooses for the settings that were left open."""

import math
from typing import Any

from ...utils.actions import ActionLayout
from ...utils.specs import EnvSpec, has_images
from ..settings import power_of_two_below

# A small network, and many gradient steps on every sample.
SHORT_RUN: dict[str, Any] = {
    "hidden": (64, 64),
    "activation": "tanh",
    "learning_rate": 1e-3,
    "gamma": 0.995,
    "gae_lambda": 0.97,
    "entropy": 0.0,
    "initial_std": 0.6,
}
SHORTEST_ROLLOUT = 32
_SHORT_PHASE, _MINIBATCHES, _MOST_GROWTH = 2048, 8, 4

# A wide network, and few gradient steps on large minibatches.
_LONG_RUN: dict[str, Any] = {
    "hidden": (512, 256, 128),
    "activation": "swish",
    "learning_rate": 5e-4,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "entropy": 0.005,
    "initial_std": 0.3,
    "epochs": 4,
    "minibatches": 16,
}
# A privileged critic marks a robot that is trained for transfer. Such tasks shape their rewards
# at every step, and MuJoCo Playground tunes them to a short horizon.
_PRIVILEGED = {"gamma": 0.97, "entropy": 0.01}
_FEWEST_ENVS, _LONG_ROLLOUT = 64, 16
_LEAST_PHASES = 512
_LONG_PHASE, _LARGEST_PHASE = 2**14, 2**16  # steps


def least_phase(spec: EnvSpec) -> tuple[int, int]:
    """The steps and the minibatches of a learning phase in a short run."""
    # An argument learns only from the steps that choose it. On too few of those it lags, and its
    # option is dropped before it has had a chance. So the rarest gets a whole phase's worth.
    layout = ActionLayout(spec)
    shares = [
        len(x.options) / layout.branches[layout.slices[x.choice].start] for x in spec.arguments
    ]
    growth = min(1 / min(shares, default=1), _MOST_GROWTH)
    return round(_SHORT_PHASE * growth), round(_MINIBATCHES * math.sqrt(growth))


def accelerator_sizes(spec: EnvSpec, steps: int, most_envs: int) -> tuple[int, int, dict[str, Any]]:
    """For a run of `steps`: the steps of a learning phase, the rollout, and further settings.

    A phase is the largest power of two that leaves the run enough of them.
    """
    affordable = power_of_two_below(steps // _LEAST_PHASES)
    largest = _LONG_PHASE if has_images(spec) else _LARGEST_PHASE
    phase = max(min(affordable, largest, most_envs * _LONG_ROLLOUT), least_phase(spec)[0])
    if phase < _LONG_PHASE:
        # As on a CPU, the larger phase that arguments need comes from longer rollouts.
        return phase, least_phase(spec)[0] // _FEWEST_ENVS, {}
    if has_images(spec):  # the encoder fills the device, and the layers after it can stay small
        return phase, SHORTEST_ROLLOUT, {"minibatches": _LONG_RUN["minibatches"]}
    return phase, _LONG_ROLLOUT, _LONG_RUN | (_PRIVILEGED if spec.privileged else {})

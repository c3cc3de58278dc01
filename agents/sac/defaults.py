"""The sizes that SAC chooses for the settings that were left open."""

import math
from typing import Any

from ...utils.actions import ActionLayout
from ...utils.specs import EnvSpec, Image, has_images, leaves
from ..off_policy.defaults import SHORT_RUN

BINS = 101
LEAST_TEMPERATURE = 0.01
LARGE: dict[str, Any] = {
    "hidden": (256, 256),
    "critic_hidden": (512, 512, 512),
    "batch": 256,
    "updates_per_step": 2.0,
    "learning_rate": 5e-4,
}

_NARROWEST, _WIDEST, _WIDTH_STEP = 128, 384, 32
_NUMBERS_AT_NARROWEST = 8
_UPDATES_OF_A_RUN = 100_000
_FEWEST_UPDATES, _MOST_UPDATES = 0.5, 2.0  # for each action
_LONGEST_TARGET = 3
_HORIZONS_PER_EPISODE, _LEAST_GAMMA, _MOST_GAMMA = 5, 0.95, 0.99


def critic_width(spec: EnvSpec) -> int:
    """It grows as the root of the numbers that a critic reads. An image has an encoder instead."""
    seen = [leaf for leaf in leaves(spec.observation).values() if not isinstance(leaf, Image)]
    numbers = sum(math.prod(leaf.shape) for leaf in seen) + ActionLayout(spec).dimensions
    width = _NARROWEST * math.sqrt(numbers / _NUMBERS_AT_NARROWEST)
    return min(max(_WIDTH_STEP * round(width / _WIDTH_STEP), _NARROWEST), _WIDEST)


def updates_per_step(spec: EnvSpec, actions: int) -> float:
    """More where steps are few and the task is large, and fewer where each is costly."""
    most = _FEWEST_UPDATES if has_images(spec) else critic_width(spec) / _NARROWEST
    return round(max(min(_UPDATES_OF_A_RUN / actions, most, _MOST_UPDATES), _FEWEST_UPDATES), 2)


def initial_temperature(updates: float, learning_rate: object) -> float:
    """Up to 1, as the run has the updates to cool down from it.

    A policy that is sharp from the start keeps the first gait that its young critics overrate. The
    temperature's logarithm falls by the learning rate in each update, so cooling takes about a
    twentieth of the run at most.
    """
    if isinstance(learning_rate, float):
        updates *= min(learning_rate / SHORT_RUN["learning_rate"], 1)
    return round(LEAST_TEMPERATURE ** max(1 - updates / _UPDATES_OF_A_RUN, 0), 3)


def n_step(spec: EnvSpec) -> int:
    """Longer as more of the action is discrete, since a target can stop before a stale option."""
    layout = ActionLayout(spec)
    share = len(layout.branches) / (len(layout.branches) + layout.dimensions)
    return 1 + round((_LONGEST_TARGET - 1) * share)


def gamma(time_limit: int | None) -> float:
    """Its horizon, 1 / (1 - gamma), is a fifth of an episode, and between 20 and 100 actions."""
    fitting = 1 - _HORIZONS_PER_EPISODE / (time_limit or math.inf)
    return round(min(max(fitting, _LEAST_GAMMA), _MOST_GAMMA), 4)

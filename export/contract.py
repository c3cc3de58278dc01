"""An environment's spec in Unity's terms."""

from typing import NamedTuple, Self, get_args

import numpy as np

from ..envs.unity.versions import Engine
from ..envs.unity.versions import UnitySupport as UnitySupport
from ..envs.unity.versions import unity_support as unity_support
from ..utils.errors import MatineeError, unknown
from ..utils.specs import Category, Entities, EnvSpec, Image, Leaf, Real, branch_sizes, flat, leaves

VERSION = 3  # of Unity's contract for policies


def check_engine(engine: str | None) -> None:
    if engine is not None and engine not in get_args(Engine):
        raise unknown("engine", engine, get_args(Engine))


class Contract(NamedTuple):
    """What Unity compares a model with."""

    sensors: tuple[tuple[int, ...], ...]  # the shape of each input, without the batch
    continuous: int
    branches: tuple[int, ...]

    @classmethod
    def of(cls, spec: EnvSpec) -> Self:
        actions = leaves(spec.action)
        for path, leaf in actions.items():
            if isinstance(leaf, Category) and np.any(flat(leaf, "start")):
                raise MatineeError(
                    f"Unity counts options from 0, but the action {path!r} is {leaf}. "
                    "Train with start=0, or export the generic form."
                )
        sensors = tuple(_sensor(path, leaf) for path, leaf in sensor_leaves(spec).items())
        continuous = sum(len(flat(x, "low")) for x in actions.values() if isinstance(x, Real))
        return cls(sensors, continuous, branch_sizes(spec.action))


def sensor_leaves(spec: EnvSpec) -> dict[str, Leaf]:
    """The leaves that have an input, in order.

    A tuple is a game's list of sensors. Unity feeds those by place and wants an input for each, so
    a privileged one keeps an input that nothing reads.
    """
    return leaves(spec.observation if isinstance(spec.observation, tuple) else spec.visible)


def _sensor(path: str, leaf: Leaf) -> tuple[int, ...]:
    if isinstance(leaf, Image):
        if len(leaf.shape) == 2:
            return (1, *leaf.shape)
        return leaf.shape if leaf.channels_first else (leaf.shape[2], *leaf.shape[:2])
    if isinstance(leaf, Real | Entities) and len(leaf.shape) <= 2:
        return leaf.shape or (1,)
    raise MatineeError(
        f"No Unity sensor gives the observation {path!r}, which is {leaf}. Sensors give a Real "
        "with one or two axes, an Image or Entities. Train on those, or export the generic form."
    )

"""An environment's spec in Unity's terms, and which games can load our files."""

import re
from typing import Literal, NamedTuple, Self, get_args

import numpy as np

from ..utils.errors import MatineeError, unknown
from ..utils.specs import Category, Entities, EnvSpec, Image, Leaf, Real, branch_sizes, flat, leaves

Engine = Literal["barracuda", "sentis"]
VERSION = 3  # of Unity's contract for policies


class UnitySupport(NamedTuple):
    engine: Engine | None  # None if the package's version cannot be read
    problem: str | None  # why the game may not load our files; None if it does


def unity_support(package_version: str) -> UnitySupport:
    """What a game with this version of com.unity.ml-agents, such as "3.0.0-exp.1", can load."""
    number = re.match(r"(\d+)\.\d", package_version)
    needed = "Exported .onnx files need version 2.0 or later of the package com.unity.ml-agents."
    if number is None:
        return UnitySupport(None, f"The game gives its version as {package_version!r}. {needed}")
    if int(number[1]) < 2:
        advice = "Training works, but upgrade the package to use the result in Unity."
        return UnitySupport("barracuda", f"{needed} The game has {package_version}. {advice}")
    return UnitySupport("barracuda" if int(number[1]) == 2 else "sentis", None)


def check_engine(engine: str | None) -> None:
    if engine is not None and engine not in get_args(Engine):
        raise unknown("engine", engine, get_args(Engine))


class Behaviour(NamedTuple):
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
        sensors = tuple(_sensor(path, leaf) for path, leaf in leaves(spec.visible).items())
        continuous = sum(len(flat(x, "low")) for x in actions.values() if isinstance(x, Real))
        return cls(sensors, continuous, branch_sizes(spec.action))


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

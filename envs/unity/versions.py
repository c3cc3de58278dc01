"""What a game's version numbers say about its messages, and about the files that it loads."""

import re
from typing import Literal, NamedTuple

from .errors import GameFailed

COMMUNICATOR = "1.5.0"
Engine = Literal["barracuda", "sentis"]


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


class Versions(NamedTuple):
    """The game's protocol version and its com.unity.ml-agents version, less any suffix."""

    communicator: tuple[int, ...]
    package: tuple[int, ...]

    @classmethod
    def parse(cls, communicator: str, package: str) -> Versions:
        versions = cls(_numbers(communicator), _numbers(package))
        if versions.communicator[:1] != _numbers(COMMUNICATOR)[:1]:
            raise GameFailed(
                f"The game speaks communicator version {communicator!r} (package {package!r}), "
                f"but matinee speaks 1.0.0 to {COMMUNICATOR}. "
                "Build it with com.unity.ml-agents 1.0 to 4.x."
            )
        return versions

    @property
    def package_name(self) -> str:
        return ".".join(map(str, self.package))

    @property
    def support(self) -> UnitySupport:
        return unity_support(self.package_name)

    @property
    def single_action_vector(self) -> bool:
        return self.communicator < (1, 3)

    @property
    def declares_channels_first(self) -> bool:
        return self.package >= (3,)

    @property
    def sends_channels_first(self) -> bool:
        """Packages 3.0.0 to 4.0.0 declare (C, H, W), yet send their floats in (H, W, C) order."""
        return self.package >= (4, 0, 1)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version.partition("-")[0]))

"""What a game's version numbers say about its messages."""

import re
from typing import NamedTuple

from .errors import GameFailed

COMMUNICATOR = "1.5.0"


class Versions(NamedTuple):
    """The game's protocol version and its com.unity.ml-agents version, less any suffix."""

    communicator: tuple[int, ...]
    package: tuple[int, ...]

    @classmethod
    def parse(cls, communicator: str, package: str) -> "Versions":
        versions = cls(_numbers(communicator), _numbers(package))
        if versions.communicator[:1] != _numbers(COMMUNICATOR)[:1]:
            raise GameFailed(
                f"The game speaks communicator version {communicator!r} (package {package!r}), "
                f"but matinee speaks 1.0.0 to {COMMUNICATOR}. "
                "Build it with com.unity.ml-agents 1.0 to 4.x."
            )
        return versions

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

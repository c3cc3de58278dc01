"""Atari games with the usual preprocessing."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TransformObservation

from ..utils.errors import MatineeError, require

_SIDE, _FRAMES = 84, 4


def make(registration: Registration, **env_args: Any) -> gymnasium.Env:
    """The game as uint8 [84, 84, 4], with raw rewards and whole games as episodes.

    With an `obs_type` among `env_args`, it is left as ale-py makes it.
    """
    require("ale_py", "atari")
    if "obs_type" in env_args or registration.kwargs.get("obs_type") == "ram":
        return gymnasium.make(registration, **env_args)
    require("cv2", "atari")
    skip = env_args.pop("frameskip", 4)
    if not isinstance(skip, int) or skip < 1:
        raise MatineeError(f"frameskip must be a whole number of at least 1, not {skip!r}.")
    # The wrapper skips frames in the emulator's place, because it pools the last two.
    game = gymnasium.make(registration, frameskip=1, obs_type="grayscale", **env_args)
    noops = 0 if env_args.get("continuous") else 30
    frames = AtariPreprocessing(game, noop_max=noops, frame_skip=skip, screen_size=_SIDE)
    return TransformObservation(
        FrameStackObservation(frames, _FRAMES),
        lambda stack: np.stack(stack, axis=-1),
        gymnasium.spaces.Box(0, 255, (_SIDE, _SIDE, _FRAMES), np.uint8),
    )

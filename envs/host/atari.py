"""Atari games with the usual preprocessing."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TransformObservation

from ...utils.errors import MatineeError, require
from ...utils.signatures import signature
from ..settings import EnvSettings
from .vector import VectorLanes

_SIDE, _FRAMES = 84, 4


def make(registration: Registration, unlimited: bool, /, **env_args: Any) -> gymnasium.Env:
    """The game as uint8 [84, 84, 4], with raw rewards and whole games as episodes.

    With an `obs_type` among `env_args`, it is left as ale-py makes it. If `unlimited`, it has no
    time limit of its own.
    """
    if unlimited:
        env_args.setdefault("max_num_frames_per_episode", 0)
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


def refuse_false_scores(options: Mapping[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if options.get(name):
            raise MatineeError(
                f"With {name}, returns are not the game's score. "
                f"Make the environment with {name}=False."
            )


class AtariVectorLanes(VectorLanes):
    """ale-py's own vector environment, whose options show only in what `make_vec` recorded."""

    def __init__(self, env: Any, settings: EnvSettings, owned: bool) -> None:
        base = env.unwrapped
        if base.spec is None:
            raise MatineeError(
                "An AtariVectorEnv clips rewards by default, and does not tell whether it does. "
                "Make it with gymnasium.make_vec(..., reward_clipping=False)."
            )
        parameters = signature(type(base)).parameters
        self._options = {name: x.default for name, x in parameters.items()} | base.spec.kwargs
        refuse_false_scores(self._options, ("reward_clipping", "episodic_life", "life_loss_info"))
        if base.batch_size != base.num_envs:
            raise MatineeError("Every lane must step at once. Leave batch_size out.")
        super().__init__(env, settings, owned)

    def own_limits(self) -> list[int | None]:
        return [math.ceil(self._options["max_num_frames_per_episode"] / self._options["frameskip"])]

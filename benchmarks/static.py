"""Television static: 64x64 frames that cost nearly nothing, so that only the encoder is timed."""

from typing import Any

import gymnasium
import numpy as np

FRAMES = np.random.default_rng(0).integers(256, size=(97, 64, 64, 3), dtype=np.uint8)


class Static(gymnasium.Env):
    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, FRAMES.shape[1:], np.uint8)
        self.action_space = gymnasium.spaces.Discrete(15)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        return FRAMES[0], {}

    def step(self, action: int) -> tuple:
        shown = int(self.np_random.integers(len(FRAMES)))
        return FRAMES[shown], float(shown % 15 == action), shown == 0, False, {}


gymnasium.register("Static-v0", Static)

"""A small task from pixels, in which only the offset between two things matters."""

import gymnasium
import numpy as np

SIDE, RADIUS, STRIDE, MARGIN = 42, 3, 2.0, 6


class Chase(gymnasium.Env):
    """Steer the red square towards the green one. Each of 5 steps pays the strides that it gains.

    Keeping still scores 0, and heading straight for the green square about 5.
    """

    observation_space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._places = self.np_random.uniform(MARGIN, SIDE - MARGIN - 1, (2, 2))
        return self._draw(), {}

    def step(self, action: np.ndarray) -> tuple:
        before = self._distance()
        self._places[0] = (self._places[0] + STRIDE * action).clip(RADIUS, SIDE - RADIUS - 1)
        return self._draw(), (before - self._distance()) / STRIDE, False, False, {}

    def _distance(self) -> float:
        return float(np.linalg.norm(self._places[0] - self._places[1]))

    def _draw(self) -> np.ndarray:
        picture, width = np.zeros((SIDE, SIDE, 3), np.uint8), 2 * RADIUS + 1
        for channel, (top, left) in enumerate(self._places.round().astype(int) - RADIUS):
            picture[top : top + width, left : left + width, channel] = 255
        return picture


gymnasium.register("Chase-v0", Chase, max_episode_steps=5)

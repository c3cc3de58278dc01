"""CartPole with both velocities hidden, so that only a policy with memory can balance it."""

import gymnasium
from gymnasium.wrappers import TransformObservation

_POSITIONS = [0, 2]


def make() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    high = env.observation_space.high[_POSITIONS]
    return TransformObservation(env, lambda x: x[_POSITIONS], gymnasium.spaces.Box(-high, high))


gymnasium.register("CartPolePositions-v0", make)

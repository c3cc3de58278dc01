"""Moving: the standard benchmark for parameterised actions."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.specs import Category, Real
from .canvas import BLUE, GREEN, INK, Canvas

ACCELERATE, TURN, BRAKE = range(3)
RADIUS, TIME_STEP, STEPS = 0.1, 0.005, 200


class State(NamedTuple):
    position: jax.Array  # [2]
    heading: jax.Array
    speed: jax.Array
    target: jax.Array  # [2]
    steps: jax.Array


class Moving:
    """Accelerate, turn or brake, so as to stand still on a target: gym-hybrid's Moving-v0.

    A step pays the distance gained less 0.001. Standing on the target adds 1; leaving the square
    or exceeding 200 steps pays -1. All three are terminations, as the time is observed.
    """

    random_return = -1.3
    best_return = 1.9
    observation_spec = Real((10,))
    action_spec: ClassVar = {
        "kind": Category(3),
        "accelerate": Real((), 0, 1),
        "turn": Real((), -1, 1),
    }
    arguments: ClassVar = {"accelerate": f"kind={ACCELERATE}", "turn": f"kind={TURN}"}

    def reset(self, key: jax.Array) -> tuple[State, jax.Array]:
        draw = jax.random.uniform(key, (5,), minval=-1)
        state = State(draw[:2], jnp.pi * draw[2], jnp.zeros(()), 0.9 * draw[3:], jnp.int32(0))
        return state, _observe(state)

    def step(self, key: jax.Array, state: State, action: dict[str, jax.Array]) -> tuple[Any, ...]:
        kind = action["kind"]
        heading = state.heading + (kind == TURN) * action["turn"] * jnp.pi / 2
        push = (kind == ACCELERATE) * 0.5 * action["accelerate"] - (kind == BRAKE) * 0.1
        speed = jnp.maximum(state.speed + push, 0)
        position = state.position + speed * TIME_STEP * _direction(heading)
        after = State(position, heading, speed, state.target, state.steps + 1)

        parked = (_distance(after) < RADIUS) & (speed == 0)
        lost = ~parked & ((jnp.abs(position) > 1).any() | (after.steps > STEPS))
        reward = jnp.where(lost, -1, _distance(state) - _distance(after) - 0.001 + parked)
        return after, _observe(after), reward, parked | lost, {"success": parked}

    def render(self, state: State) -> np.ndarray:
        canvas = Canvas()
        canvas.disc(state.target, RADIUS, GREEN)
        nose = 0.11 * np.array([np.cos(state.heading), np.sin(state.heading)])
        canvas.line(state.position, nose, 0.012, INK)
        canvas.disc(state.position, 0.05, BLUE)
        return canvas.picture


def _direction(heading: jax.Array) -> jax.Array:
    return jnp.stack([jnp.cos(heading), jnp.sin(heading)])


def _distance(state: State) -> jax.Array:
    return jnp.linalg.norm(state.target - state.position)


def _observe(state: State) -> jax.Array:
    distance = _distance(state)
    motion = state.position, state.speed, _direction(state.heading)
    return jnp.hstack([*motion, state.target, distance, distance < RADIUS, state.steps / STEPS])

"""Beacon: an image and scalars, neither of which is enough alone."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.settings import Settings
from ...utils.specs import MASK, Category, Image, Real
from .aiming import closeness
from .canvas import BLUE, GREEN, INK, RED, Canvas

ROUNDS, PIXELS = 4, 24
TOLERANCE, MISS = 0.3, 1.0


class State(NamedTuple):
    beacon: jax.Array  # [2], each -0.45 or 0.45
    drift: jax.Array  # [2], each from 0.35 to 0.55 in size
    colour: jax.Array  # 0 or 1
    switch: jax.Array  # 0 or 1
    forbidden: jax.Array  # one of the three wrong calls
    rounds: jax.Array


@dataclass(frozen=True, kw_only=True)
class Beacon(Settings):
    """Four rounds, each with a red or blue beacon in one quarter of a picture.

    A round pays 0.5 for the call `2 * colour + switch`, and up to 0.5 for aiming at the beacon's
    place plus the drift. The switch and the drift are scalars. One wrong call is masked.
    """

    blank: Literal["image", "scalars"] | None = None
    """An input to replace by zeros, which leaves no policy more than half way to the best."""

    random_return = 1.1
    best_return = 4.0
    observation_spec: ClassVar = {
        "image": Image((PIXELS, PIXELS, 3)),
        "scalars": {"drift": Real((2,)), "switch": Real(), "rounds": Real()},
    }
    action_spec: ClassVar = {"aim": Real((2,), -1, 1), "call": Category(4)}

    def reset(self, key: jax.Array) -> tuple[State, dict[str, Any]]:
        state = _draw(key, jnp.int32(0))
        return state, self._observe(state)

    def step(self, key: jax.Array, state: State, action: dict[str, jax.Array]) -> tuple[Any, ...]:
        is_right = action["call"] == 2 * state.colour + state.switch
        aim = closeness(action["aim"], state.beacon + state.drift, TOLERANCE, MISS)
        after = _draw(key, state.rounds + 1)
        return after, self._observe(after), (is_right + aim) / 2, after.rounds == ROUNDS, {}

    def render(self, state: State) -> np.ndarray:
        canvas = Canvas()
        canvas.box(state.beacon, 1 / 3, (RED, BLUE)[state.colour])
        canvas.line(state.beacon, state.drift, 0.012, INK)
        canvas.disc(state.beacon + state.drift, 0.06, (INK, GREEN)[state.switch])
        return canvas.picture

    def _observe(self, state: State) -> dict[str, Any]:
        axis = np.linspace(-1, 1, PIXELS, dtype=np.float32)
        columns, rows = (
            jnp.abs(sign * axis - state.beacon[i]) < 1 / 3 for i, sign in enumerate((1, -1))
        )
        colour = jnp.array([RED, BLUE], jnp.uint8)[state.colour]
        inputs = {
            "image": (rows[:, None] & columns)[..., None] * colour,
            "scalars": {"drift": state.drift, "switch": state.switch, "rounds": state.rounds},
        }
        if self.blank:
            inputs[self.blank] = jax.tree.map(jnp.zeros_like, inputs[self.blank])
        return {**inputs, MASK: jnp.arange(4) != state.forbidden}


def _draw(key: jax.Array, rounds: jax.Array) -> State:
    draw = jax.random.uniform(key, (7,), minval=-1)
    signs = jnp.where(draw > 0, 1.0, -1.0)
    colour, switch = (draw[4:6] > 0).astype(jnp.int32)
    forbidden = (2 * colour + switch + 1 + (draw[6] > -1 / 3) + (draw[6] > 1 / 3)) % 4
    drift = 0.35 * signs[2:4] + 0.2 * draw[2:4]
    return State(0.45 * signs[:2], drift, colour, switch, forbidden, rounds)

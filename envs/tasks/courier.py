"""Courier: nested observations, continuous steering and a masked choice."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.specs import MASK, Category, Real
from .canvas import BLUE, GOLD, GREEN, INK, PAPER, RED, SHADE, Canvas

NOTHING, LETTER, PARCEL = range(3)
RIDE, COLLECT, POST, RING = range(4)
REACH, GRIP, TOP_SPEED = 0.2, 0.25, 0.08
STOPS = 32  # the route then repeats


class State(NamedTuple):
    position: jax.Array  # [2]
    velocity: jax.Array  # [2]
    route: jax.Array  # [STOPS, 3]: x, y, and at a house a number that is positive for a parcel
    served: jax.Array  # stops so far; the odd ones are houses
    delivered: jax.Array  # items that were handed over in the right way


class Courier:
    """Ride to an item, collect it and take it to a house, again and again for 200 steps.

    A step pays the distance gained towards the next stop. Collecting pays 0.5, and so does the
    right way of handing over: posting a letter, or ringing with a parcel. The wrong way pays 0.
    Only what is possible here and now is allowed by the mask.
    """

    random_return = 0.0
    best_return = 20.3  # of a script that rides flat out; a learner may cut corners better
    max_episode_steps = 200
    observation_spec: ClassVar = {
        "rider": {"position": Real((2,), -1, 1), "velocity": Real((2,))},
        "stop": {"offset": Real((2,)), "distance": Real()},
        "cargo": Category(3),
    }
    action_spec: ClassVar = {"steer": Real((2,), -1, 1), "errand": Category(4)}

    def reset(self, key: jax.Array) -> tuple[State, dict[str, Any]]:
        route = jax.random.uniform(key, (STOPS, 3), minval=-0.85, maxval=0.85)
        state = State(jnp.zeros(2), jnp.zeros(2), route, jnp.int32(0), jnp.int32(0))
        return state, _observe(state)

    def step(self, key: jax.Array, state: State, action: dict[str, jax.Array]) -> tuple[Any, ...]:
        before, errand = _observe(state), action["errand"]
        serves = (errand != RIDE) & before[MASK][errand]
        is_right = serves & (errand == COLLECT + before["cargo"])

        velocity = state.velocity + GRIP * (TOP_SPEED * action["steer"] - state.velocity)
        position = jnp.clip(state.position + velocity, -1, 1)
        moved = state._replace(position=position, velocity=position - state.position)
        gain = before["stop"]["distance"] - _observe(moved)["stop"]["distance"]
        after = moved._replace(
            served=state.served + serves,
            delivered=state.delivered + (is_right & (errand != COLLECT)),
        )
        return after, _observe(after), gain + 0.5 * is_right, False, {"delivered": after.delivered}

    def render(self, state: State) -> np.ndarray:
        canvas = Canvas()
        stop, kind = state.route[state.served % STOPS, :2], state.route[state.served % STOPS | 1, 2]
        is_loaded = state.served % 2 == 1
        canvas.disc(stop, REACH, SHADE)
        if is_loaded:
            _draw_house(canvas, stop)
        canvas.line(state.position, -2.5 * state.velocity, 0.02, SHADE)
        canvas.disc(state.position, 0.06, INK)
        canvas.disc(state.position + 0.4 * state.velocity, 0.025, PAPER)
        item = state.position + np.array([0, 0.11]) if is_loaded else stop
        canvas.box(item, *(((0.05, 0.05), GOLD) if kind > 0 else ((0.06, 0.035), BLUE)))
        for count in range(state.delivered):
            canvas.disc((-0.96 + 0.09 * count, 1.075), 0.03, GREEN)
        return canvas.picture


def _observe(state: State) -> dict[str, Any]:
    stop = state.route[state.served % STOPS]
    offset = stop[:2] - state.position
    distance = jnp.linalg.norm(offset)
    is_loaded, is_near = state.served % 2 == 1, distance < REACH
    return {
        "rider": {"position": state.position, "velocity": state.velocity},
        "stop": {"offset": offset, "distance": distance},
        "cargo": jnp.where(is_loaded, jnp.where(stop[2] > 0, PARCEL, LETTER), NOTHING),
        MASK: jnp.stack([True, is_near & ~is_loaded, is_near & is_loaded, is_near & is_loaded]),
    }


def _draw_house(canvas: Canvas, centre: Any) -> None:
    canvas.box(centre - (0, 0.03), (0.08, 0.07), PAPER)
    canvas.box(centre - (0, 0.06), (0.02, 0.04), INK)
    for side in (-1, 1):
        canvas.line(centre + np.array([0, 0.11]), (side * 0.1, -0.08), 0.025, RED)

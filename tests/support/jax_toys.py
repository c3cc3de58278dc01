"""Small environments in the `JaxEnv` protocol, and a way to play any compiled lanes."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from matinee.utils.specs import Category, Entities, Image, Real


@dataclass(frozen=True)
class Counter:
    """Observes its step count and pays 1 a step, until the time limit."""

    max_episode_steps: int | None = 3
    action_spec: object = Category(2)
    observation_spec = Real()

    def reset(self, key):
        return 0, 0

    def step(self, key, state, action):
        return state + 1, state + 1, 1, False, {"count": state + 1}


@dataclass(frozen=True)
class Constant:
    """One step, one observation, reward 1. `ending`: truncated, terminated or both."""

    ending: str = "truncated"
    action_spec: object = Category(2)
    observation_spec = Real((1,))

    def reset(self, key):
        return (), jnp.ones(1)

    def step(self, key, state, action):
        terminated, truncated = self.ending != "truncated", self.ending != "terminated"
        return (), jnp.ones(1), 1.0, terminated, {"truncated": truncated}


@dataclass(frozen=True)
class NanOnce:
    """Each lane gives one `value` in `field` (reward or observation), at its `at`-th step overall.

    The episode ends with it if `ends`. Episodes last 5 steps otherwise.
    """

    field: str = "reward"
    at: int = 7
    ends: bool = True
    value: float = float("nan")
    action_spec: object = Category(2)
    observation_spec: ClassVar = {"noise": Real((2,)), "sensor": Real()}
    max_episode_steps = 5

    def reset(self, key):
        return self.restart(key, 0)

    def restart(self, key, state):
        return state, {"noise": jax.random.normal(key, (2,)), "sensor": 0.0}

    def step(self, key, state, action):
        is_due = state + 1 == self.at
        reward, sensor = (
            jnp.where(is_due & (self.field == name), self.value, 1.0)
            for name in ("reward", "observation")
        )
        observation = {"noise": jax.random.normal(key, (2,)), "sensor": sensor}
        return state + 1, observation, reward, is_due & self.ends, {}


@dataclass(frozen=True)
class Toil:
    """Walks from a random start for 10 steps, or until it passes 1. Work only slows it."""

    reset_work: int = 0
    step_work: int = 0
    observation_spec, action_spec, max_episode_steps = Real(), Real((), -1, 1), 10

    def reset(self, key):
        place = self._after(self.reset_work, jax.random.uniform(key, minval=-2))
        return place, place

    def step(self, key, place, action):
        place = self._after(self.step_work, place + 0.1 + 0.1 * action)
        return place, place, 1 - place**2, place > 1, {"place": place}

    def _after(self, work, x):
        return jax.lax.fori_loop(0, 2 * work, lambda _, x: -x, x)


class Everything:
    """Every kind of leaf at once. A forbidden choice pays -100, and is counted in `illegal`."""

    observation_spec: ClassVar = {
        "image": Image((8, 8, 3)),
        "body": {"energy": Real(), "velocity": Real((2,))},
        "mode": Category(3),
        "others": Entities((4, 3)),
        "secret": Real((2,)),
    }
    action_spec: ClassVar = {
        "kind": Category(3),
        "gear": Category(2),
        "push": Real((2,), [0, -1], [5, 1]),
    }
    privileged = ("secret",)
    arguments: ClassVar = {"push": "kind=0,1"}
    max_episode_steps = 6

    def reset(self, key):
        return self._draw(key, 0)

    def step(self, key, state, action):
        draw, illegal = state
        is_illegal = ~self.action_masks(state)["kind"][action["kind"]]
        reward = action["gear"] - (action["push"][1] - draw[0]) ** 2 - 100 * is_illegal
        state, observation = self._draw(key, illegal + is_illegal)
        return state, observation, reward, draw[1] < 0.1, {"illegal": state[1]}

    def action_masks(self, state):
        return {"gear": jnp.ones(2, bool), "kind": jnp.arange(3) != jnp.floor(3 * state[0][2])}

    def _draw(self, key, illegal):
        draw = jax.random.uniform(key, (12,))
        return (draw, illegal), {
            "image": (255 * jnp.outer(draw[:8], draw[4:])[..., None] * draw[:3]).astype("uint8"),
            "body": {"energy": 100 + 10 * draw[0], "velocity": draw[3:5]},
            "mode": jnp.floor(3 * draw[5]),
            "others": draw.reshape(4, 3) * (jnp.arange(4)[:, None] < 4 * draw[6]),
            "secret": draw[1:3],
        }


def play(lanes, policy, steps, count=2):
    """The first observation, and a `Step` with [steps, count] in front.

    `policy(key, observation, mask)` gives one lane's action tree.
    """

    def advance(carry, keys):
        state, observation, mask = carry
        state, step = lanes.step(keys[0], state, jax.vmap(policy)(keys[1], observation, mask))
        return (state, step.observation, step.mask), step

    def run(key):
        keys = jax.random.split(key, (steps + 1, 2, count))
        start = lanes.reset(keys[0, 0])
        return start[1], jax.lax.scan(advance, start, keys[1:])[1]

    return jax.device_get(jax.jit(run)(jax.random.key(0)))


def always(action):
    """The policy that repeats one action."""
    return lambda *_: jax.tree.map(jnp.asarray, action)

"""JaxMARL's environments, as `JaxGame`s."""

import contextlib
import functools
import io
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...utils.errors import MatineeError, require, unknown
from ...utils.specs import Category, Real, Tree
from ..adapters import construct
from ..registry import comes_from
from ..settings import EnvSettings
from .jax_env import JaxGameEnv


def make(name: str, num_envs: int, settings: EnvSettings) -> JaxGameEnv:
    with _silence():
        jaxmarl = require("jaxmarl", "jaxmarl")
    if name not in jaxmarl.registered_envs:
        raise unknown("JaxMARL environment", name, jaxmarl.registered_envs)
    env = construct(functools.partial(jaxmarl.make, name), settings.env_args)
    return JaxGameEnv(wrap(env), num_envs, settings)


def wrap(env: Any) -> JaxMarlGame:
    return JaxMarlGame(env)


class JaxMarlGame:
    """The state is JaxMARL's, with whether each agent is still in play."""

    def __init__(self, env: Any) -> None:
        self._env, self.agents = env, list(env.agents)
        # JaxMARL does not tell a time limit from an ending, but MPE's tasks have no other end.
        self._only_times_out = comes_from(env, "jaxmarl.environments.mpe")
        seen, state = jax.eval_shape(lambda: env.reset(jax.random.key(0)))
        # Several environments declare another shape than the one that they give.
        self.observation_specs = {
            x: jax.tree.map(lambda leaf: Real(leaf.shape), seen[x]) for x in self.agents
        }
        self.action_specs = {x: _action_spec(env.action_space(x)) for x in self.agents}
        for method in ("get_avail_actions", "get_legal_moves"):
            with contextlib.suppress(NotImplementedError, AttributeError):
                if jax.eval_shape(masks := getattr(env, method), state):
                    self.action_masks = lambda state, masks=masks: masks(state[0])

    def reset(self, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        seen, state = self._env.reset(key)
        return (state, jnp.ones(len(self.agents), bool)), seen

    def step(self, key: jax.Array, state: Any, actions: dict[str, Any]) -> tuple[Any, ...]:
        seen, inner, rewards, done, _ = self._env.step_env(key, state[0], actions)
        over = jnp.asarray(done["__all__"], bool)
        # An agent that is done may come back, and those of an episode that is over stay to its end.
        alive = jnp.where(
            over, state[1], ~jnp.array([done.get(x, over) for x in self.agents], bool)
        )
        return (inner, alive), seen, rewards, over & (not self._only_times_out), {"truncated": over}

    def present(self, state: Any) -> dict[str, jax.Array]:
        return dict(zip(self.agents, state[1], strict=True))


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """As it is imported, JaxMARL sets both streams to the process's first ones, and then prints."""
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr", "__stdout__")}
    vars(sys).update(dict.fromkeys(("stdout", "__stdout__"), io.StringIO()))
    try:
        yield
    finally:
        vars(sys).update(streams)


def _action_spec(space: Any) -> Tree:
    """JaxMARL's spaces are its own, or gymnax's, so they are known by their attributes."""
    if hasattr(space, "n"):
        return Category(int(space.n))
    if hasattr(space, "num_categories"):
        return Category(np.asarray(space.num_categories))
    if hasattr(space, "low"):
        return Real(space.shape, np.asarray(space.low), np.asarray(space.high))
    raise MatineeError(f"JaxMARL's action space {type(space).__name__} is not supported.")

"""Pgx's board and card games, as `JaxGame`s."""

from typing import Any

import jax

from ...utils.errors import MatineeError, require, unknown
from ...utils.specs import Category, Real
from ..settings import EnvSettings
from .jax_env import JaxGameEnv

# Their two players move strictly in turn; a pass is a move.
_ALTERNATING = (
    *("animal_shogi", "chess", "connect_four", "gardner_chess", "go_9x9", "go_19x19", "hex"),
    *("othello", "shogi", "tic_tac_toe"),
)


def make(name: str, num_envs: int, settings: EnvSettings) -> JaxGameEnv:
    pgx = require("pgx", "pgx")
    if name not in pgx.available_envs():
        raise unknown("Pgx game", name, pgx.available_envs())
    if settings.env_args:
        raise MatineeError("A Pgx game takes no env_args. Make it yourself, and pass the object.")
    return JaxGameEnv(wrap(pgx.make(name)), num_envs, settings)


def wrap(env: Any) -> PgxGame:
    return PgxGame(env)


class PgxGame:
    """A board is read as plain numbers, unless the setting `images` says that it is a picture."""

    def __init__(self, env: Any) -> None:
        state = jax.eval_shape(lambda: env.init(jax.random.key(0)))
        self._env, self.alternates = env, env.id in _ALTERNATING
        self.agents = [f"player_{index}" for index in range(env.num_players)]
        self.observation_specs = self._for_all(Real(state.observation.shape))
        self.action_specs = self._for_all(Category(len(state.legal_action_mask)))

    def reset(self, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        state = self._env.init(key)
        return state, self._for_all(state.observation)

    def step(self, key: jax.Array, state: Any, actions: dict[str, jax.Array]) -> tuple[Any, ...]:
        action = jax.lax.select_n(state.current_player, *(actions[x] for x in self.agents))
        state = self._env.step(state, action, key)
        rewards = dict(zip(self.agents, state.rewards, strict=True))
        info = {"truncated": state.truncated}
        return state, self._for_all(state.observation), rewards, state.terminated, info

    def current_player(self, state: Any) -> jax.Array:
        return state.current_player

    def action_masks(self, state: Any) -> dict[str, jax.Array]:
        return self._for_all(state.legal_action_mask)

    def _for_all(self, value: Any) -> dict[str, Any]:
        return dict.fromkeys(self.agents, value)

"""What training and evaluation of a single behaviour both ask of a game."""

import contextlib
from typing import Any

from ...envs.make import make_env
from ...envs.unity.environment import UnityEnv
from ...utils.errors import MatineeError

EDITOR = "unity:"


def open_game(
    env: Any, copies: int | None, settings: dict[str, Any], stack: contextlib.ExitStack
) -> UnityEnv:
    """The game that `env` names, which `stack` closes, or the instance that it is."""
    if isinstance(env, UnityEnv):
        if copies not in (None, env.num_envs):
            raise MatineeError(f"num_envs is {copies}, but this instance holds {env.num_envs}.")
        return make_env(env, None, **settings)
    return stack.enter_context(make_env(env, copies, **settings))


def only_behavior(game: UnityEnv) -> str:
    """Ask at every step, since a second behaviour may appear at any time."""
    name, *others = game.specs
    if others:
        raise MatineeError(
            f"This game has the behaviours {', '.join(game.specs)}. Name one, as in "
            f'env_args={{"behaviors": ["{name}"]}} or --env-args "behaviors=[{name}]", '
            "or train them all with `matinee learn`."
        )
    return name

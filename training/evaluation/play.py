"""Several policies in one game, or one against another."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any, Literal, overload

from ...agents.policy import Policy
from ...envs.source import EnvLike, source_of
from ...storage.folder import refuse_run_file
from ...utils.errors import MatineeError, brief
from ...utils.paths import Place, local_path
from ...utils.settings import check, hints
from ..interrupts import exit_as_error
from ..settings import RunSettings
from .games import RANDOM, GameEvaluator
from .scoring import Match
from .video import recording

type Opponent = Policy | Literal["random"]


@overload
def play(policy: Policy, env: EnvLike, episodes: int = 20, **options: Any) -> Match: ...


@overload
def play(
    policy: Mapping[str, Policy], env: EnvLike, episodes: int = 20, **options: Any
) -> dict[str, Match]: ...


def play(
    policy: Policy | Mapping[str, Policy],
    env: EnvLike,
    episodes: int = 20,
    *,
    against: Opponent | None = None,
    seed: int = 0,
    deterministic: bool = True,
    video: Place | None = None,
    **env_settings: Any,
) -> Match | dict[str, Match]:
    """Evaluate in a game with several agents. An episode is one agent's.

    Args:
        policy: One for all agents, or one for each behaviour, as `run.policies` has them.
        env: A PettingZoo, JAX or Unity game. It and `env_settings` are as for `make_env`.
        episodes: For each policy.
        against: A policy, or "random" for any legal action. Against one `policy` it plays the
            other teams, and the two change sides. With a mapping, it plays the behaviours that
            are not named.
        deterministic: Take the likeliest actions. Two such policies repeat one game, if the game
            itself has no chance in it.
        video: A .gif or .mp4 file for the first episode.

    Returns:
        A `Match`, or for a mapping one for each of its names.

    Example:
        match = play(new, "pgx:connect_four", 200, against=old, deterministic=False)
        print(match.wins, match.draws, match.losses)
    """
    policies = dict(policy) if isinstance(policy, Mapping) else {"": policy}
    given: list[Any] = list(policies.values()) or [policy]
    given += [] if against in (None, RANDOM) else [against]
    if wrong := [x for x in given if not isinstance(x, Policy)]:
        raise MatineeError(
            f"play needs policies, such as matinee.load(DIR), not {brief(wrong[0])}."
        )
    known, source = hints(RunSettings), source_of(env).as_game()
    seed = check("seed", seed, known["seed"])
    if not (episodes := check("episodes", episodes, known["eval_episodes"])):
        raise MatineeError("episodes should be at least 1.")
    with exit_as_error(), contextlib.ExitStack() as stack:
        show = None
        if video is not None:
            refuse_run_file(video := local_path(video))
            show = stack.enter_context(recording(video))
            env_settings["env_args"] = source.video_args | env_settings.get("env_args", {})
        opponent = against.model if isinstance(against, Policy) else against
        evaluator = GameEvaluator(source, episodes, env_settings, deterministic, against=opponent)
        stack.callback(evaluator.close)
        models = {name: x.model for name, x in policies.items()}
        matches = evaluator.play(models, list(models), seed, show)
    for match in matches.values():
        if match.cut.any():
            warnings.warn(match.describe_cut(), stacklevel=2)
    return matches if isinstance(policy, Mapping) else matches[""]

"""What a run of an earlier format lacks. It goes on as the run that it began as."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..utils.settings import MOST_COUNT, MOST_STEPS
from ..utils.specs import Tree

_NEXT_START = "lanes/state/key"
_SMALLEST, _LARGEST = 1.2e-38, 3.4e38


def as_run(config: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config.yaml, with the later settings at the values that it really ran with."""
    replaced = config.get("eval_env") is None and config.get("eval_env_args") is not None
    if replaced and "stagger" not in config:  # in format 1, they took the place of env_args
        config = {**config, "eval_env": config["env"]}
    unset: dict[str, Any] = {"parameters": {}, "grid": {}, "init_only": [], "freeze": []}
    return {"stagger": False, "self_play": None, **unset, **agent_as_run(config)}


def agent_as_run(config: Mapping[str, Any]) -> dict[str, Any]:
    """The same for the agent's settings alone, as a checkpoint records them."""
    later = ["rescale_observations"]
    neutral: dict[str, Any] = {"reward_weight": 1.0, "parts": [], "final_rate": 0.0}
    if {"initial_std", "gae_lambda", "per_dimension"} <= config.keys():  # PPO, or a subclass
        later += ["rescale_rewards", "search_std", "group_critic"]
        neutral |= {"steer_kl": None}
    if {"initial_temperature", "n_step", "burn_in"} <= config.keys():  # SAC
        later += ["rescale_rewards", "n_step_entropy", "average_critics"]
        neutral |= {"bins": 0, "actor_stride": 1}
    return {**dict.fromkeys(later, False), **neutral, **within_limits(config)}


def within_limits(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 took any number for "no limit". The largest that is now allowed means the same."""

    def limited(name: str, value: Any) -> Any:
        if isinstance(value, float) and value > 0:
            return min(max(value, _SMALLEST), _LARGEST)
        is_steps = name == "steps" or name.endswith("_every")
        return min(value, MOST_STEPS if is_steps else MOST_COUNT) if type(value) is int else value

    return {name: limited(str(name), value) for name, value in settings.items()}


def arrays_added_since(meta: Mapping[str, Any], like: Tree) -> dict[str, np.ndarray]:
    """Values for the arrays of `like` that the format of this checkpoint did not have."""
    from ..utils.trees import named_leaves  # reports read configs without JAX

    keys = named_leaves(like).get(_NEXT_START)
    if meta["format"] >= 2 or keys is None:
        return {}
    # Format 1 drew a start's key only when it was needed.
    return {
        _NEXT_START: np.random.SeedSequence(meta["iteration"])
        .generate_state(keys.size)
        .reshape(keys.shape)
    }


def replay_as_stored_now(meta: Mapping[str, Any], replay: Any, reward_weight: float) -> Any:
    """In format 1, `matinee learn` multiplied rewards by their weight before it stored them."""
    if replay is None or "reward_weight" in meta["agent"] or reward_weight in (0, 1):
        return replay
    rewards = replay.rows.reward / np.float32(reward_weight)
    return replay.replace(rows=replay.rows._replace(reward=rewards))

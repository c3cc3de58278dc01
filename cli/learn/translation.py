"""ML-Agents' settings as those of our agents and games, and our metrics under its tags."""

import dataclasses
from pathlib import Path
from typing import Any

from ... import agents
from ...utils.settings import MOST_COUNT
from ...utils.specs import EnvSpec
from .parts import body_settings, make_parts, part_tags
from .sections import Behavior, Config, Extrinsic, POCAHyperparameters, SACHyperparameters

_TAGS = {
    "episode_return": "Environment/Cumulative Reward",
    "episode_length": "Environment/Episode Length",
    "entropy": "Policy/Entropy",
    "learning_rate": "Policy/Learning Rate",
    "entropy_weight": "Policy/Beta",
    "clip": "Policy/Epsilon",
    "continuous_temperature": "Policy/Continuous Entropy Coeff",
    "discrete_temperature": "Policy/Discrete Entropy Coeff",
    "policy_loss": "Losses/Policy Loss",
    "actor_loss": "Losses/Policy Loss",
    "value_loss": "Losses/Value Loss",
    "critic_loss": "Losses/Value Loss",
    "episode/elo": "Self-play/ELO",
    "episode/group_return": "Environment/Group Cumulative Reward",
    "step": "Step",
}
_TRAINERS_TAGS: dict[str, dict[str, Any]] = {
    "ppo": {"value": "Policy/Extrinsic Value Estimate"},
    "sac": {"value": "Policy/Extrinsic Value"},
    "poca": {
        "value_loss": None,  # of the agent's own critic, which the policy does not learn from
        "group/value_loss": "Losses/Value Loss",
        "group/baseline_loss": "Losses/Baseline Loss",
        "group/value": "Policy/Extrinsic Value Estimate",
        "group/baseline": "Policy/Extrinsic Baseline Estimate",
    },
}
_TAG_PREFIXES = {"game": "", "lesson": "Environment/Lesson Number/"}
# Where ML-Agents' linear schedules end.
_FINAL_BETA, _FINAL_EPSILON = 1e-5, 0.1


def make_agent(behavior: Behavior, spec: EnvSpec, resumed: Path | None = None) -> agents.Agent:
    """`resumed` is the behaviour's folder, if its run is being continued."""
    network, own = behavior.network_settings, behavior.hyperparameters
    extrinsic = behavior.reward_signals.extrinsic or Extrinsic(strength=0.0)
    shared: dict[str, Any] = {
        "learning_rate": own.learning_rate,
        "schedule": own.learning_rate_schedule,
        "final_rate": 0.0,
        "max_grad_norm": None,
        "gamma": extrinsic.gamma,
        "reward_weight": extrinsic.strength,
        "parts": make_parts(behavior, spec, resumed),
        **body_settings(network, spec),
        "activation": "swish",
        "layer_norm": "none",
        "residual": False,
        "goal_conditioning": network.goal_conditioning_type,
        "observation_limit": 5.0,
        "rescale_observations": False,
        "rescale_rewards": False,
    }
    if memory := network.memory:
        shared.update(
            memory="lstm", memory_size=memory.memory_size, sequence=memory.sequence_length
        )
    agent = _TRANSLATIONS[behavior.trainer_type](own, shared)
    # A file has a value for everything, such as for goals, which this game may not have.
    idle = agent.idle_settings(spec)
    unset = {x.name: x.default for x in dataclasses.fields(agent) if x.name in idle}
    return dataclasses.replace(agent, **unset)


def _ppo(own: POCAHyperparameters, shared: dict[str, Any]) -> agents.Agent:
    def end(schedule: str | None, value: float) -> float | None:
        return value if (schedule or own.learning_rate_schedule) == "linear" else None

    minibatches = max(own.buffer_size // own.batch_size, 1)
    return agents.PPO(
        **shared,
        share_encoder=getattr(own, "shared_critic", False),
        rollout=minibatches * own.batch_size,
        minibatches=minibatches,
        epochs=own.num_epoch,
        gae_lambda=own.lambd,
        clip=own.epsilon,
        final_clip=end(own.epsilon_schedule, _FINAL_EPSILON),
        entropy=own.beta,
        final_entropy=end(own.beta_schedule, _FINAL_BETA),
        value_weight=0.5,
        target_kl=None,
        steer_kl=None,
        normalize_advantages=True,
        normalize_returns=False,
        initial_std=1.0,
        search_std=False,
        action_scale=1 / 3,
        per_dimension=True,
    )


def _sac(own: SACHyperparameters, shared: dict[str, Any]) -> agents.Agent:
    return agents.SAC(
        **shared,
        share_encoder=False,
        batch=own.batch_size,
        capacity=own.buffer_size,
        warmup=own.buffer_init_steps,
        random_warmup=False,
        updates_per_step=1 / own.steps_per_update,
        n_step=1,
        burn_in=0,
        bins=0,
        actor_stride=1,
        average_critics=False,
        tau=own.tau,
        initial_temperature=own.init_entcoef,
        continuous_entropy=-1.0,
        discrete_entropy=0.2,
    )


def _poca(own: POCAHyperparameters, shared: dict[str, Any]) -> agents.Agent:
    return _ppo(own, shared | {"group_critic": True})


_TRANSLATIONS: dict[str, Any] = {"ppo": _ppo, "sac": _sac, "poca": _poca}


def self_play_settings(behavior: Behavior) -> dict[str, Any] | None:
    """Fields of `SelfPlay`, as plain data."""
    if not (own := behavior.self_play):
        return None
    return {
        "save_every": min(own.save_steps, MOST_COUNT),
        "swap_every": min(own.swap_steps, MOST_COUNT),
        "team_change": own.team_change and min(own.team_change, MOST_COUNT),
        "window": own.window,
        "latest": own.play_against_latest_model_ratio,
        "initial_elo": own.initial_elo,
    }


def game_arguments(config: Config) -> dict[str, Any]:
    """Fields of `UnitySettings`, as plain data."""
    env = config.env_settings
    return dataclasses.asdict(config.engine_settings) | {
        "game_args": env.env_args,
        "num_areas": env.num_areas,
        "timeout": env.timeout_wait,
        "max_restarts": None if env.max_lifetime_restarts < 0 else env.max_lifetime_restarts,
        "restarts_per_period": None if env.restarts_rate_limit_n < 0 else env.restarts_rate_limit_n,
        "restart_period": env.restarts_rate_limit_period_s,
    }


def tags(behavior: Behavior, row: dict[str, Any]) -> dict[str, float]:
    """The TensorBoard scalars of a row of metrics."""
    names = _TAGS | _TRAINERS_TAGS[behavior.trainer_type]
    scalars = {"Is Training": 1.0}
    for name, value in row.items():
        kind, slash, rest = name.partition("/")
        if slash and kind in _TAG_PREFIXES:
            scalars[_TAG_PREFIXES[kind] + rest] = value
        elif names.get(name):
            scalars[names[name]] = abs(value) if name == "policy_loss" else value
    if "episode_return" in row and (extrinsic := behavior.reward_signals.extrinsic):
        scalars["Policy/Extrinsic Reward"] = extrinsic.strength * row["episode_return"]
    return scalars | part_tags(behavior, row)

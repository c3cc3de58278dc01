"""Which known name was meant by one that is not known."""

import difflib
from collections.abc import Collection

# Our name, then those of Stable-Baselines3, CleanRL, Brax, RLlib and ML-Agents, and short forms.
_SYNONYMS = {
    "learning_rate": "lr step_size policy_lr q_lr actor_lr critic_lr",
    "schedule": "lr_schedule learning_rate_schedule anneal_lr",
    "max_grad_norm": "grad_clip clip_grad clip_grad_norm gradient_clip",
    "gamma": "discount discounting discount_factor",
    "rollout": "n_steps num_steps unroll_length horizon time_horizon rollout_length train_freq",
    "hidden": "net_arch hidden_units hidden_size hidden_sizes hidden_dim hidden_layer_sizes layers "
    "num_layers policy_hidden_layer_sizes fcnet_hiddens policy_kwargs",
    "critic_hidden": "value_hidden_layer_sizes",
    "activation": "activation_fn fcnet_activation",
    "encoder": "vis_encode_type features_extractor_class cnn",
    "memory": "lstm use_lstm rnn recurrent use_recurrent",
    "sequence": "sequence_length max_seq_len",
    "normalize_observations": "normalize norm_obs normalize_obs obs_norm",
    "observation_limit": "clip_obs",
    "epochs": "n_epochs num_epoch num_epochs update_epochs num_updates_per_batch num_sgd_iter",
    "minibatches": "num_minibatches n_minibatches nminibatches",
    "gae_lambda": "lambda lambd lam gae",
    "clip": "clip_range clip_coef clip_param clip_ratio clip_eps clipping_epsilon epsilon eps",
    "entropy": "ent_coef entropy_coef entropy_coeff entropy_cost beta",
    "value_weight": "vf_coef vf_loss_coeff value_coef",
    "normalize_advantages": "norm_adv",
    "normalize_returns": "norm_reward normalize_reward normalize_rewards",
    "batch": "batch_size",
    "updates_per_step": "gradient_steps grad_updates_per_step utd replay_ratio steps_per_update",
    "warmup": "learning_starts min_replay_size buffer_init_steps start_steps",
    "capacity": "buffer_size max_replay_size replay_size",
    "n_step": "n_steps",
    "initial_temperature": "ent_coef alpha init_entcoef",
    "continuous_entropy": "target_entropy",
    "steps": "total_timesteps num_timesteps n_timesteps timesteps total_steps max_steps",
    "seeds": "n_seeds num_seeds",
    "num_envs": "n_envs envs",
    "workers": "num_workers n_workers",
    "env": "env_id env_name environment task",
    "env_args": "env_kwargs env_config",
    "max_episode_steps": "episode_length time_limit",
    "agent": "algo algorithm trainer_type",
    "out": "output out_dir output_dir log_dir logdir tensorboard_log results_dir run_id exp_name",
    "force": "overwrite",
    "init_from": "initialize_from init_path",
    "log_every": "log_interval summary_freq",
    "eval_every": "eval_freq eval_interval",
    "eval_episodes": "n_eval_episodes num_eval_episodes",
    "checkpoint_every": "save_freq save_interval checkpoint_interval",
    "quiet": "verbose",
}
# The same subject, but not the same number.
_RELATIVES = {"minibatches": "batch_size minibatch_size", "initial_std": "log_std_init"}
_FAMILIES = [(ours, *others.split()) for ours, others in _SYNONYMS.items()]
_LIKENESS = 0.78


def plain(name: str) -> str:
    """The same for a flag and a key, in any case."""
    return name.lstrip("-").replace("-", "_").lower()


def our_name(name: str) -> str | None:
    """The setting that other libraries call `name`."""
    return next((ours for ours, *others in _FAMILIES if plain(name) in others), None)


def meant(name: str, known: Collection[str]) -> str | None:
    """By meaning first, and then by spelling. None is better than a far-fetched guess."""
    word, choices = plain(name[:200]), {plain(choice): choice for choice in known}
    related = [word, *(x for family in _FAMILIES if word in family for x in family)]
    related += [ours for ours, others in _RELATIVES.items() if word in others.split()]
    if len(related) > 1 or word in choices:  # a word with a meaning is no slip of the finger
        return next((choices[x] for x in related if x in choices), None)
    longer = [x for x in choices if len(word) > 2 and x.startswith(word)]
    shuffled = [x for x in choices if len(word) > 3 and sorted(x) == sorted(word)]
    near = difflib.get_close_matches(word, choices, 1, _LIKENESS) or shuffled or longer
    return choices[min(near, key=len)] if near else None

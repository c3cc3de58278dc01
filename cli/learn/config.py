"""Reading a configuration file. Whatever cannot be honoured is refused here, by name."""

import dataclasses
import logging
import random
from pathlib import Path
from typing import Any

from ...utils.errors import MatineeError, unknown
from ...utils.yaml_files import as_yaml, read_yaml
from .parameters import read_curriculum
from .reading import mapping, merged, read
from .sections import HYPERPARAMETERS, Behavior, Config

log = logging.getLogger(__name__)

# What ML-Agents has and matinee has not, by where a behaviour asks for it.
_MISSING_TRAINERS = ("poca",)
_MISSING_SECTIONS = ("self_play", "behavioral_cloning")
_MISSING_SIGNALS = ("gail", "curiosity", "rnd")
_RANDOM_SEEDS = 10_000


def read_config(path: Path | None, flags: dict[str, Any]) -> Config:
    """`flags` has the file's structure and overrides it. It may also say `deterministic`."""
    flags = dict(flags)
    forced = {"network_settings": {"deterministic": True}} if flags.pop("deterministic", 0) else {}
    content = read_yaml(path) if path else {"default_settings": {}}
    if not content:
        raise MatineeError(f"{path} is empty. For default PPO, give no file at all.")
    config = read(Config, merged(content, {key: x for key, x in flags.items() if x}))

    def behavior(own: Any, where: str) -> Behavior:
        shared = mapping(config.default_settings, "default_settings")
        return _read_behavior(merged(merged(shared, mapping(own, where)), forced), where)

    has_defaults = config.default_settings is not None or not config.behaviors
    seed = config.env_settings.seed
    config = dataclasses.replace(
        config,
        default_settings=behavior({}, "default_settings") if has_defaults else None,
        behaviors={name: behavior(x, f"behaviors.{name}") for name, x in config.behaviors.items()},
        environment_parameters={
            name: read_curriculum(x, f"environment_parameters.{name}")
            for name, x in config.environment_parameters.items()
        },
        env_settings=dataclasses.replace(
            config.env_settings, seed=random.randrange(_RANDOM_SEEDS) if seed < 0 else seed
        ),
        checkpoint_settings=_one_start(config, flags.get("checkpoint_settings", {})),
    )
    for parameter in config.environment_parameters.values():
        for lesson in parameter.curriculum[:-1]:
            behavior_settings(config, lesson.completion_criteria.behavior)
    return config


def behavior_settings(config: Config, name: str) -> Behavior:
    if settings := config.behaviors.get(name, config.default_settings):
        return settings
    raise MatineeError(
        f"The configuration has no settings for the behaviour {name!r}, only for "
        f"{', '.join(config.behaviors)}. Add it under behaviors, or give default_settings."
    )


def describe(config: Config) -> str:
    """The configuration with every default filled in, as a file that can be read again."""
    return as_yaml(dataclasses.asdict(config))


def _read_behavior(content: dict[str, Any], path: str) -> Behavior:
    trainer = str(content.get("trainer_type") or Behavior.trainer_type)
    signals = mapping(content.get("reward_signals"), f"{path}.reward_signals")
    missing = [f"trainer_type {trainer}"] if trainer in _MISSING_TRAINERS else []
    missing += [key for key in _MISSING_SECTIONS if content.pop(key, None) is not None]
    missing += [f"the reward signal {key}" for key in _MISSING_SIGNALS if key in signals]
    if missing:
        raise MatineeError(
            f"{path} asks for {' and '.join(missing)}, which matinee does not have. It trains "
            "ppo and sac on the extrinsic reward; for more, use mlagents-learn."
        )
    if trainer not in HYPERPARAMETERS:
        raise unknown(f"trainer_type in {path}:", trainer, HYPERPARAMETERS)
    if content.pop("framework", None):
        log.warning("%s.framework is obsolete, and has no effect.", path)
    where = f"{path}.hyperparameters"
    try:
        own: Any = read(HYPERPARAMETERS[trainer], content.get("hyperparameters"), where)
    except MatineeError as error:
        raise MatineeError(f"{error} Its trainer_type is {trainer}.") from None
    behavior = dataclasses.replace(read(Behavior, content, path), hyperparameters=own)
    memory = behavior.network_settings.memory
    if memory and memory.sequence_length > own.batch_size:
        raise MatineeError(
            f"In {path}, the memory's sequence_length of {memory.sequence_length} is above the "
            f"batch_size of {own.batch_size}. A batch must hold at least one sequence."
        )
    return behavior


def _one_start(config: Config, flags: dict[str, Any]) -> Any:
    """Of resuming and initialising, the one given as a flag wins; in a tie, resuming does."""
    settings = config.checkpoint_settings
    resume = settings.resume or settings.load_model
    if "initialize_from" in flags and not flags.keys() & {"resume", "load_model"}:
        resume = False
    source = None if resume else settings.initialize_from
    return dataclasses.replace(settings, resume=resume, load_model=False, initialize_from=source)

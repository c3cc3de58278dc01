"""Choosing a run's devices."""

import dataclasses
from typing import Any

import jax
import jax.extend
import psutil

from ..agents.agent import Agent
from ..utils.errors import MatineeError
from ..utils.specs import EnvSpec, has_images
from .placement import Placement
from .runtime import lone_thread
from .settings import RunSettings

# A CPU device pays for its share of each gradient's sum from about this many rows.
_ROWS_PER_CPU, _IMAGES_PER_CPU = 1024, 16
# Below this many multiplications in the widest layer, one thread is the quickest.
_SMALL_PRODUCT = 2**23


def resolve(agent: Agent, spec: EnvSpec, settings: RunSettings, num_envs: int) -> tuple:
    """The agent, the settings and the placement, with every open choice made."""
    agent = agent.resolve(spec, num_envs)
    devices = _choose_devices(agent, spec, settings, num_envs)
    log_every = min(max(settings.steps // 100, 10_000), max(settings.steps // 10, 1))
    settings = dataclasses.replace(
        settings, num_envs=num_envs, devices=len(devices), log_every=settings.log_every or log_every
    )
    return agent, settings, Placement(devices, settings.seeds)


def _choose_devices(agent: Agent, spec: EnvSpec, settings: RunSettings, num_envs: int) -> list[Any]:
    """The devices that share the seeds, or else the lanes, evenly."""
    available, shared = jax.devices(), settings.seeds or num_envs
    what = f"{shared} {'seeds' if settings.seeds else 'environments'}"
    count = len(available) if jax.process_count() > 1 else settings.devices
    if count is None:
        most = len(available)
        if available[0].platform == "cpu" and not settings.seeds:
            rows = _IMAGES_PER_CPU if has_images(spec) else _ROWS_PER_CPU
            most = min(most, agent.batch_size(num_envs) // rows)
        count = max(n for n in range(1, max(most, 1) + 1) if shared % n == 0)
    if count > len(available):
        raise MatineeError(f"devices is {count}, but JAX has only {len(available)} here.")
    if shared % count:
        raise MatineeError(f"{what} cannot be shared evenly between {count} devices.")
    width = max((*agent.hidden, *(agent.critic_hidden or ()), 1))
    product = agent.batch_size(num_envs) * width**2 * (settings.seeds or 1)
    is_small = product < _SMALL_PRODUCT and not has_images(spec) and agent.encoder is None
    if count == 1 and is_small and lone_thread and available[0].platform == "cpu":
        return list(lone_thread)
    return available[:count]


def free_bytes(device: Any) -> int:
    statistics = device.memory_stats() or {}
    if "bytes_limit" in statistics:
        return statistics["bytes_limit"] - statistics["bytes_in_use"]
    return psutil.virtual_memory().available

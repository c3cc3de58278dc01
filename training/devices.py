"""Setting up JAX for a run, and choosing its devices."""

import dataclasses
import math
import os
from typing import Any
from unittest import mock

import jax
import jax.extend
import platformdirs
import psutil
from jax.experimental.compilation_cache import compilation_cache

from ..agents.agent import Agent
from ..utils.errors import MatineeError
from ..utils.specs import EnvSpec, has_images
from .placement import Placement
from .settings import RunSettings

_CACHE_BYTES = 2**30
# A CPU device pays for its share of each gradient's sum from about this many rows.
_ROWS_PER_CPU, _IMAGES_PER_CPU = 1024, 16
# Below this many multiplications in the widest layer, one thread is the quickest.
_SMALL_PRODUCT = 2**23
_lone_thread: list[Any] = []


def prepare_jax(devices: int | None = None) -> None:
    """Choose what JAX still lets us choose, leaving alone what the user has set."""
    config = jax.config.values
    if config["jax_compilation_cache_dir"] is None and config["jax_enable_compilation_cache"]:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("matinee"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()
    is_set = "--xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if config["jax_num_cpu_devices"] < 0 and not is_set:
        try:
            jax.config.update("jax_num_cpu_devices", 1)
        except RuntimeError:  # too late: JAX has started
            return
        # Handing a small call to another thread takes longer than the call.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        if not jax.distributed.is_initialized():
            _lone_thread.append(_device_with_one_thread())
        # XLA's own threads do little for small operations; a device per core does more.
        jax.config.update("jax_num_cpu_devices", max(devices or 0, _cores()))


def _device_with_one_thread() -> Any:
    """A CPU device apart from JAX's own, made before those are.

    XLA hands parts of even a tiny update to other threads, which costs more than it saves, and
    the size of a backend's thread pool is the only way to stop it.
    """
    platforms = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "cpu")
    with mock.patch.dict(os.environ, PJRT_NPROC="1"):
        (device,) = jax.devices()
    jax.extend.backend.clear_backends()
    jax.config.update("jax_platforms", platforms)
    return device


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
    if count == 1 and is_small and _lone_thread and available[0].platform == "cpu":
        return list(_lone_thread)
    return available[:count]


def free_bytes(device: Any) -> int:
    statistics = device.memory_stats() or {}
    if "bytes_limit" in statistics:
        return statistics["bytes_limit"] - statistics["bytes_in_use"]
    return psutil.virtual_memory().available


def _cores() -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else math.inf
    return int(min(allowed, psutil.cpu_count(logical=False) or 1))

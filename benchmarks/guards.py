"""What the guards on an environment cost, on the workloads whose steps are the cheapest."""

import statistics
import time
from unittest import mock

import jax.numpy as jnp
from contestants import WORKLOADS

import matinee
from matinee.envs import CompiledLanes, compiled, frames, precision
from matinee.training import RunSettings
from matinee.training.compiled_engine import CompiledEngine
from matinee.training.devices import resolve
from matinee.training.engine import Engine
from matinee.training.host_engine import HostEngine
from matinee.training.interrupts import Interrupts
from matinee.training.runtime import prepare_jax
from matinee.training.tally import Tally

ROUNDS, ITERATIONS = 101, 4


def seconds(engine: Engine) -> float:
    start = time.perf_counter()
    engine.advance(ITERATIONS, 0, [Tally()], Interrupts())
    return time.perf_counter() - start


def warm_engine(name: str) -> Engine:
    work = WORKLOADS[name]
    env = matinee.make_env(work["env"], work["num_envs"])
    agent = matinee.agents.PPO.classic(**work["settings"])
    agent, *rest = resolve(agent, env.spec, RunSettings(), work["num_envs"])
    engine = (CompiledEngine if isinstance(env, CompiledLanes) else HostEngine)(agent, env, *rest)
    engine.start()
    seconds(engine)
    return engine


if __name__ == "__main__":
    prepare_jax()
    for workload in ("ppo-jax", "ppo-gym"):
        guarded = warm_engine(workload)
        with (
            mock.patch.object(compiled.JaxLanes, "_fault", lambda *_, **__: jnp.int32(0)),
            mock.patch.object(compiled, "_finite", lambda x: x),
        ):
            bare = warm_engine(workload)
        ratios = []
        for _ in range(ROUNDS):  # in turn, so that the machine's drift cancels
            with (
                mock.patch.object(frames.Frame, "is_sound", lambda _: True),
                mock.patch.object(precision.Precision, "is_due", lambda _: False),
            ):
                without = seconds(bare)
            ratios.append(seconds(guarded) / without)
        print(f"{workload}: the guards cost {statistics.median(ratios) - 1:+.1%}")

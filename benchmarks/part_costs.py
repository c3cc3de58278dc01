"""The processor time of one learning phase with each built-in part, small and ten times larger.

The larger case has ten times the batch, and ten times the demonstrations.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import jax

import matinee
from matinee.agents import PPO, SAC, Policy
from matinee.training import collect, start_lanes, task_of

KEY, LANES, SECONDS = jax.random.key(0), 4, 1.0
CASES = [
    (PPO, "matinee:Courier", ["rnd", "curiosity", "gail", "cloning"]),
    (SAC, "matinee:BitFlip", ["hindsight", "rnd", "curiosity", "gail", "cloning"]),
    (SAC, "matinee:Beacon", ["random_shift"]),
]


def milliseconds(agent: Any, env: str) -> float:
    lanes = matinee.make_env(env)
    agent = agent.resolve(lanes.spec, LANES).prepare(task_of(lanes))

    def begin() -> tuple:
        state = agent.init(lanes.spec, KEY, LANES)
        return state, collect(agent, lanes, state, start_lanes(lanes, state, KEY, LANES), KEY)[1]

    state, block = jax.jit(begin)()
    learn = jax.jit(agent.learn).lower(state, block, KEY).compile()
    jax.block_until_ready(learn(state, block, KEY))
    start, calls = time.process_time(), 0
    while time.process_time() - start < SECONDS:
        jax.block_until_ready(learn(state, block, KEY))
        calls += 1
    return 1000 * (time.process_time() - start) / calls


def measure(kind: type, env: str, part: str | None, size: int, folder: Path) -> float:
    given: dict[str, Any] = {"part": part}
    if part in ("gail", "cloning"):
        given["demonstrations"] = path = folder / f"{env.partition(':')[2]}-{size}"
        if not path.exists():
            spec = matinee.make_env(env).spec
            model = jax.jit(lambda: PPO().resolve(spec, 1).init_model(spec, KEY))()
            matinee.evaluate(Policy(model), env, 20 * size, record=path)
    sizes = {"batch": 64 * size, "warmup": 0, "capacity": 1000, "hidden": (64, 64)}
    sizes = {"rollout": 256 * size} if kind is PPO else sizes
    return milliseconds(kind(parts=[given] if part else [], **sizes), env)


if __name__ == "__main__":
    print("| Agent | Task | Part | Small, ms | Ten times, ms |", "|---" * 5 + "|", sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        for kind, env, parts in CASES:
            for part in None, *parts:
                times = [f"{measure(kind, env, part, n, Path(folder)):.1f}" for n in (1, 10)]
                cells = kind.__name__, env, part or "none", *times
                print(f"| {' | '.join(cells)} |", flush=True)

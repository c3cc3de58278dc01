"""Profile workloads of workloads.toml: the time in each compiled function, by kind of operation.

Tracing slows the smallest operations down, so their share is a little too high. On several devices
a call returns at once, so only its operations tell.
"""

import argparse
import collections
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
from contestants import WORKLOADS

import matinee

KINDS = {
    "products and sums": r"ynn|dot|conv_",
    "copies and transposes": r"copy|transpose|concatenate|dynamic-update-slice|gather|pad",
    "waiting for other devices": r"psum|all-reduce|all.gather",
    "elementwise": r"",
}
# These only hold other operations.
CONTAINERS = r"while|cond"


def trace(work: dict[str, Any], folder: Path) -> float:
    """Record a twentieth of a pass or so, after a whole one. Returns the seconds recorded."""
    options, stamps = jax.profiler.ProfileOptions(), []
    options.python_tracer_level = 0

    def at_row(row: dict[str, Any]) -> None:
        if row["step"] >= work["steps"] and not stamps:
            jax.profiler.start_trace(folder, profiler_options=options)
            stamps.append((row["step"], time.perf_counter()))
        elif len(stamps) == 1 and row["step"] > stamps[0][0]:
            stamps.append((row["step"], time.perf_counter()))
            jax.profiler.stop_trace()

    matinee.train(
        getattr(matinee.agents, work["agent"].upper()).classic(**work["settings"]),
        work["env"],
        work["steps"] * 5 // 4,
        num_envs=work["num_envs"],
        seeds=work.get("seeds"),
        log_every=work["steps"] // 20,
        eval_episodes=0,
        quiet=True,
        callback=at_row,
    )
    return stamps[1][1] - stamps[0][1]


def report(folder: Path, seconds: float) -> None:
    calls, kinds = collections.Counter(), collections.defaultdict(collections.Counter)
    profile = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    for line in (line for plane in profile.planes for line in plane.lines):
        covered = 0
        for event in line.events:
            called = re.fullmatch(r"PjitFunction\((.*)\)", event.name)
            if called and event.start_ns >= covered:  # a call is recorded twice, one in the other
                calls[called[1]] += event.duration_ns / 1e9
                covered = event.end_ns
            module = dict(event.stats).get("hlo_module")
            if module and not re.match(f"{CONTAINERS}|end:", event.name):
                kind = next(k for k, pattern in KINDS.items() if re.search(pattern, event.name))
                kinds[module.removeprefix("jit_")][kind] += event.duration_ns / 1e9
    for name, total in calls.most_common(2):
        print(f"  calls of {name}: {total / seconds:.0%} of the time")
    for name, parts in kinds.items():
        if (busy := parts.total()) > seconds / 100:
            shares = ", ".join(f"{kind} {x / busy:.0%}" for kind, x in parts.most_common())
            print(f"  operations of {name} keep {busy / seconds:.2f} cores busy: {shares}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    for workload in parser.parse_args().workloads:
        print(workload)
        with tempfile.TemporaryDirectory() as scratch:
            report(Path(scratch), trace(WORKLOADS[workload], Path(scratch)))

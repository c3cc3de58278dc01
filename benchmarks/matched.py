"""Steps per second on matched work: matinee and its peers in turn, with medians and ratios."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from contestants import WORKLOADS
from provenance import describe_machine

HERE = Path(__file__).parent


def measure(python: str, name: str, workload: str, pinned: bool, smoke: bool) -> dict[str, Any]:
    """One fresh process, with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as output:
        cold = {"JAX_COMPILATION_CACHE_DIR": cache} if name == "matinee" else {}
        command, start, peak = (
            [python, str(HERE / "contestants.py"), name, workload] + ["smoke"] * smoke,
            time.time(),
            0,
        )
        process = psutil.Popen(command, stdout=output, stderr=output, env=os.environ | cold)
        if pinned:
            process.cpu_affinity(process.cpu_affinity()[:1])
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.1)
        output.seek(0)
        text = output.read().decode()
    if process.returncode:
        sys.exit(f"{name} failed on {workload}:\n{text}")
    result = json.loads(next(line for line in text.splitlines() if line.startswith('{"rate"')))
    return result | {"start_up": result["ready"] - start, "peak_mb": peak / 1e6}


def compare(workload: str, peers_python: str | None, flags: argparse.Namespace) -> str:
    """Print each entrant's figures, and return the workload's row of the table."""
    work = WORKLOADS[workload]
    peers = work["peers"] if peers_python else []
    pinnings = (False,) if flags.gpu else (False, True)
    entrants = [("matinee", False), *((peer, pinned) for peer in peers for pinned in pinnings)]
    results: dict[tuple[str, bool], list[dict[str, Any]]] = {entrant: [] for entrant in entrants}
    for _ in range(1 if flags.smoke else flags.repeats):
        for name, pinned in entrants:
            python = sys.executable if name == "matinee" else str(peers_python)
            results[name, pinned].append(measure(python, name, workload, pinned, flags.smoke))
        # A peer's better form is plain after one round, and only that form is repeated.
        fastest = max((results[entrant][0]["rate"] for entrant in entrants[1:]), default=0)
        entrants[1:] = [e for e in entrants[1:] if results[e][0]["rate"] > 0.85 * fastest]

    def median(entrant: tuple[str, bool], figure: str) -> float:
        return statistics.median(result[figure] for result in results[entrant])

    ours, *theirs = results
    for entrant in results:
        for figure in ("weights", "updates_per_step"):
            mine, other = median(ours, figure), median(entrant, figure)
            assert math.isclose(mine, other, rel_tol=1e-9), f"{figure}: {mine}, {entrant} {other}"
        print(
            f"  {entrant[0] + ', one core' * entrant[1]:18}{median(entrant, 'rate'):14,.0f} steps/s"
            f"{median(entrant, 'start_up'):7.1f} s to start{median(entrant, 'peak_mb'):7,.0f} MB"
            f"   runs: {[round(result['rate']) for result in results[entrant]]}"
        )
    if not theirs:
        return f"| {workload} | none | {median(ours, 'rate'):,.0f} | | | |"
    peer = max(theirs, key=lambda entrant: median(entrant, "rate"))
    rate, other = median(ours, "rate"), median(peer, "rate")
    goals = work.get("gpu", {}) if flags.gpu else work
    marks = f"{goals.get('least', '')} | {goals.get('target', '')}"
    return f"| {workload} | {peer[0]} | {rate:,.0f}, {other:,.0f} | {rate / other:.2f} | {marks} |"


def install_peers(folder: Path, with_cuda: bool) -> str:
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [python, "-m", "pip", "install"]
        subprocess.run([*install, "-r", HERE / "peers.txt"], check=True)
        if with_cuda:
            subprocess.run([*install, "jax[cuda13]", "-r", HERE / "peers.txt"], check=True)
    return str(python)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--gpu", action="store_true", help="the workloads and goals of a GPU")
    parser.add_argument("--smoke", action="store_true", help="tiny runs that only test this script")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"), help="made if missing")
    parser.add_argument("--alone", action="store_true", help="time no peers")
    flags = parser.parse_args()
    if strangers := set(flags.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(strangers)}")
    usual = [name for name in WORKLOADS if ("gpu" if flags.gpu else "target") in WORKLOADS[name]]
    needs_gpu = flags.gpu and not flags.smoke
    machine = describe_machine(needs_gpu)
    peers_python = None if flags.alone else install_peers(flags.peers, needs_gpu)
    if peers_python and needs_gpu:
        describe_machine(needs_gpu, peers_python)  # a peer on the CPU would flatter us
    rows = []
    for chosen in flags.workloads or usual:
        print(chosen, flush=True)
        rows.append(compare(chosen, peers_python, flags))
    heading = "| Workload | Fastest peer | Steps/s: ours, theirs | Ratio | Least | Goal |"
    print("", machine, heading, "|---" * 6 + "|", *rows, sep="\n")

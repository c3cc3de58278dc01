"""Resident memory over a long run, with logs, evaluations and checkpoints going on.

    python benchmarks/memory_growth.py [ppo|sac] [ENV] [--seconds 600] [flags of matinee train]

The time counts from the first row of metrics. Its first tenth, by default a minute, is left out.
Growth is from the median of the next tenth to that of the last; 5% or more is exit code 1.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

LIMIT = 0.05
# Steps between rows; evaluations and checkpoints come at every tenth.
INTERVALS = {"ppo": 20_000, "sac": 500}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("agent", nargs="?", choices=INTERVALS, default="ppo")
    parser.add_argument("env", nargs="?", default="matinee:Moving")
    parser.add_argument("--seconds", type=float, default=600)
    flags, others = parser.parse_known_args()
    interval = INTERVALS[flags.agent]
    with tempfile.TemporaryDirectory() as folder:
        words = (
            f"train {flags.agent} {flags.env} --steps {10**12} --quiet --log-every {interval} "
            f"--eval-every {10 * interval} --checkpoint-every {10 * interval}"
        ).split()
        metrics, sizes = Path(folder, "metrics.jsonl"), []
        process = psutil.Popen([sys.executable, "-m", "matinee", *words, "--out", folder, *others])
        try:
            while len(sizes) < 200:
                time.sleep(flags.seconds / 200)
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, words)
                if metrics.exists() and metrics.stat().st_size:
                    sizes.append(sum(p.memory_info().rss for p in (process, *process.children())))
        finally:
            if process.poll() is None:
                process.terminate()
            process.wait()
        rows = len(metrics.read_bytes().splitlines())
    tenths = [statistics.median(sizes[i : i + 20]) / 1e6 for i in range(0, 200, 20)]
    growth = tenths[-1] / tenths[1] - 1
    print(f"{flags.agent} on {flags.env}: {rows} rows, {rows // 10} evaluations and checkpoints")
    print("MB in each tenth:", *(f"{size:.0f}" for size in tenths))
    print(f"Growth after the first tenth: {growth:+.1%}")
    sys.exit(growth >= LIMIT)


if __name__ == "__main__":
    main()

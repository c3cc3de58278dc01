"""The line that says what a table was measured on."""

import subprocess
import sys
from pathlib import Path

_ASK = (
    "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind, jax.__version__, sep=';')"
)


def describe_machine(needs_accelerator: bool, python: str = sys.executable) -> str:
    # In another process, since JAX would keep most of a GPU's memory from the contestants.
    answer = subprocess.check_output([python, "-c", _ASK], text=True)
    platform, device, version = answer.strip().split(";")
    if needs_accelerator and platform == "cpu":
        sys.exit(f"The JAX of {python} sees no accelerator. To try this on a CPU, add --smoke.")
    command = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return f"{device}, JAX {version}, commit {commit.stdout.strip() or 'unknown'}\n"

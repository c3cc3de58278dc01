"""The entry point: choose a command, and turn a user's mistake into a message and exit code 2."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..utils.errors import MatineeError

# Each is a module with `main(arguments)`, imported only when chosen so that help is quick.
COMMANDS = {
    "train": "train PPO or SAC; with no arguments, on a built-in task",
    "resume": "continue a run from its latest checkpoint",
    "eval": "play episodes with a run's policy",
    "export": "write a run's policy as an ONNX file",
    "report": "compare runs on one HTML page",
    "learn": "train a Unity game from the YAML and flags of mlagents-learn",
}


def allow_own_modules() -> None:
    """For my_module:MyTask-v0. It is not done always: this folder may have come with a run."""
    sys.path.append("")  # last, so that a user's files shadow nothing


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser("matinee", description="PPO and SAC in JAX.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    if command in ("train", "learn") or any(x.partition("=")[0] == "--agent" for x in arguments):
        allow_own_modules()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path may not fit a log file's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        importlib.import_module(f".{command}", __package__).main(arguments[1:])
    except MatineeError as error:
        print(f"matinee: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)

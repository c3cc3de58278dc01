"""Writes tests/training/stored/: one tiny run of each agent, which later releases must open.

Run it only to add a format, or before a first release. Users' folders cannot be made again.
"""

import json
import shutil
from pathlib import Path

import run_toys

STORED = Path(__file__).parents[1] / "training" / "stored"

if __name__ == "__main__":
    for agent in run_toys.AGENTS:
        folder = STORED / agent
        shutil.rmtree(folder, ignore_errors=True)
        # config.yaml lists every setting, so the run does not depend on any default.
        run = run_toys.train(folder, agent, steps=128)
        (folder / "actions.json").write_text(json.dumps(run_toys.actions(run.policy)))
        # An events file has the host in its name, and Orbax's receipts hold absolute paths.
        for pattern in ("events.*", ".lock", "commit_success.txt"):
            for path in folder.rglob(pattern):
                path.unlink()

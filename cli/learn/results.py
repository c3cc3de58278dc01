"""The folder results/<run-id>, in ML-Agents' layout. Each behaviour's folder is an ordinary run."""

import contextlib
import json
import logging
import os
from collections.abc import Collection, Mapping
from importlib import metadata
from pathlib import Path

from ...storage import events, files
from ...storage import folder as runs
from ...storage.lock import LEASE, LOCK, locked
from ...storage.saves import saved_steps
from ...utils.errors import MatineeError
from ...utils.paths import local_path
from .config import describe
from .sections import Behavior, Config

log = logging.getLogger(__name__)

LOGS = "run_logs"
_STATUS = Path(LOGS, "training_status.json")
_OURS = "matinee_version"


class Results:
    """Making one refuses what cannot be done, and changes nothing."""

    def __init__(self, config: Config) -> None:
        self._config, self._settings = config, config.checkpoint_settings
        settings = self._settings
        self.folder = local_path(settings.results_dir) / settings.run_id
        self._source = None
        if settings.initialize_from:
            self._source = local_path(settings.results_dir) / settings.initialize_from
            _require_run(self._source, "initialize from")
        behaviors = filter(None, (config.default_settings, *config.behaviors.values()))
        paths = [local_path(behavior.init_path) for behavior in behaviors if behavior.init_path]
        for path in () if settings.resume else paths:
            self._check_init_path(path)
        # Without other weights to play, inference plays the run itself.
        self.continues = settings.resume or (settings.inference and not (self._source or paths))
        if self.continues:
            _require_run(self.folder, "resume" if settings.resume else "play")
        elif not settings.inference:
            self._check_vacancy()

    def lessons(self) -> dict[str, int]:
        """The lesson numbers at which to start. Without a checkpoint, a run starts over."""
        is_saved = any(map(saved_steps, self.folder.glob(f"*/{runs.CHECKPOINTS}")))
        status = _status(self.folder) if self.continues and is_saved else {}
        return {name: x["lesson_num"] for name, x in status.items() if "lesson_num" in x}

    def occupy(self, stack: contextlib.ExitStack) -> None:
        """Be the folder's only writer. What ML-Agents left there is moved aside, never deleted."""
        if _is_from_mlagents(self.folder):
            aside = files.set_aside(Path(os.path.abspath(self.folder)), "-mlagents")
            log.warning("Moved the results of ML-Agents to %s.", aside)
        stack.enter_context(locked(self.folder))
        for folder in (self.folder, self.folder / LOGS):
            files.remove_dead_drafts(folder)

    @property
    def replaces(self) -> bool:
        """Whether there is an earlier run here that this one does not continue."""
        return not self.continues and bool(behavior_folders(self.folder))

    def begin(self, lessons: Mapping[str, int], opened: Collection[str]) -> None:
        """Record the run, in place of an earlier one unless it continues that.

        The folders of the `opened` behaviours are locked and cleared by their own trainers.
        """
        for run in () if self.continues else behavior_folders(self.folder):
            if run.name not in opened:
                with locked(run):
                    runs.remove_run(run)
            for path in (*self.numbered_models(run.name), self.final_model(run.name)):
                files.remove(path)
        self.write_status(lessons)
        files.write_text(self.folder / runs.LEARN_CONFIG, describe(self._config))

    def write_status(self, lessons: Mapping[str, int]) -> None:
        status: dict[str, dict] = {name: {"lesson_num": n} for name, n in lessons.items()}
        status.setdefault("metadata", {})[_OURS] = metadata.version("matinee")
        files.write_text(self.folder / _STATUS, json.dumps(status, indent=4))

    def behavior_folder(self, name: str) -> Path:
        if Path(name).name != name or name in ("", "..", LOGS):
            raise MatineeError(f"The Behavior Name {name!r} cannot name a folder. Change it.")
        if not self._settings.inference:
            runs.refuse_link_to_run(self.folder / name)
        return self.folder / name

    def initial_weights(self, name: str, behavior: Behavior) -> Path | None:
        """The run folder that a behaviour takes its first weights from."""
        if self._settings.resume and (self.folder / name / runs.CONFIG).exists():
            recorded = runs.read_config(self.folder / name).get("init_from")
            return Path(recorded) if recorded and not self._settings.inference else None
        if behavior.init_path and not self.continues:
            return local_path(behavior.init_path)
        return self._source and self._source / name

    def final_model(self, name: str) -> Path:
        return self.folder / f"{name}.onnx"

    def numbered_model(self, name: str, step: int) -> Path:
        return self.folder / name / f"{name}-{step}.onnx"

    def numbered_models(self, name: str) -> list[Path]:
        """Oldest first."""
        ends = (path.stem.removeprefix(f"{name}-") for path in (self.folder / name).glob("*.onnx"))
        paths = (
            self.numbered_model(name, n) for n in sorted(map(int, filter(str.isdecimal, ends)))
        )
        return [path for path in paths if path.exists()]

    def _check_vacancy(self) -> None:
        if self._source and self._source.resolve() == self.folder.resolve():
            raise MatineeError("A run cannot be initialized from itself. Choose another --run-id.")
        if self._settings.force:
            return
        if _is_from_mlagents(self.folder):
            raise MatineeError(
                f"{self.folder} holds results of ML-Agents. Choose another --run-id, or pass "
                "--force to have them moved aside."
            )
        # A game that never connected leaves its log, which is no reason to refuse.
        if any(path.name not in (LOGS, LOCK, LEASE) for path in self.folder.glob("*")):
            raise MatineeError(
                f"{self.folder} already holds a run. Continue it with --resume, replace it with "
                "--force, or choose another --run-id."
            )

    def _check_init_path(self, path: Path) -> None:
        if not (path / runs.VERSIONS).is_file():
            raise MatineeError(
                f"init_path should be a behaviour's folder of a matinee run, such as "
                f"results/first/Walker, not {path}. PyTorch checkpoints cannot be read."
            )
        if path.resolve().parent == self.folder.resolve() and not self._settings.inference:
            raise MatineeError("init_path lies in the run that would be replaced. Change --run-id.")


def _require_run(folder: Path, purpose: str) -> None:
    if _is_from_mlagents(folder):
        raise MatineeError(
            f"Cannot {purpose} {folder}: it holds results of ML-Agents, whose PyTorch checkpoints "
            "matinee cannot read. Start a new run under another --run-id."
        )
    if not _is_ours(folder):
        raise MatineeError(f"There is no run to {purpose} at {folder}.")


def _status(folder: Path) -> dict[str, dict]:
    try:
        return json.loads((folder / _STATUS).read_bytes())
    except FileNotFoundError, NotADirectoryError:
        return {}
    except (OSError, ValueError) as error:
        raise MatineeError(f"Cannot read {folder / _STATUS}: {error}.") from error


def _is_ours(folder: Path) -> bool:
    return _OURS in _status(folder).get("metadata", {})


def _is_from_mlagents(folder: Path) -> bool:
    # It writes its status only on exit, so a run that was killed shows by its other files.
    strays = (
        x.parent for x in folder.glob("*/*") if x.suffix == ".pt" or events.is_named_so(x.name)
    )
    if any(not (parent / runs.VERSIONS).exists() for parent in strays):
        return True
    signs = (folder / _STATUS).exists() or (folder / runs.LEARN_CONFIG).exists()
    return signs and not _is_ours(folder)


def behavior_folders(folder: Path) -> list[Path]:
    return [path for path in files.entries(folder) if runs.starts(path) and not path.is_symlink()]

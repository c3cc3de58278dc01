"""The settings of a run. Free of JAX, so that `--help` is quick."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Interval

from ..envs.settings import EnvSettings
from ..storage.grids import check_size
from ..utils.errors import MatineeError
from ..utils.paths import local_path
from ..utils.settings import OPEN, Count, Fraction, Open, Rows, Size, Steps, Whole, hints, laid_over
from .curriculum import final_values, read_parameters
from .self_play import read_self_play

MOST_EPISODES = 10**6


@dataclass(frozen=True, kw_only=True)
class RunSettings(EnvSettings):
    """Steps and intervals count environment steps, summed over environments."""

    steps: Open[Steps] = OPEN
    """How long to train; rounded up to whole rollouts. By default 300,000, or for Brax and
    Playground on an accelerator 10,000 in each environment."""
    seed: Annotated[int, Interval(ge=0, lt=2**31)] = 0
    """Decides all randomness."""
    seeds: Size | None = None
    """Train this many independent runs in one program, with the seeds seed, seed + 1, ..."""
    sweep: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """Numeric agent settings with one value for each of those runs."""
    grid: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """Values for any settings, or for env or agent. Each combination is trained with all seeds."""
    num_envs: Open[Rows] = OPEN
    """Environments per run; by default the agent chooses."""
    parameters: dict[str, Any] = field(default_factory=dict)
    """Environment parameters: for each name a number, a sampler, or a list of lessons."""
    self_play: dict[str, Any] | bool | None = None
    """In a game with teams: learn against frozen copies of present and past policies. It takes
    save_every, window, swap_every, latest, team_change and initial_elo."""
    stagger: bool = True
    """Cut the first episodes short, so that they do not all reach their time limit together."""
    deterministic: bool = False
    """On a GPU, give up some speed so that repeats and resumed runs are bit-identical."""
    out: Path | None = None
    """The run folder. Without one, `matinee.train` writes nothing."""
    force: bool = False
    """Replace the run that is in that folder."""
    init_from: Path | None = None
    """Start from the weights and observation statistics of this run."""
    init_only: tuple[str, ...] = ()
    """Take only these of its weights: encoder, memory, body, head, actor, critic, or a group such
    as actor_body."""
    freeze: tuple[str, ...] = ()
    """Keep these of the weights that were taken, and their statistics, from changing."""
    log_every: Open[Steps] = OPEN
    """Steps between rows of metrics; by default 10,000, but a tenth of a run of under 100,000 steps
    and a hundredth of one of over a million."""
    eval_every: Steps | None = None
    """Steps between evaluations; by default there is only one, at the end."""
    eval_episodes: Annotated[int, Interval(ge=0, le=MOST_EPISODES)] = 20
    """Episodes per evaluation; 0 for no evaluation."""
    eval_env: Any = None
    """Evaluate in this environment instead of the training one."""
    eval_env_args: dict[str, Any] | None = None
    """Its keyword arguments. Without eval_env, they are laid over env_args."""
    eval_sums: tuple[str, ...] = ()
    """Numbers in every step's info to add up over each evaluated episode, as eval/NAME_sum."""
    checkpoint_every: Steps | None = None
    """Steps between checkpoints; by default there is one every five minutes."""
    keep_checkpoints: Count = 3
    """How many of the latest checkpoints to keep."""
    drop_nonfinite: Fraction = 0.0
    """The share of transitions that may be dropped for a NaN or infinity before the run stops."""
    devices: Size | None = None
    """How many devices to use; by default all accelerators, or the CPU cores that help."""
    replay_on: Literal["auto", "device", "host"] = "auto"
    """Where replay lives; auto means on the device if it fits."""
    coordinator: str | None = None
    """HOST:PORT of the first of several machines. SLURM and MPI need none of these three."""
    num_processes: Size | None = None
    """How many processes take part; 1 keeps a process alone under SLURM or MPI."""
    process_id: Whole | None = None
    """Which of them this is."""
    quiet: bool = False
    """Print no summary and no progress bar."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "self_play", read_self_play(self.self_play))
        super().__post_init__()
        for name in ("out", "init_from"):
            if path := getattr(self, name):
                object.__setattr__(self, name, local_path(path))
        object.__setattr__(self, "parameters", read_parameters(self.parameters))
        self._check_grid()
        for name in ("init_only", "freeze"):
            if getattr(self, name) and not (self.init_from or "init_from" in self.grid):
                raise MatineeError(f"{name} needs init_from, the run whose weights to start from.")
        for name, values in self.sweep.items():
            if self.seeds is None:
                object.__setattr__(self, "seeds", len(values))
            if len(values) != self.seeds or not values:
                raise MatineeError(
                    f"The sweep has {len(values)} values of {name} for {self.seeds} runs; "
                    "give one value for each."
                )
        if self.seed + (self.seeds or 1) > 2**31:
            raise MatineeError(f"seed plus seeds can be at most {2**31:,}.")
        together = self.coordinator, self.num_processes, self.process_id
        if any(x is not None for x in together) and self.num_processes != 1:
            if None in together or (self.process_id or 0) >= (self.num_processes or 0):
                raise MatineeError(
                    "Give all of coordinator, num_processes and a process_id below num_processes."
                )
            if not re.fullmatch(r".+:\d+", str(self.coordinator)):
                raise MatineeError(f"coordinator should be HOST:PORT, not {self.coordinator!r}.")
        for name in ("eval_every", "eval_sums"):
            if getattr(self, name) and not self.eval_episodes:
                raise MatineeError(f"{name} needs eval_episodes of at least 1.")

    def _check_grid(self) -> None:
        grid = {}
        for key, values in self.grid.items():
            name, dot, within = key.partition(".")
            if (name := name.replace("-", "_")) in ("seed", "seeds"):
                raise MatineeError("Every arm of a grid has the same seeds. Give them as seeds=N.")
            if name in ("grid", "sweep", "devices", *UNRECORDED):
                raise MatineeError(f"{name} cannot differ between the arms of a grid.")
            grid[name + dot + within] = values
        if grid and self.sweep:
            raise MatineeError("Give either grid, which crosses its values, or sweep.")
        check_size(grid)
        object.__setattr__(self, "grid", grid)

    @property
    def for_env(self) -> dict[str, Any]:
        """The keyword arguments of `make_env` for training, less the lessons' values."""
        return {name: getattr(self, name) for name in hints(EnvSettings)}

    @property
    def for_eval_env(self) -> dict[str, Any]:
        """The keyword arguments of `make_env` for evaluation."""
        own = self.for_env | {"parameters": final_values(self.parameters)}
        if self.eval_env is not None:
            own |= {"env_args": {}, "workers": None, "parameters": {}}
        return own | {"env_args": laid_over(own["env_args"], self.eval_env_args or {})}


def with_changes(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings with new values. The environment's mappings are merged; None clears one."""
    merged = {name: laid_over(config.get(name), changes[name]) for name in changes.keys() & _MERGED}
    other = changes.get("eval_env", own := config.get("eval_env"))
    if other != own and not isinstance(own, Mapping):  # code is given again, not changed
        merged["eval_env_args"] = changes.get("eval_env_args")  # the old ones were the other's
    changed = {**config, **changes, **merged}
    return {name: x for name, x in changed.items() if x is not None or name not in _MAPPINGS}


_MERGED = "env_args", "eval_env_args", "images", "arguments", "parameters"
_MAPPINGS = *_MERGED, "sweep", "grid"
# These say how one process was started, not what was trained, so a run does not record them.
UNRECORDED = ("out", "force", "quiet", "coordinator", "num_processes", "process_id", "arms")
# What may differ when a run continues. Anything else would make it another run.
CHANGEABLE = (
    *("steps", "log_every", "eval_every", "eval_episodes", "eval_env", "eval_env_args"),
    *("eval_sums", "checkpoint_every", "keep_checkpoints", "drop_nonfinite"),
    *("devices", "replay_on"),
    *("env", "env_args", "workers", "quiet", "coordinator", "num_processes", "process_id"),
)

"""Playing whole episodes with a fixed policy."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Interval

from ..agents.model import Model
from ..agents.policy import Policy
from ..envs.lanes import EMPTY_MASK, CompiledLanes, faults
from ..envs.make import is_unity, lanes_of, make_env, video_args
from ..networks.distributions import draw_noise
from ..utils.errors import MatineeError
from ..utils.settings import Count, check
from ..utils.specs import EnvSpec, Tree, branch_sizes, leaves, map_leaves, stored_dtype
from .keys import EVALUATE, key_for, lane_keys
from .video import recording

# An episode that nothing else ends is cut here.
LONGEST_EPISODE = 30_000
_MOST_HOST_LANES = 10
_Seed = Annotated[int, Interval(ge=0, lt=2**32)]


@dataclass(frozen=True)
class Evaluation:
    returns: np.ndarray  # [episodes], in the environment's own units
    lengths: np.ndarray


class Score(NamedTuple):
    """Of the one episode that each lane plays in a round."""

    returns: Any
    lengths: Any
    playing: Any
    fault: Any

    def after(self, step: Any, xp: Any) -> "Score":
        """`step` has the reward, valid, ended and fault of a `Step`."""
        return Score(
            self.returns + xp.where(self.playing, step.reward, 0),
            self.lengths + (self.playing & step.valid),
            self.playing & ~step.ended & (self.lengths + 1 < LONGEST_EPISODE),
            xp.where(self.playing & (self.fault == 0), step.fault, self.fault),
        )


def evaluate(
    policy: Policy,
    env: Any,
    episodes: int = 20,
    *,
    seed: int = 0,
    deterministic: bool = True,
    video: str | Path | None = None,
    **env_settings: Any,
) -> Evaluation:
    """Play `episodes` episodes. `env` and `env_settings` are as for `make_env`.

    `video` names a .gif or .mp4 file for the first episode.
    """
    if not isinstance(policy, Policy):
        raise MatineeError(f"evaluate needs a policy, such as matinee.load(DIR), not {policy!r}.")
    episodes, seed = check("episodes", episodes, Count), check("seed", seed, _Seed)
    with contextlib.ExitStack() as stack:
        show = None
        if video is not None:
            if is_unity(env):
                raise MatineeError("A Unity game sends no picture to record. Watch its window.")
            show = stack.enter_context(recording(Path(video)))
            env_settings["env_args"] = video_args(env) | env_settings.get("env_args", {})
        evaluator = open_evaluator(policy.spec, env, episodes, env_settings, deterministic)
        stack.callback(evaluator.close)
        return evaluator(policy.model, seed, show)


def open_evaluator(
    spec: EnvSpec,
    env: Any,
    episodes: int,
    env_settings: dict[str, Any],
    deterministic: bool = True,
    drop: bool = False,
) -> Any:
    """An `Evaluator`, or its like for a Unity game, whose agents are no lanes."""
    if is_unity(env):
        from .unity.evaluation import UnityEvaluator

        return UnityEvaluator(env, episodes, env_settings, deterministic)
    return Evaluator(spec, env, episodes, env_settings, deterministic, drop)


class Evaluator:
    """Environments of its own, and code that is compiled once for any weights.

    Each lane plays one episode per round, so short episodes are not favoured. With `drop`, an
    episode that reaches a non-finite value counts as far as it got.
    """

    def __init__(
        self,
        spec: EnvSpec,
        env: Any,
        episodes: int,
        env_settings: dict[str, Any],
        deterministic: bool = True,
        drop: bool = False,
    ) -> None:
        self._episodes, self._deterministic, self._drop = episodes, deterministic, drop
        lanes = lanes_of(env) or min(episodes, _MOST_HOST_LANES)
        self._env = make_env(env, lanes, **env_settings)
        try:
            check_fit(spec, self._env.spec)
        except MatineeError:
            self.close()
            raise
        self._lanes = self._env.num_envs or episodes
        self._act, self._play = jax.jit(self._choose), jax.jit(self._play_compiled)

    def __call__(
        self, model: Model, seed: int, show: Callable[[np.ndarray], None] | None = None
    ) -> Evaluation:
        model = jax.device_put(dataclasses.replace(model, params=model.side_params("actor")))
        if isinstance(self._env, CompiledLanes):
            firsts = np.arange(0, self._episodes, self._lanes, dtype=np.uint32)
            scores = [jax.device_get(self._play(model, np.uint32(seed), n)) for n in firsts]
            if show:
                self._film_compiled(model, seed, show, int(scores[0].lengths[0]))
        else:
            rounds = range(-(-self._episodes // self._env.num_envs))
            scores = [self._play_host(model, seed, n, None if n else show) for n in rounds]
        return conclude(scores, self._episodes, self._env.spec, self._drop)

    def close(self) -> None:
        self._env.close()

    def _choose(
        self, model: Model, observation: Tree, mask: Any, memory: Any, seed: Any, clock: Any
    ) -> tuple[Tree, jax.Array]:
        noise = None
        if not self._deterministic:
            key = jax.random.fold_in(key_for(seed, EVALUATE, clock), 2**31)
            noise = draw_noise(model.layout, key, (len(mask),))
        observation = map_leaves(
            lambda _, leaf, x: x.astype(stored_dtype(leaf)), model.spec.visible, observation
        )
        return Policy(model).act(observation, mask, memory, noise)

    def _begin(self, model: Model, seed: Any, first: Any = 0) -> tuple:
        lanes = self._lanes
        start = self._env.reset(lane_keys(key_for(seed, EVALUATE), lanes, start=first))
        return (
            1 + first * LONGEST_EPISODE,
            start,
            jnp.zeros((lanes, model.network.memory_size)),
            no_score(lanes),
        )

    def _step(self, model: Model, seed: Any, loop: tuple) -> tuple:
        clock, (state, observation, mask), memory, score = loop
        action, memory = self._choose(model, observation, mask, memory, seed, clock)
        keys = lane_keys(key_for(seed, EVALUATE, clock), self._lanes)
        state, step = self._env.step_within_episode(keys, state, action)
        return clock + 1, (state, step.observation, step.mask), memory, score.after(step, jnp)

    def _play_compiled(self, model: Model, seed: Any, first: Any) -> Score:
        return jax.lax.while_loop(
            lambda loop: loop[-1].playing.any(),
            lambda loop: self._step(model, seed, loop),
            self._begin(model, seed, first),
        )[-1]

    def _film_compiled(self, model: Model, seed: int, show: Callable, length: int) -> None:
        loop, step = jax.jit(self._begin)(model, np.uint32(seed)), jax.jit(self._step)
        for _ in range(length):
            show(self._env.render(loop[1][0]))
            loop = step(model, np.uint32(seed), loop)

    def _play_host(self, model: Model, seed: int, round_: int, show: Callable | None) -> Score:
        lanes = self._env.num_envs
        seeds = np.random.SeedSequence([seed, round_], spawn_key=[EVALUATE]).generate_state(lanes)
        observation, mask = self._env.reset((seeds >> 1).tolist())
        memory, score = np.zeros((lanes, model.network.memory_size), np.float32), no_score(lanes)
        score, clock = score._replace(returns=np.zeros(lanes)), round_ * LONGEST_EPISODE
        while score.playing.any():
            if show and score.playing[0]:
                show(self._env.render())
            clock += 1
            action, memory = self._act(model, observation, mask, memory, np.uint32(seed), clock)
            step = self._env.step(jax.tree.map(np.asarray, action))
            observation, mask, score = step.observation, step.mask, score.after(step, np)
        return score


def conclude(scores: list[Score], episodes: int, spec: EnvSpec, drop: bool) -> Evaluation:
    """The first `episodes` of these rounds. A fault is raised, unless `drop` covers it."""
    score = Score(*(np.concatenate(part)[:episodes] for part in zip(*scores, strict=True)))
    for fault in score.fault[score.fault > 0]:
        if fault == EMPTY_MASK or not drop:
            problem = "allows no action" if fault == EMPTY_MASK else "is not finite"
            raise MatineeError(f"In evaluation, the {faults(spec)[fault]} {problem}.")
    return Evaluation(score.returns.astype(float), score.lengths.astype(int))


def no_score(lanes: int) -> Score:
    zero = np.zeros(lanes, np.int32)
    return Score(zero.astype(np.float32), zero, zero == 0, zero)


def check_fit(trained: EnvSpec, offered: EnvSpec) -> None:
    """Refuse an environment that a policy cannot play, naming the first difference."""
    for kind, ours, theirs in (
        ("observation", leaves(trained.visible), leaves(offered.observation)),
        ("action", leaves(trained.action), leaves(offered.action)),
        ("action", leaves(offered.action), leaves(trained.action)),
    ):
        for path, leaf in ours.items():
            if path not in theirs or theirs[path].shape != leaf.shape:
                raise MatineeError(
                    f"The policy does not fit this environment: the {kind} {path!r} is {leaf} "
                    f"in one and {theirs.get(path, 'missing')} in the other."
                )
    sizes = [(branch_sizes(spec.action), spec.mask_size) for spec in (trained, offered)]
    if sizes[0] != sizes[1]:
        raise MatineeError(
            "The policy does not fit this environment: its (branch sizes, mask size) are "
            f"{sizes[0]}, and the environment's are {sizes[1]}."
        )

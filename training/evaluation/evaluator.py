"""Playing whole episodes with a fixed policy."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Interval

from ...agents.model import Model
from ...agents.policy import Policy
from ...envs.adapters import MakesGame
from ...envs.lanes import CompiledLanes
from ...envs.source import EnvLike, source_of
from ...networks.distributions import draw_noise
from ...storage.demonstrations.recording import refuse_other_file, write_recording
from ...storage.folder import refuse_run_file
from ...utils.errors import MatineeError
from ...utils.paths import Place, local_path
from ...utils.settings import Count, check
from ...utils.specs import EnvSpec, Tree, map_leaves, stored_dtype
from ..interrupts import exit_as_error
from ..keys import EVALUATE, key_for, lane_keys
from ..settings import MOST_EPISODES
from .fit import check_fit
from .result import LONGEST_EPISODE, Evaluation
from .score import Score, conclude, no_score
from .tape import Tape
from .video import recording

_MOST_HOST_LANES = 10
_Episodes = Annotated[int, Interval(ge=1, le=MOST_EPISODES)]
_Seed = Annotated[int, Interval(ge=0, lt=2**32)]


class _Position(NamedTuple):
    """Where compiled lanes stand between two steps."""

    clock: Any
    state: Tree
    observation: Tree
    mask: jax.Array
    memory: jax.Array


def evaluate(
    policy: Policy,
    env: EnvLike,
    episodes: int = 20,
    *,
    seed: int = 0,
    deterministic: bool = True,
    sums: Sequence[str] = (),
    video: Place | None = None,
    record: Place | None = None,
    num_envs: int | None = None,
    **env_settings: Any,
) -> Evaluation:
    """Play whole episodes with a policy.

    Args:
        policy: Such as `run.policy` or `matinee.load(DIR)`.
        env: As for `make_env`, which also describes `env_settings`.
        episodes: How many to play.
        seed: Decides their starts, and any sampled actions.
        deterministic: Take the likeliest action, instead of sampling one.
        sums: Numbers in every step's `info` to add up over each episode, as `scalars["NAME_sum"]`.
        video: A .gif or .mp4 file to write the first episode to.
        record: A file to write all the episodes to, as demonstrations that parts can read.
        num_envs: The most copies of a host environment to open, by default 10, or of a game, by
            default 16. Except in a game, it does not change a deterministic policy's episodes.

    Example:
        result = matinee.evaluate(policy, "matinee:BitFlip", episodes=40, record="expert")
        print(result.returns.mean(), result.scalars["is_success"].mean())
    """
    if not isinstance(policy, Policy):
        raise MatineeError(f"evaluate needs a policy, such as matinee.load(DIR), not {policy!r}.")
    episodes, seed = check("episodes", episodes, _Episodes), check("seed", seed, _Seed)
    most, source = check("num_envs", num_envs, Count | None), source_of(env)
    sums, path = (
        check("sums", sums, tuple[str, ...]),
        None if record is None else local_path(record),
    )
    if path:
        refuse_other_file(path)
    with exit_as_error(), contextlib.ExitStack() as stack:
        show = None
        if video is not None:
            refuse_run_file(video := local_path(video))
            show = stack.enter_context(recording(video))
            env_settings["env_args"] = source.video_args | env_settings.get("env_args", {})
        options = episodes, env_settings, deterministic, most
        evaluator = open_evaluator(policy.spec, source, *options, sums=sums, records=bool(path))
        stack.callback(evaluator.close)
        _tell_of_shorter_limit(evaluator, env_settings.get("max_episode_steps"))
        if path:
            result = evaluator(policy.model, seed, show, tape := Tape(episodes))
            write_recording(path, evaluator.spec, tape.episodes())
        else:
            result = evaluator(policy.model, seed, show)
    if result.cut.any():
        warnings.warn(result.describe_cut(), stacklevel=2)
    return result


def _tell_of_shorter_limit(evaluator: Any, wanted: Any) -> None:
    """A new run refuses a limit that it cannot lift, but one of format 1 may have recorded it."""
    limit = evaluator.time_limit if isinstance(evaluator, Evaluator) else None
    if limit and limit < (check("max_episode_steps", wanted, Count | None) or 0):
        message = f"This environment ends its episodes after {limit:,} steps, and cannot go on."
        warnings.warn(message, stacklevel=3)


def open_evaluator(
    spec: EnvSpec,
    env: Any,
    episodes: int,
    env_settings: dict[str, Any],
    deterministic: bool = True,
    most_envs: int | None = None,
    drop: bool = False,
    sums: Sequence[str] = (),
    records: bool = False,
) -> Any:
    """An `Evaluator`, or its like for a game, whose agents are no lanes."""
    if (source := source_of(env)).kind != "agents":
        with contextlib.suppress(MakesGame):
            return Evaluator(
                spec, env, episodes, env_settings, deterministic, most_envs, drop, sums
            )
    from .games import GameEvaluator

    if sums:
        raise MatineeError("A game's steps have no info to add up. Leave out the sums.")
    if records:
        raise MatineeError(
            "A game with several agents cannot be recorded. In Unity, use its Demonstration "
            "Recorder."
        )
    return GameEvaluator(source, episodes, env_settings, deterministic, most_envs=most_envs)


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
        most_envs: int | None = None,
        drop: bool = False,
        sums: Sequence[str] = (),
    ) -> None:
        self._episodes, self._deterministic, self._drop = episodes, deterministic, drop
        source = source_of(env)
        lanes = source.num_envs or min(episodes, most_envs or episodes, _MOST_HOST_LANES)
        if sums:
            env_settings = env_settings | {"info": dict.fromkeys(sums, ())}
        opened: Any = source.open(lanes, trained=spec, **env_settings)
        self._env, self._sums, self.spec = opened, sums, opened.spec
        # Seeds are drawn in batches of this many, however few lanes there are to play them.
        self._batch = max(self._env.num_envs or 0, 1 if source.num_envs else _MOST_HOST_LANES)
        try:
            check_fit(spec, self._env.spec)
        except MatineeError:
            self.close()
            raise
        self._lanes, self.time_limit = self._env.num_envs or episodes, self._env.max_episode_steps
        self._act, self._play = jax.jit(self._choose), jax.jit(self._play_compiled)
        # Traced once, for the names of its scalars and for the loop.
        self._advance = jax.jit(self._act_and_step, inline=True)

    def __call__(
        self,
        model: Model,
        seed: int,
        show: Callable[[np.ndarray], None] | None = None,
        tape: Tape | None = None,
    ) -> Evaluation:
        model = jax.device_put(dataclasses.replace(model, params=model.side_params("actor")))
        if isinstance(self._env, CompiledLanes):
            firsts = np.arange(0, self._episodes, self._lanes, dtype=np.uint32)
            play = functools.partial(self._tape_compiled, tape) if tape else self._play
            scores = [jax.device_get(play(model, np.uint32(seed), n)) for n in firsts]
            if show:
                self._film_compiled(model, seed, show, int(scores[0].lengths[0]))
        else:
            rounds = range(-(-self._episodes // self._env.num_envs))
            scores = [self._play_host(model, seed, n, None if n else show, tape) for n in rounds]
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

    def _begin(self, model: Model, seed: Any, first: Any) -> _Position:
        lanes = self._lanes
        keys = lane_keys(key_for(seed, EVALUATE), lanes, start=first)
        state, observation, mask = self._env.reset(keys)
        memory = jnp.zeros((lanes, model.network.memory_size))
        return _Position(1 + first * LONGEST_EPISODE, state, observation, mask, memory)

    def _act_and_step(self, model: Model, seed: Any, at: _Position) -> tuple:
        """The next position, the action and the `Step`."""
        action, memory = self._choose(model, at.observation, at.mask, at.memory, seed, at.clock)
        keys = lane_keys(key_for(seed, EVALUATE, at.clock), self._lanes)
        state, step = self._env.step_within_episode(keys, at.state, action)
        return _Position(at.clock + 1, state, step.observation, step.mask, memory), action, step

    def _play_compiled(self, model: Model, seed: Any, first: Any) -> Score:
        def advance(loop: tuple[_Position, Score]) -> tuple[_Position, Score]:
            at, _, step = self._advance(model, seed, loop[0])
            return at, loop[1].after(step, jnp, self.time_limit)

        start = self._begin(model, seed, first)
        names = self._advance.eval_shape(model, seed, start)[2].scalars
        loop = start, no_score(self._lanes, self._sums, names)
        return jax.lax.while_loop(lambda loop: loop[1].playing.any(), advance, loop)[1]

    def _tape_compiled(self, tape: Tape, model: Model, seed: Any, first: Any) -> Score:
        at, score = jax.jit(self._begin)(model, seed, first), no_score(self._lanes, self._sums)
        while score.playing.any():
            seen, playing = (at.observation, at.mask), score.playing
            at, action, step = self._advance(model, seed, at)
            score = score.after(step := jax.device_get(step), np, self.time_limit)
            tape.add(first, seen, action, step, playing, score.playing)
        return score

    def _film_compiled(self, model: Model, seed: int, show: Callable, length: int) -> None:
        at = jax.jit(self._begin)(model, np.uint32(seed), np.uint32(0))
        for _ in range(length):
            show(self._env.render(at.state))
            at = self._advance(model, np.uint32(seed), at)[0]

    def _play_host(
        self, model: Model, seed: int, round_: int, show: Callable | None, tape: Tape | None
    ) -> Score:
        lanes = self._env.num_envs
        episodes = range(round_ * lanes, (round_ + 1) * lanes)
        observation, mask = self._env.reset([self._host_seed(seed, n) for n in episodes])
        memory = np.zeros((lanes, model.network.memory_size), np.float32)
        score = no_score(lanes, self._sums)._replace(returns=np.zeros(lanes))
        clock = round_ * LONGEST_EPISODE
        while (playing := score.playing).any():
            if show and playing[0]:
                show(self._env.render())
            clock += 1
            action, memory = self._act(model, observation, mask, memory, np.uint32(seed), clock)
            # The step writes into the arrays that it gave before.
            seen = tape and jax.tree.map(np.copy, (observation, mask))
            step = self._env.step(action := jax.tree.map(np.asarray, action))
            observation, mask = step.observation, step.mask
            score = score.after(step, np, self.time_limit)
            if tape:
                tape.add(episodes[0], seen, action, step, playing, score.playing)
        return score

    def _host_seed(self, seed: int, episode: int) -> int:
        batch, place = divmod(episode, self._batch)
        sequence = np.random.SeedSequence([seed, batch], spawn_key=[EVALUATE])
        return int(sequence.generate_state(place + 1)[place]) >> 1

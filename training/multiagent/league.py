"""Self-play in a game that is stepped from Python: one team learns, and the others are frozen."""

import logging

import jax
import numpy as np

from ...envs.records import GameEnv, Records
from ...utils.specs import Tree
from ..learners.summary import Summary
from ..self_play import SelfPlay
from .actor import Actor, actor_seed, share_out
from .players import LearningPlayer
from .pool import RESULTS, Pool

log = logging.getLogger(__name__)

_saved, _swapped = jax.jit(Pool.saved), jax.jit(Pool.swapped)


class League:
    """Decides which team learns. Every player's checkpoint says whose turn it is."""

    def __init__(self, game: GameEnv) -> None:
        self.players: dict[str, SelfPlayer] = {}
        self.changes, self.team, self.steps = -1, 0, 0  # -1 until the first team is known
        self._game = game

    def join(self, name: str, player: LearningPlayer) -> SelfPlayer:
        self.players[name] = joined = SelfPlayer(player, self, name)
        changes, team, steps = joined.pool.turn.tolist()
        if (changes, steps) > (self.changes, self.steps):
            self.changes, self.team, self.steps = changes, team, steps
        return joined

    def meet(self, result: dict[str, Records]) -> None:
        """Before the players act. The lowest team is the first to learn."""
        for name in result.keys() & self.players.keys():
            self.players[name].teams.update(result[name].decisions.team.tolist())
        if self.changes < 0 and (teams := self._unfinished()):
            self.changes, self.team = 0, teams[0]

    @property
    def opponent(self) -> SelfPlayer | None:
        """The one whose pool the learners are rated against."""
        return next((x for x in self.players.values() if x.teams - {self.team}), None)

    def passes_turn(self) -> bool:
        """After a step: whether another team learns from now on, so that the game must restart."""
        own = [player for player in self.players.values() if self.team in player.teams]
        turns = [player.settings.turn_steps for player in own if not player.trainer.done]
        before = self.team
        if own and self.steps >= min(turns, default=0) and (teams := self._unfinished()):
            if not self.changes and len(self._game.teams) < 2:
                log.warning("self_play has no effect so far: all agents are on one team.")
            self.team = next((team for team in teams if team > before), teams[0])
            self.changes, self.steps = self.changes + 1, 0
        turn = np.array([self.changes, self.team, min(self.steps, 2**31 - 1)], np.int32)
        for player in self.players.values():
            player.pool = player.pool._replace(turn=turn)
            if self.team != before:
                player.swap()
        return self.team != before

    def _unfinished(self) -> list[int]:
        return sorted({t for x in self.players.values() if not x.trainer.done for t in x.teams})


class SelfPlayer(LearningPlayer):
    """One behaviour. Its agents on the learning team learn, and its pool plays the others."""

    def __init__(self, player: LearningPlayer, league: League, name: str) -> None:
        super().__init__(player.learner, player.trainer)
        assert self.learner.self_play
        self.settings: SelfPlay = self.learner.self_play
        self.teams: set[int] = set()
        self._league, self._seed = league, actor_seed(self.learner.settings.seed, name)
        self._opponents: list[Actor] = []
        # By agent in play: which of the two opponents it is, or faces, and its group.
        self._frozen: dict[int, int] = {}
        self._learning: dict[int, tuple[int, int]] = {}

    @property
    def pool(self) -> Pool:
        return self.learner.pool

    @pool.setter
    def pool(self, pool: Pool) -> None:
        self.learner.pool = pool

    def act(self, records: Records) -> Tree:
        (lost, terminals, decisions), team = records, self._league.team
        crowd, is_own = len(decisions.agent), decisions.team == team
        self._own = Records(lost, terminals.take(terminals.team == team), decisions.take(is_own))
        self._frozen_steps = crowd - len(self._own.decisions.agent)
        if not self._opponents:
            seeds = [actor_seed(self._seed, f"{self.pool.swaps}/{slot}") for slot in range(2)]
            first = Actor.of_model(self.pool.playing[0], crowd, seeds[0], deterministic=False)
            self._opponents = [first, first.twin(self.pool.playing[1], seeds[1])]
        for agent in (*lost.tolist(), *terminals.agent.tolist()):
            self._frozen.pop(agent, None)
        slots, slot = np.full(crowd, -1), int(self.pool.slot)
        slots[~is_own] = [
            self._frozen.setdefault(x, slot) for x in decisions.agent[~is_own].tolist()
        ]
        actions = share_out(records, self._opponents, slots)
        own = self.learner.act(self._own, crowd)
        for whole, part in zip(jax.tree.leaves(actions), jax.tree.leaves(own), strict=True):
            whole[is_own] = part
        return actions

    def digest(self, records: Records) -> None:
        self.pool = self.pool._replace(since_swap=self.pool.since_swap + self._frozen_steps)
        if not self.trainer.done:
            summary = self.learner.digest(self._own, self.trainer.clock.step)
            self._rate(summary)
            self._league.steps += summary.steps
            self.pool = self.pool._replace(since_save=self.pool.since_save + summary.steps)
            if self.pool.since_save >= self.settings.save_every:
                self.pool = jax.device_get(_saved(self.pool, self.model))
            if summary.steps:
                self.trainer.absorb([summary])
        if self.pool.since_swap >= self.settings.swap_every:
            self.swap()

    def swap(self) -> None:
        seed = np.uint32(self._seed)
        self.pool = jax.device_get(_swapped(self.pool, self.model, seed, self.settings.latest))
        if self._opponents:
            self._opponents[self.pool.slot].use_model(self.pool.playing[self.pool.slot])

    def _rate(self, summary: Summary) -> None:
        """A game counts for each agent that is there at its true end, by its last reward's sign."""
        (lost, terminals, decisions), learning = self._own, self._learning
        opponent, results = self._league.opponent, np.zeros((2, len(RESULTS)), np.float32)
        for agent in lost.tolist():
            learning.pop(agent, None)
        ended = [learning.pop(agent, None) for agent in terminals.agent.tolist()]
        going_on = {group for _, group in learning.values() if group} if ended else set()
        signs = np.sign(terminals.reward + terminals.group_reward).astype(int).tolist()
        for known, sign, is_cut in zip(ended, signs, terminals.interrupted.tolist(), strict=True):
            if known and not is_cut and known[1] not in going_on:
                results[known[0], sign + 1] += 1
        slot = int(opponent.pool.slot) if opponent else 0
        for agent, group in zip(decisions.agent.tolist(), decisions.group.tolist(), strict=True):
            learning.setdefault(agent, (slot, group))
        if not (games := float(results.sum())):
            return
        for name, count in zip(RESULTS, results.sum(0).tolist(), strict=True):
            summary.add(f"episode/{name}", count, games)
        if opponent:
            gains = self.pool.gains(opponent.pool, results)
            self.pool = self.pool.gaining(gains)
            opponent.pool = opponent.pool.paying(gains)
            summary.add("episode/elo", float(self.pool.rating) * games, games)

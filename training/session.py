"""The training loop: advance the engine, and log, evaluate and save when each is due."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from ..utils.errors import MatineeError
from ..utils.trees import count_bytes
from . import guards
from .display import Display
from .engine import Engine
from .interrupts import Interrupts
from .ledger import Ledger
from .logs import Row
from .placement import agree
from .tally import Tally

# The engine returns about this often, so that a signal is answered and the bar moves.
_SECONDS_PER_CALL = 0.5
_SECONDS_PER_CHECKPOINT = 300
# A background save needs a second copy of replay; above this size the run waits instead.
_BACKGROUND_BYTES = 2**30


@dataclass
class Clock:
    """In Python's integers, which do not wrap."""

    step: int = 0
    logged: int = 0  # the step of the last row
    seconds: float = 0.0  # spent in the loop, over all starts
    logged_seconds: float = 0.0


class Session:
    """Nothing here touches a random key, so no interval or interruption changes the result."""

    def __init__(
        self,
        engine: Engine,
        ledgers: list[Ledger],
        clock: Clock,
        display: Display,
        make_evaluator: Callable[[], Any],
        callback: Callable[[Row], Any] | None = None,
    ) -> None:
        self.engine, self.ledgers, self.clock, self.display = engine, ledgers, clock, display
        self.settings, self._make_evaluator, self._callback = (
            engine.settings,
            make_evaluator,
            callback,
        )
        self._saved, self._saved_at = (clock.step, clock.logged), time.monotonic()
        self._ticked = time.monotonic()
        self._is_sound = True

    @property
    def done(self) -> bool:
        return self.clock.step >= self.settings.steps

    @functools.cached_property
    def evaluator(self) -> Any:
        return self._make_evaluator()

    def run(self) -> None:
        """Train to the end. A signal or an error leaves a checkpoint, if the state is sound."""
        count = 1
        self._advance(0, bool)  # compiles, while Ctrl-C still acts at once
        with Interrupts() as interrupts, self.saving_on_error():
            self._ticked = time.monotonic()
            self.settle()
            while not self.done and not interrupts():
                began, before = time.monotonic(), self.engine.iteration
                self._advance(min(count, self._iterations_until_due()), interrupts)
                pace = (time.monotonic() - began) / max(self.engine.iteration - before, 1)
                pace, received = agree(pace, interrupts.received)
                interrupts.received = int(received)
                count = max(1, min(int(_SECONDS_PER_CALL / pace), 10 * count))
                self.settle()
            self.save()
            for ledger in self.ledgers:
                ledger.wait()
        if interrupts() and self.settings.out:
            self.display.say(
                f"Stopped at step {self.clock.step:,}. Continue with: matinee resume "
                f'"{self.settings.out}"'
            )
        interrupts.raise_if_received()

    @contextlib.contextmanager
    def saving_on_error(self) -> Any:
        try:
            yield
        except Exception as error:
            # Another machine may be gone, and a checkpoint needs them all.
            if self._is_sound and jax.process_count() == 1:
                try:
                    self.save()
                    for ledger in self.ledgers:
                        ledger.wait()
                except Exception as second:
                    error.add_note(f"No checkpoint was written on the way out: {second}")
            raise

    def absorb(self, tallies: list[Tally]) -> None:
        """Take in what the engine has done since the last call, and stop the seeds that failed."""
        start = self.clock.step
        self.clock.step += max(tally.steps for tally in tallies)
        for index, ledger in self._living():
            tally = tallies[index]
            ledger.add(tally)
            if tally.fault:
                self._is_sound = tally.fault.lane is not None or len(self.ledgers) > 1
                self._fail(index, guards.fault_error(tally.fault, start))
            elif error := guards.too_many_dropped(
                ledger.dropped, self.clock.step, self.settings.drop_nonfinite
            ):
                self._fail(index, error)

    def settle(self) -> None:
        """Write the rows and checkpoints that are due."""
        clock, settings, now = self.clock, self.settings, time.monotonic()
        clock.seconds, self._ticked = clock.seconds + now - self._ticked, now
        rate = (clock.step - clock.logged) / max(clock.seconds - clock.logged_seconds, 1e-9)
        means = [ledger.tally.means() for _, ledger in self._living()]
        if clock.step > clock.logged:
            returns = [mean["episode_return"] for mean in means if mean["episodes"]]
            self.display.update(clock.step, rate * len(means), returns, self.done)
            evaluates = self.done or self._passed(settings.eval_every, clock.logged)
            if evaluates or self._passed(settings.log_every, clock.logged):
                self._write_rows(rate, evaluates and settings.eval_episodes > 0)
        if settings.checkpoint_every:
            is_due = self._passed(settings.checkpoint_every, self._saved[0])
        else:
            is_due = agree(now - self._saved_at)[0] > _SECONDS_PER_CHECKPOINT
        if is_due:
            self.save()
        for ledger in self.ledgers:
            ledger.check()

    def save(self) -> None:
        clock = self.clock
        if self.settings.out is None or self._saved == (clock.step, clock.logged):
            return
        for ledger in self.ledgers:  # so that a crash leaves the seeds at most one checkpoint apart
            ledger.wait()
        meta = {
            "clock": dataclasses.asdict(clock),
            "iteration": self.engine.iteration,
            "seeds": self.settings.seeds,
        }
        for index, ledger in self._living():
            carry = self.engine.snapshot(index)
            if self._has_sound_weights(index, carry.state):
                ledger.save(clock.step, meta, carry)
            if count_bytes(carry.replay) * len(self.ledgers) > _BACKGROUND_BYTES:
                ledger.wait()
        self._saved, self._saved_at = (clock.step, clock.logged), time.monotonic()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self.display.close)
            if "evaluator" in vars(self):
                stack.callback(self.evaluator.close)
            for ledger in self.ledgers:
                stack.callback(ledger.close)

    def _advance(self, count: int, should_stop: Callable[[], bool]) -> None:
        tallies = [Tally() for _ in self.ledgers]
        try:
            self.engine.advance(count, self.clock.step, tallies, should_stop)
        finally:
            self.absorb(tallies)

    def _write_rows(self, rate: float, evaluates: bool) -> None:
        clock, rows = self.clock, {}
        for index, ledger in self._living():
            seed = self.settings.seed + index
            row: Row = {"step": clock.step} | ({"seed": seed} if self.settings.seeds else {})
            row |= ledger.tally.means() | {"updates": ledger.updates}
            if self.settings.drop_nonfinite:
                row["dropped"] = ledger.dropped
            if evaluates or self.done:
                model = self.engine.model(index)
                if not self._has_sound_weights(index, model):
                    continue
            if evaluates:
                result = self.evaluator(model, seed)
                row["eval_return"] = float(result.returns.mean())
                row["eval_return_std"] = float(result.returns.std())
                row["eval_length"] = float(result.lengths.mean())
                ledger.offer_best(clock.step, row["eval_return"], model)
            rows[ledger] = row | {"seconds": clock.seconds, "steps_per_second": rate}
        if evaluates:  # evaluation is not training time
            self._ticked = time.monotonic()
        for ledger, row in rows.items():
            ledger.write(row)
        clock.logged, clock.logged_seconds = clock.step, clock.seconds
        if self._callback and jax.process_index() == 0:
            for row in rows.values():
                self._callback(dict(row))

    def _has_sound_weights(self, index: int, state: Any) -> bool:
        if error := guards.spoiled_weights(state, self.clock.step):
            self._is_sound = len(self.ledgers) > 1
            self._fail(index, error)
        return error is None

    def _fail(self, index: int, error: MatineeError) -> None:
        """A lone run raises. One of several seeds is left behind, until none is left."""
        if len(self.ledgers) == 1:
            raise error
        error = MatineeError(f"Seed {self.settings.seed + index} stopped. {error}")
        others_go_on = len(self._living()) > 1
        self.ledgers[index].fail(error, lasting=others_go_on)
        if not others_go_on:
            raise error
        self.display.say(str(error))

    def _living(self) -> list[tuple[int, Ledger]]:
        return [(index, ledger) for index, ledger in enumerate(self.ledgers) if not ledger.error]

    def _passed(self, interval: int | None, since: int) -> bool:
        return interval is not None and self.clock.step // interval > since // interval

    def _iterations_until_due(self) -> int:
        settings, step = self.settings, self.clock.step
        intervals = filter(
            None, (settings.log_every, settings.eval_every, settings.checkpoint_every)
        )
        nearest = min(
            settings.steps - step, *(interval - step % interval for interval in intervals)
        )
        return math.ceil(nearest / self.engine.block_steps)

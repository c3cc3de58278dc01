"""The training loop: advance the engine, and log, evaluate and save when each is due."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from ..utils.errors import MatineeError
from ..utils.specs import Tree
from ..utils.trees import count_bytes
from . import guards
from .display import Display
from .engine import Engine
from .interrupts import Interrupts, exit_as_error
from .ledger import Ledger
from .logs import Row
from .machines import leads, on_leader
from .orbax_io import import_early
from .placement import agree
from .replacement import Replacement
from .tally import Tally

# The engine returns about this often, so that a signal is answered and the bar moves.
_SECONDS_PER_CALL = 0.5
SECONDS_PER_CHECKPOINT = 300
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
        replacement: Replacement,
        callback: Callable[[Row], Any] | None = None,
    ) -> None:
        self.engine, self.ledgers, self.clock, self.display = engine, ledgers, clock, display
        self.settings = engine.settings
        self._make_evaluator, self._callback = make_evaluator, callback
        self._replacement = replacement
        self.close_simulator: Callable[[], Any] = bool  # called once the last step has been taken
        self.late_errors: list[Exception] = []  # of what came after that, and cost no weights
        self._saved, self._saved_at = clock.step, time.monotonic()
        self._ticked = time.monotonic()
        self._interrupts = Interrupts()
        self._has_stepped = False  # without a fault: only then may it replace an earlier run
        self._ahead = 0  # iterations that the engine has begun beyond the clock
        # An error may be one machine's alone, and a checkpoint needs them all.
        self._saves_on_error = jax.process_count() == 1

    @property
    def done(self) -> bool:
        return self.clock.step >= self.engine.steps

    @functools.cached_property
    def evaluator(self) -> Any:
        return self._make_evaluator()

    def try_evaluator(self) -> None:
        """A mistake in it should show before training does."""
        try:
            with exit_as_error():
                _ = self.evaluator
        except MatineeError:
            raise
        except Exception as error:
            raise MatineeError(
                f"Evaluation needs environments of its own, and making them failed: {error!r}. "
                "Without eval_every and eval_env, they are made after training's have closed."
            ) from error

    def run(self) -> None:
        """Train to the end. A signal or an error leaves a checkpoint, if the state is sound."""
        if self.settings.out:
            import_early()
        if not self.done:
            self._advance(0)  # compiles, while Ctrl-C still acts at once
        with self._interrupts as interrupts, self.saving_on_error():
            count, pace, self._ticked = 1, _SECONDS_PER_CALL, time.monotonic()
            while True:
                self.settle()
                pace, signal = agree(pace, interrupts.received)
                if (self.done or signal) and not self._ahead:
                    break
                count = max(1, min(int(_SECONDS_PER_CALL / max(pace, 1e-9)), 10 * count))
                # A call that was queued ahead began when the one before it ended.
                began = self._ticked if self._ahead else time.monotonic()
                before = self.engine.iteration
                self._advance(self._plan(count, looks_ahead=not signal))
                pace = (time.monotonic() - began) / max(self.engine.iteration - before, 1)
            self.save_and_wait()
        interrupts.received = interrupts.received or int(signal)  # perhaps another machine's
        if interrupts():
            out, can_resume = self.settings.out, not self._replacement.is_pending
            advice = f' Continue with: matinee resume "{out}"' if out and can_resume else ""
            self.display.say(f"Stopped by {interrupts.cause} at step {self.clock.step:,}.{advice}")
        interrupts.raise_if_received()

    @contextlib.contextmanager
    def saving_on_error(self, interrupts: Interrupts | None = None) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if (interrupts or self._interrupts).insisted:
                raise
            if self._saves_on_error and self._ahead:
                try:  # the state is there already, so the clock must follow
                    self._advance(self._plan(0, looks_ahead=False))
                except MatineeError:
                    pass  # a further fault, which has said whether the state is still sound
                except Exception:
                    self._saves_on_error = False
            if self._saves_on_error:
                try:
                    self.save_and_wait()
                except Exception as second:
                    error.add_note(f"No checkpoint was written on the way out: {second}")
            raise

    @contextlib.contextmanager
    def after_training(self, what: str) -> Iterator[None]:
        """A failure in here is told and kept in `late_errors`, and the run still ends well."""
        try:
            with exit_as_error():
                yield
        except Exception as error:
            reason = str(error) if isinstance(error, MatineeError) else repr(error)
            self.late_errors.append(
                MatineeError(f"Training has ended, but {what} failed: {reason}")
            )
            self.late_errors[-1].__cause__ = error
            self.display.say(str(self.late_errors[-1]))

    def absorb(self, tallies: list[Tally]) -> None:
        """Take in what the engine has done since the last call, and stop the seeds that failed."""
        start, errors, spoiled = self.clock.step, {}, []
        self.clock.step += max(tally.steps for tally in tallies)
        for index, ledger in self._living():
            ledger.add(tallies[index])
            if fault := tallies[index].fault:
                errors[index] = guards.fault_error(self.engine.spec, fault, start)
                if fault.lane is None:  # an environment's fault is never learned from
                    spoiled.append(index)
            elif error := guards.too_many_dropped(
                ledger.dropped, self.clock.step, self.settings.drop_nonfinite
            ):
                errors[index] = error
        self._fail(errors, spoiled)
        self._has_stepped = self.clock.step > 0

    def settle(self) -> None:
        """Write the rows and checkpoints that are due."""
        clock, settings, now = self.clock, self.settings, time.monotonic()
        clock.seconds, self._ticked = clock.seconds + now - self._ticked, now
        if clock.step > clock.logged:
            rate = (clock.step - clock.logged) / max(clock.seconds - clock.logged_seconds, 1e-9)
            means = [ledger.tally.means() for _, ledger in self._living()]
            returns = [mean["episode_return"] for mean in means if mean["episodes"]]
            self.display.update(clock.step, rate * len(means), returns, self.done)
            if self.done:  # so that nothing which follows can cost the weights
                self._check_weights(self.engine.carry.state.model)
                self.save_and_wait()
                with self.after_training("closing the environment"):
                    self._interrupts.unless_stopped(self.close_simulator, is_patient=True)
            evaluates = self.done or self._passed(settings.eval_every, clock.logged)
            if evaluates or self._passed(settings.log_every, clock.logged):
                scores = self._evaluate() if evaluates else {}
                if scores is not None:  # otherwise a signal came, and resuming writes this row
                    self._write_rows(rate, scores)
        if settings.checkpoint_every:
            is_due = self._passed(settings.checkpoint_every, self._saved)
        else:
            is_due = agree(now - self._saved_at)[0] > SECONDS_PER_CHECKPOINT
        if self._replacement.is_pending:
            is_due |= bool(agree(self._replacement.is_due())[0])
        if is_due and not self._ahead:
            self.save()
        with self._noting_failed_save():
            for ledger in self.ledgers:
                ledger.check()

    def save(self) -> None:
        """Start writing a checkpoint of each seed, unless this step has one."""
        if self.settings.out is None or (self._replacement.is_pending and not self._has_stepped):
            return
        self._start_saving()
        self._replacement.complete()
        for ledger in self.ledgers:  # only now is a failed seed left behind for good
            ledger.record_failure()

    def save_and_wait(self) -> None:
        self.save()
        self._wait()

    def save_aside(self) -> None:
        """For the replacement of an earlier run."""
        self._start_saving()
        self._wait()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self.engine.close)
            stack.callback(self.display.close)
            if "evaluator" in vars(self):
                stack.callback(exit_as_error()(self.evaluator.close))
            for ledger in self.ledgers:
                stack.callback(ledger.close)

    def _start_saving(self) -> None:
        clock = self.clock
        if self._saved == clock.step:
            return
        self._check_weights(self.engine.carry.state)
        self._wait()  # so that a crash leaves the seeds at most one checkpoint apart
        self._saved, self._saved_at = clock.step, time.monotonic()
        meta = {
            "clock": dataclasses.asdict(clock),
            "iteration": self.engine.iteration,
            "steps": self.engine.steps,
            "seeds": self.settings.seeds,
        }
        with self._noting_failed_save():
            for index, ledger in enumerate(self.ledgers):
                if not ledger.is_left_behind:
                    ledger.save(clock.step, meta, carry := self.engine.snapshot(index))
                    if count_bytes(carry.replay) * len(self.ledgers) > _BACKGROUND_BYTES:
                        ledger.wait()

    @contextlib.contextmanager
    def _noting_failed_save(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._saved = 0
            raise

    def _plan(self, count: int, looks_ahead: bool) -> int:
        """The iterations of the next call. The call after it is queued too, where it can be.

        The device then works on while a row is logged.
        """
        engine, step = self.engine, self.clock.step
        queued, self._ahead = self._ahead, 0
        first = queued or min(count, self._iterations_until_due(step))
        then = step + first * engine.block_steps
        if looks_ahead and engine.runs_ahead and not self._needs_state(then):
            if not queued:
                engine.queue(first, step, engine.iteration)
            self._ahead = min(count, self._iterations_until_due(then))
            engine.queue(self._ahead, then, engine.iteration + first)
        return first

    def _needs_state(self, step: int) -> bool:
        """Whether the run will end, evaluate or save on reaching `step`."""
        settings = self.settings
        is_late = time.monotonic() - self._saved_at > SECONDS_PER_CHECKPOINT
        is_late = is_late and bool(settings.out) and not settings.checkpoint_every
        if step >= self.engine.steps or is_late or self._replacement.is_due():
            return True
        intervals = filter(None, (settings.eval_every, settings.checkpoint_every))
        return any(step // interval > self.clock.step // interval for interval in intervals)

    def _advance(self, count: int) -> None:
        tallies = [Tally() for _ in self.ledgers]
        try:
            with exit_as_error():
                self.engine.advance(count, self.clock.step, tallies, self._interrupts)
        finally:
            self.absorb(tallies)

    def _evaluate(self) -> dict[int, Row] | None:
        """The figures of each seed's evaluation; None if a signal came first."""
        self._check_weights(self.engine.carry.state.model)
        scores, errors = {}, {}
        for index, ledger in self._living() if self.settings.eval_episodes else ():
            model = self.engine.model(index)
            play = functools.partial(self._score, model, self.settings.seed + index)
            try:
                score = on_leader(play)
            except MatineeError as error:
                errors[index] = error
                continue
            self._ticked = time.monotonic()  # evaluation is not training time
            if score is None:
                return None
            if score:
                scores[index] = score
                ledger.offer_best(self.clock.step, score["eval_return"], model)
        self._fail(errors)
        return scores

    def _score(self, model: Any, seed: int) -> Row | None:
        """None if a signal came first, and empty if the last evaluation failed."""
        with self.after_training("its evaluation") if self.done else exit_as_error():
            result = self._interrupts.unless_stopped(lambda: self.evaluator(model, seed))
            if result and result.cut.any():
                self.display.say(result.describe_cut())
            return result and result.figures()
        return {}

    def _write_rows(self, rate: float, scores: dict[int, Row]) -> None:
        clock, settings, rows = self.clock, self.settings, {}
        for index, ledger in self._living():
            rows[ledger] = {
                "step": clock.step,
                **({"seed": settings.seed + index} if settings.seeds else {}),
                **ledger.tally.means(),
                **self.engine.figures(),
                "updates": ledger.updates,
                **({"dropped": ledger.dropped} if settings.drop_nonfinite else {}),
                **scores.get(index, {}),
                "seconds": clock.seconds,
                "steps_per_second": rate,
            }
            ledger.write(rows[ledger])
        # Only once all are written: a checkpoint after a failed write still owes these rows.
        clock.logged, clock.logged_seconds = clock.step, clock.seconds
        for ledger in rows:
            ledger.tally = Tally()
        if self._callback and leads():
            for row in rows.values():
                self._callback(dict(row))

    def _check_weights(self, weights: Tree) -> None:
        found = guards.spoiled_weights(weights, len(self.ledgers), self.clock.step)
        self._fail({i: found[i] for i, _ in self._living() if i in found}, spoiled=found)

    def _fail(self, errors: dict[int, MatineeError], spoiled: Collection[int] = ()) -> None:
        """Leave these seeds behind, or end the run if no others are left.

        The weights of the `spoiled` ones are not worth keeping.
        """
        for index in spoiled:
            self.ledgers[index].is_sound = False
        if self.settings.seeds:
            first = self.settings.seed
            errors = {i: MatineeError(f"Seed {first + i} stopped. {e}") for i, e in errors.items()}
        if len(errors) == len(self._living()):
            self._saves_on_error = not errors.keys() & spoiled  # all machines come here together
            raise next(iter(errors.values()))
        for index, error in errors.items():
            self.ledgers[index].error = error
            self.display.say(str(error))

    def _wait(self) -> None:
        def wait() -> None:
            for ledger in self.ledgers:
                ledger.wait()

        with self._noting_failed_save():
            if not leads():
                wait()
            on_leader(wait)  # which reads the checkpoints back for all

    def _living(self) -> list[tuple[int, Ledger]]:
        return [(index, ledger) for index, ledger in enumerate(self.ledgers) if not ledger.error]

    def _passed(self, interval: int | None, since: int) -> bool:
        return interval is not None and self.clock.step // interval > since // interval

    def _iterations_until_due(self, step: int) -> int:
        settings = self.settings
        intervals = settings.log_every, settings.eval_every, settings.checkpoint_every
        waits = [interval - step % interval for interval in intervals if interval]
        return math.ceil(min([self.engine.steps - step, *waits]) / self.engine.block_steps)

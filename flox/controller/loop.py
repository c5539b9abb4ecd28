"""The round loop: select, exchange, aggregate, step, score, record."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flox.controller.dispatch.stopping import raise_if_stopped
from flox.controller.event import Callback, Plan, RoundEvent
from flox.controller.gathering import update_gathering
from flox.controller.records.budget import PrivacyBudget
from flox.controller.records.needed_states import check_names_fit, remove_state_drafts
from flox.controller.records.recorder import Recorder
from flox.controller.records.round_stats import RoundStats, traffic_of
from flox.controller.records.task_rows import task_row
from flox.controller.records.withheld_notice import WithheldNotice
from flox.controller.round import Round
from flox.controller.scoring import RoundScorer
from flox.controller.setup.federation import Federation
from flox.controller.setup.memory import check_room_for_rounds
from flox.controller.spent_endpoints import SpentEndpoints
from flox.controller.start import StartState
from flox.core.errors import RunDirectoryError
from flox.core.system.clock import utc_now
from flox.core.system.profiles import profiled
from flox.display.watcher import Watcher
from flox.display.withheld import ADVICE, ADVICE_WITH_TEST_DATA
from flox.runs.cells import Row
from flox.runs.checkpoints import Checkpoint
from flox.runs.directory import RunDirectory

_log = logging.getLogger(__name__)


class RoundLoop:
    """Runs the rounds of one call of `Controller.run`."""

    def __init__(
        self,
        federation: Federation,
        plan: Plan,
        directory: RunDirectory,
        watcher: Watcher,
        start: StartState,
    ) -> None:
        check_names_fit(federation.roster, start.latest.config)
        #: The last round that is done. It is replaced, never changed.
        self.latest = start.latest
        self.finished = start.finished
        #: The callback that has ended the run, if one has.
        self.stopped_by: Callback | None = None
        self._row, self._task_rows = start.row or {}, list[Row]()
        self._federation = federation
        self._plan = plan
        self._directory = directory
        self._watcher = watcher
        self._recorder = Recorder(directory, watcher, start.latest)
        self.failures = self._recorder.failures
        self._buffers = start.buffers
        if not start.finished:
            check_room_for_rounds(federation, start.latest, self._buffers)
        privacy = federation.aggregation.privacy
        self._budget = PrivacyBudget(privacy, directory.path, start.latest.round)
        self._spent = SpentEndpoints(federation)
        self._withheld = WithheldNotice(ADVICE_WITH_TEST_DATA if federation.evaluator else ADVICE)
        self._supply = federation.model_supply(self._buffers, plan.rounds)
        self._exchange = federation.exchange(
            start.run_id, watcher, directory.path, is_recorded=True, supply=self._supply
        )
        self._schedule = federation.schedule.runner(self._exchange)
        self._gather = update_gathering(federation, self._exchange, self._schedule, plan.rounds)
        self._scorer = RoundScorer(federation, self._exchange, self.failures, plan.rounds)

    def run(self) -> None:
        """Run rounds until the plan, a callback or a privacy budget ends the run."""
        with self._supply.serving(self._exchange.run_id), self._saving_at_the_end():
            unused: list[Row] = []
            while not self.finished and self._budget.allows(self.latest.round + 1):
                raise_if_stopped()
                stats = RoundStats(self.latest.round + 1, self._federation.trainer)
                with self._profiling(stats.round):
                    self._run_round(stats)
                if self.latest.round < stats.round:
                    unused = stats.tasks
                    break
                self.finished = self._call_back() or self.latest.round == self._plan.rounds
            with self._recorder.keeping_rows_on_error(unused):
                self._recorder.add_tasks(self._stop_tasks(self.latest.round))
                if self._row and not self._is_scored():
                    self._score_last_round()
            self._recorder.add_tasks(unused)  # Last, since a resume cuts off all that follows them.
            self._withheld.warn_of_new()

    def _run_round(self, stats: RoundStats) -> None:
        """Run and record a round, unless the endpoints' privacy budgets do not suffice for it."""
        plan, start = self._plan, time.perf_counter()
        self._watcher.round_started(stats.round)
        is_last, tasks = stats.round == plan.rounds, stats.tasks
        with self._recorder.keeping_rows_on_error(tasks):
            round = self._gather_updates(stats)
            while self._spent.may_select_again(stats):
                round = self._gather_updates(stats)
            if round.shortfall() and self._spent.end_the_run(stats):
                self._directory.clear_journal()  # Running again must ask anew, not replay.
                return
            done = self._supply.compressed(self.latest, round.step())  # step
            row = round.stats.round_row() | self._budget.charge()
            if is_last:  # Now, so that they do not hold up the evaluation.
                tasks += self._stop_tasks(round.number)
            if (is_due := round.number % plan.rounds_per_eval == 0) or is_last:
                # An evaluation that only the run's end causes must not change how a resume goes on.
                upkeep = round.evaluation_upkeep(self._schedule.busy) if is_due else None
                scores, done = self._scorer.score(done, tasks, upkeep)  # score
                row |= scores
        row |= traffic_of(tasks)
        row |= {"round_seconds": time.perf_counter() - start, "finish_timestamp": utc_now()}
        self._record(round, done, row)  # record

    def _gather_updates(self, stats: RoundStats) -> Round:
        federation, before = self._federation, self.latest
        round = Round(
            federation, self._plan, before, self._exchange, self._recorder, self._buffers, stats
        )
        members = round.select(self._schedule.busy | self._spent.names)  # select
        self._gather(round, members)  # exchange, aggregate
        return round

    def _record(self, round: Round, done: Checkpoint, row: Row) -> None:
        is_last = done.round == self._plan.rounds
        save = is_last or done.round % self._federation.checkpoints.every == 0
        # A callback may look at the directory, and a round's line must not land on a prompt.
        at_once = is_last or bool(self._plan.callbacks) or self._plan.debug
        self._recorder.commit(row, round.stats.tasks, done, save=save, at_once=at_once)
        self.latest, self._row, self._task_rows = done, row, round.stats.tasks
        _log.info("round %d: done in %.3g s", done.round, row["round_seconds"])
        self.failures.warn_of(round.stats)
        self._withheld.see(round.stats.tasks)

    def _call_back(self) -> bool:
        """Tell the callbacks of the last round. Return whether one stopped the run."""
        if not self._plan.callbacks:
            return False
        weights, path = self.latest.weights, self._directory.path
        event = RoundEvent(
            self._row, weights, path, is_scored=self._is_scored(), tasks=self._task_rows
        )
        for callback in self._plan.callbacks:
            callback(event)
            if event.stopped and self.stopped_by is None:
                self.stopped_by = callback
        return event.stopped

    def _is_scored(self) -> bool:
        was_scored = self._row.get("evaluation_seconds") is not None
        return was_scored or not self._scorer.has_work(self.latest)

    def _score_last_round(self) -> None:
        """Score the last round of a run that has stopped between evaluations."""
        directory, tasks = self._directory, list[Row]()
        scores, _ = self._scorer.score(self.latest, tasks)
        directory.amend_last_round(self._row, scores | traffic_of([self._row, *tasks]), tasks)
        self._watcher.round_scored(scores)
        self._withheld.see(tasks)
        if self._plan.callbacks:  # It may be the best round.
            directory.save(self.latest)
            self._plan.remind_callbacks(directory.rounds_until(self.latest.round), directory.path)

    def _stop_tasks(self, round_number: int) -> list[Row]:
        """Give up the tasks that are still out, and return their rows."""
        return [task_row(round_number, attempt) for attempt in self._schedule.stop()]

    @contextmanager
    def _saving_at_the_end(self) -> Iterator[None]:
        """Save the last finished round, however the block ends."""
        try:
            yield
        except BaseException:
            unfinished = self._stop_tasks(self.latest.round + 1)
            self._recorder.close()
            self.latest = self._recorder.recorded
            with suppress(RunDirectoryError):  # The first error says more.
                self._recorder.add_tasks(unfinished)
            with suppress(RunDirectoryError):
                self._directory.save(self.latest)
            raise
        self._recorder.close()
        self._directory.save(self.latest)
        remove_state_drafts(self._federation.roster, self._directory.path)

    @contextmanager
    def _profiling(self, number: int) -> Iterator[None]:
        if not self._plan.is_profiled(number):
            yield
            return
        with profiled() as text:
            yield
        self._directory.write_profile(number, "controller", text.getvalue())

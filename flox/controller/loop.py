"""The round loop: ask, fold, step, score, record."""

from __future__ import annotations

import time
from contextlib import closing, suppress

from flox.aggregation.private_mean import PrivateMean
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.dispatcher import Dispatcher, slot_of
from flox.controller.dispatch.stopping import raise_if_stopped
from flox.controller.errands import Errands
from flox.controller.event import Plan, RoundEvent
from flox.controller.profiler import is_profiled
from flox.controller.records.budget import PrivacyBudget
from flox.controller.records.failure_log import FailureLog
from flox.controller.records.needed_states import check_names_fit, remove_state_drafts
from flox.controller.records.recorder import Recorder
from flox.controller.records.round_stats import RoundStats
from flox.controller.records.task_rows import task_row
from flox.controller.round import Round
from flox.controller.setup.federation import Federation
from flox.controller.start import StartState
from flox.controller.tasks import TaskMaker
from flox.core.clock import utc_now
from flox.core.config import Config
from flox.core.errors import RunDirectoryError
from flox.core.profiles import PROFILE_KEY, profiled
from flox.core.trainer import Trainer, Update
from flox.display.watcher import Watcher
from flox.runs.cells import Row
from flox.runs.checkpoints import Checkpoint
from flox.runs.directory import RunDirectory
from flox.transfer.broadcast import Broadcast


class RoundLoop:
    """`latest` is the last round that is done. It is replaced, never changed."""

    def __init__(
        self,
        federation: Federation,
        plan: Plan,
        directory: RunDirectory,
        watcher: Watcher,
        opening: StartState,
    ) -> None:
        check_names_fit(federation.roster, opening.latest.config)
        self.latest = opening.latest
        self.finished = opening.finished
        self.complaints = FailureLog(directory)
        self._row = opening.row
        self._task_rows: list[Row] = []
        self._federation = federation
        self._plan = plan
        self._directory = directory
        self._watcher = watcher
        self._tasks = TaskMaker(federation, opening.run_id, plan.rounds, directory.path)
        self._recorder = Recorder(directory, watcher, opening.latest)
        self._buffers = set(federation.trainer.buffer_names())
        schedule, mean = federation.schedule, federation.strategy.aggregator
        self._budget = None
        if isinstance(mean, PrivateMean):
            self._budget = PrivacyBudget(mean, directory.path, opening.latest.round)
        training = Dispatcher(watcher, retries=schedule.retries)
        self._player = schedule.player(training)
        self._errands = Errands(federation, self._tasks, watcher, beside=training)

    def run(self) -> None:
        """However the run ends, its last finished round is saved. If it ends well, it is scored."""
        budget = self._budget
        try:
            while not self.finished and (not budget or budget.allows(self.latest.round + 1)):
                raise_if_stopped()
                profile = is_profiled(self.latest.round + 1, self._plan.callbacks)
                self._row = self._play_profiled_round() if profile else self._play_round({})
                self.finished = self._call_back(self._row) or self.latest.round == self._plan.rounds
            self._recorder.add_tasks(self._stop_tasks(self.latest.round))
            if self._row and not self._is_scored(self._row):
                self._score_last_round(self._row)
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

    def _score_last_round(self, row: Row) -> None:
        """The run was stopped between evaluations."""
        directory, tasks = self._directory, list[Row]()
        scores = self._scores(self.latest, tasks)
        directory.amend_last_round(row, scores, tasks)
        self._watcher.round_scored(scores)
        if self._plan.callbacks:  # It may be the best round.
            directory.save(self.latest)
            self._plan.remind_callbacks(directory.rounds_until(self.latest.round), directory.path)

    def _play_profiled_round(self) -> Row:
        with profiled() as text:
            row = self._play_round({PROFILE_KEY: True})
        self._directory.write_profile(row["round"], "controller", text.getvalue())
        return row

    def _play_round(self, orders: Config) -> Row:
        """`orders` are reserved keys for every task's config."""
        start, number = time.perf_counter(), self.latest.round + 1
        self._watcher.round_started(number)
        tally = _WatchedStats(number, self._federation.trainer, self._watcher)
        is_last = number == self._plan.rounds
        try:
            after = self._train(tally, orders)
            row = tally.round_row()
            if self._budget:
                row["epsilon"] = self._budget.charge()
            if is_last:  # Now, so that they do not hold up the evaluation.
                tally.tasks += self._stop_tasks(number)
            if is_last or number % self._plan.rounds_per_eval == 0:
                row |= self._scores(after, tally.tasks)
            self._recorder.wait()
        except BaseException:
            with suppress(RunDirectoryError):
                self._recorder.add_tasks(tally.tasks)
            raise
        row |= {"round_seconds": time.perf_counter() - start, "finish_timestamp": utc_now()}
        save = is_last or number % self._federation.checkpoints.every == 0
        # A callback may look at the run directory.
        at_once = is_last or bool(self._plan.callbacks)
        self._recorder.commit(row, tally.tasks, after, save=save, at_once=at_once)
        self.latest, self._task_rows = after, tally.tasks
        self.complaints.warn_of(tally)
        return row

    def _train(self, tally: RoundStats, orders: Config) -> Checkpoint:
        round = Round(
            self._federation,
            self.latest,
            tally=tally,
            orders=orders,
            buffers=self._buffers,
            needed_states=self._recorder.needed_states,
            tasks=self._tasks,
            directory=self._directory,
            complaints=self.complaints,
        )
        self._player.play(round)
        return round.finish()

    def _stop_tasks(self, round_number: int) -> list[Row]:
        """The rows of the tasks that are given up."""
        attempts = self._player.stop()
        for attempt in attempts:
            attempt.discard_update()
            attempt.reply.result.pop(PROFILE_KEY, None)
            if attempt.reply.status == "ok":
                attempt.reject("the run ended before its update was used", "aborted")
        return [task_row(round_number, attempt) for attempt in attempts]

    def _scores(self, done: Checkpoint, tasks: list[Row]) -> Row:
        """The `test_*` and `eval_*` columns. The rows of the tasks that it takes join `tasks`."""
        if not self._has_scorers(done):
            return {}
        start = time.perf_counter()
        scores = self._federation.scores(done, self._plan.rounds)
        if members := self._federation.evaluating(done.config):
            with closing(Broadcast(done.weights)) as model:
                board = self._errands.evaluate(members, done, model)
            for attempt in board.failed:
                _tell_if_rejected(self._watcher, attempt)
            self.complaints.of_evaluation(done.round, board)
            tasks += board.tasks
            scores |= board.round_columns()
        return {**scores, "evaluation_seconds": time.perf_counter() - start}

    def _has_scorers(self, done: Checkpoint) -> bool:
        return bool(self._federation.evaluator or self._federation.evaluating(done.config))

    def _is_scored(self, row: Row) -> bool:
        return row.get("evaluation_seconds") is not None or not self._has_scorers(self.latest)

    def _call_back(self, row: Row) -> bool:
        """Whether a callback stopped the run."""
        if not self._plan.callbacks:
            return False
        path, is_scored = self._directory.path, self._is_scored(row)
        event = RoundEvent(
            row, self.latest.weights, path, is_scored=is_scored, tasks=self._task_rows
        )
        for callback in self._plan.callbacks:
            callback(event)
        return event.stopped


class _WatchedStats(RoundStats):
    def __init__(self, round_number: int, trainer: Trainer, watcher: Watcher) -> None:
        super().__init__(round_number, trainer)
        self._watcher = watcher

    def add(self, attempt: Attempt, update: Update | None = None) -> None:
        super().add(attempt, update)
        _tell_if_rejected(self._watcher, attempt)


def _tell_if_rejected(watcher: Watcher, attempt: Attempt) -> None:
    """The dispatcher has told of the attempt's end, but that was before its result was checked."""
    if attempt.reply.status == "rejected":
        watcher.task_changed(slot_of(attempt), "rejected", attempt.reply.error)

"""The object that a user drives a federation with."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flox.client.client import Client
from flox.compression.base import Codec
from flox.compression.compressor import CODECS
from flox.controller.background import BackgroundRun, mind_background_runs
from flox.controller.changes.redefinitions import Redefinitions
from flox.controller.endpoint import Endpoint
from flox.controller.event import Callback, Plan
from flox.controller.queries.evaluation import evaluate
from flox.controller.roster import Roster
from flox.controller.schedules.base import Schedule
from flox.controller.schedules.synchronous import Synchronous
from flox.controller.session import Session, refresh_report
from flox.controller.setup.compatibility import strategy_for
from flox.controller.setup.evaluator import EvaluateFn, Evaluator, SourcedData
from flox.controller.setup.federation import ConfigFn, Federation
from flox.core.arguments import boolean, check_kind, real_number, whole_number
from flox.core.config import checked_config
from flox.core.errors import SettingsError
from flox.core.sources import WeightsSource
from flox.core.trainer import Trainer, overrides
from flox.core.weights import Weights
from flox.datasets.mapped import detached
from flox.display.live.interrupts import brief_interrupts
from flox.display.live.views import view_of
from flox.display.run import Run
from flox.runs.cells import Row
from flox.runs.checkpoints import Checkpoints
from flox.runs.directory import new_run_folder
from flox.strategies import FedAvg
from flox.strategies.selectors.base import Selector

if TYPE_CHECKING:
    from flox.display.check_report import CheckReport
    from flox.display.cross_evaluation import CrossEvaluation


class Controller:
    """Trains one model over many endpoints.

    Args:
        endpoints: The `Endpoint`s that hold the data.
        trainer: The model and the way to train it, such as a `flox.trainers.TorchTrainer`.
        client: What an endpoint does around the training. By default it loads .npy files.
        strategy: How updates become the next model. By default, `FedAvg()`.
        selector: Which endpoints train in a round. By default all do.
        schedule: When tasks go out, with their deadlines and retries. By default, `Synchronous()`.
        compression: Sends rounded changes both ways in place of weights: `flox.Quantization()`.
        config: A dict for every task, or a function of the round that returns one.
        initial_weights: The model to start from, in place of the trainer's: a dict of arrays, a
            `Run`, a run directory or a safetensors file.
        test_data: Data on which `trainer.evaluate` scores each round's model, on the controller.
        evaluate_fn: A function of (weights, round) that returns a dict of further scores.
        output_dir: The run directory. By default, a new folder under `runs/`.
        checkpoints: When to save and what to keep.
        seed: Fixes the initial model, the selection, the order of averaging and each task's seed.
        max_samples_count: The most rows that one endpoint counts for in any mean.
    """

    def __init__(
        self,
        endpoints: Iterable[Endpoint],
        trainer: Trainer,
        *,
        client: Client | None = None,
        strategy: FedAvg | None = None,
        selector: Selector | None = None,
        schedule: Schedule | None = None,
        compression: Codec | None = None,
        config: Mapping[str, Any] | ConfigFn | None = None,
        initial_weights: WeightsSource | None = None,
        test_data: Any = None,
        evaluate_fn: EvaluateFn | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        checkpoints: Checkpoints | None = None,
        seed: int = 0,
        max_samples_count: int | None = None,
    ) -> None:
        check_kind("trainer", trainer, Trainer, "a flox.Trainer", optional=False)
        check_kind("client", client, Client, "a flox.Client")
        check_kind("strategy", strategy, FedAvg, "flox.strategies.FedAvg() or a subclass")
        check_kind("selector", selector, Selector, "one such as flox.strategies.RandomSelector(2)")
        check_kind("schedule", schedule, Schedule, "one such as flox.Synchronous()")
        if compression is not None and type(compression) not in CODECS.values():
            raise SettingsError(f"compression must be a flox.Quantization, not {compression!r:.80}")
        check_kind("checkpoints", checkpoints, Checkpoints, "a flox.Checkpoints")
        check_kind("evaluate_fn", evaluate_fn, Callable, "a function of (weights, round)")
        check_kind("output_dir", output_dir, str | os.PathLike, "a path")
        if max_samples_count is not None:
            max_samples_count = whole_number("max_samples_count", max_samples_count)
        seed = whole_number("seed", seed, minimum=0)
        config = config if callable(config) else checked_config(config, "config")
        if overrides(trainer, Trainer, "for_run"):  # No other makes a config function run so early.
            first = config(1) if callable(config) else config
            first = checked_config(first, "the config function's result", warn_of_typos=False)
            trainer = trainer.for_run(first, seed, strategy)
        roster = Roster(endpoints)
        defaults = trainer.controller_defaults(len(roster.members))
        evaluate_fn = defaults.evaluate_fn if evaluate_fn is None else evaluate_fn
        data, sources = test_data if isinstance(test_data, SourcedData) else (test_data, {})
        has_arrays = isinstance(initial_weights, Mapping | list | tuple)
        self._federation = Federation(
            roster=roster,
            trainer=trainer,
            client=Client() if client is None else client,
            strategy=strategy_for(trainer, strategy),
            selector=defaults.selector if selector is None else selector,
            schedule=schedule or Synchronous(),
            compression=compression,
            config=config,
            default_config=defaults.config,
            initial_weights=detached(initial_weights) if has_arrays else initial_weights,
            evaluator=Evaluator(trainer, detached(data), evaluate_fn, sources),
            checkpoints=checkpoints or Checkpoints(),
            seed=seed,
            max_samples_count=max_samples_count,
        )
        self._federation.check()
        self._output_dir = None if output_dir is None else Path(output_dir).expanduser().absolute()
        self._is_folder_given = output_dir is not None
        self._redefinitions = Redefinitions(self._federation)

    @brief_interrupts()
    def run(
        self,
        rounds: int,
        *,
        resume: bool = True,
        rounds_per_eval: int = 1,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
        debug: bool = False,
    ) -> Run:
        """Train until round `rounds` is done, and return the `Run`.

        Args:
            rounds: The number of the last round, counting those that `output_dir` holds.
            resume: Whether to go on from a run that `output_dir` holds. If not, one is refused.
            rounds_per_eval: The model is scored after every so many rounds, and after the last.
            callbacks: Functions that are called with a `RoundEvent` after each round.
            progress: Whether to show the live view.
            debug: Whether to run the tasks in this process, one by one and with no deadline, so
                that `breakpoint()` works and a task's own exception is raised here. Endpoints
                behind Globus stay at their sites.
        """
        plan = _checked_plan(rounds, resume, rounds_per_eval, callbacks, debug)
        with (
            self._session(plan, progress=progress) as session,
            closing(view_of(session.tracker, plain=debug)) if progress else nullcontext(),
        ):
            return session.run()

    @brief_interrupts()
    def start(
        self,
        rounds: int,
        *,
        resume: bool = True,
        rounds_per_eval: int = 1,
        callbacks: Iterable[Callback] = (),
        progress: bool = True,
    ) -> BackgroundRun:
        """Train as `run` does, but in a thread. The result can `watch`, `stop` and `wait`.

        Args:
            rounds: The number of the last round, counting those that `output_dir` holds.
            resume: Whether to go on from a run that `output_dir` holds. If not, one is refused.
            rounds_per_eval: The model is scored after every so many rounds, and after the last.
            callbacks: Functions that are called with a `RoundEvent` after each round.
            progress: Whether to show the live view.
        """
        plan = _checked_plan(rounds, resume, rounds_per_eval, callbacks)
        return BackgroundRun(self._session(plan, progress=progress, watched=True))

    @brief_interrupts()
    def check(self, *, timeout: float = 120, progress: bool = True) -> CheckReport:
        """Probe every endpoint without training. The result has `.ok` and `.rows`, and prints.

        Args:
            timeout: The seconds to wait for each of the check's two steps.
            progress: Whether to say so when an endpoint keeps it waiting.
        """
        from flox.controller.queries.check import check

        self._redefinitions.warn()
        return check(
            self._federation, timeout=real_number("timeout", timeout, above=0), progress=progress
        )

    @brief_interrupts()
    def evaluate(self, weights: WeightsSource | None = None, *, progress: bool = True) -> Row:
        """Score a model on every endpoint's test data, and return the `eval_*` columns as a dict.

        Nothing is trained or recorded. Endpoints read the state that goes with the model, such
        as their private tensors, and leave it as it is.

        Args:
            weights: A dict of arrays, a `Run`, a run directory or a safetensors file. By default,
                the latest model of the run in `output_dir`.
            progress: Whether to say so when an endpoint keeps it waiting.
        """
        self._redefinitions.warn()
        return evaluate(self._federation, self._output_dir, weights, progress=progress)

    @brief_interrupts()
    def cross_evaluate(self, *, progress: bool = True) -> CrossEvaluation:
        """Score the global model and every kept local one on every endpoint's test data.

        Args:
            progress: Whether to say so when an endpoint keeps it waiting.
        """
        from flox.controller.queries.cross_site import cross_evaluate

        self._redefinitions.warn()
        result = cross_evaluate(self._federation, self._output_dir, progress=progress)
        refresh_report(self._folder())
        return result

    @brief_interrupts()
    def local_weights(self, name: str, *, progress: bool = True) -> Weights:
        """Fetch the model that an endpoint trained last, if its config set `keep_local_model`.

        Args:
            name: The endpoint's name.
            progress: Whether to say so when an endpoint keeps it waiting.
        """
        from flox.controller.queries.cross_site import local_weights

        return local_weights(self._federation, self._output_dir, name, progress=progress)

    def _session(self, plan: Plan, **options: bool) -> AbstractContextManager[Session]:
        mind_background_runs(folder := self._folder())
        self._redefinitions.warn()
        return Session.open(
            self._federation, plan, folder, is_folder_given=self._is_folder_given, **options
        )

    def _folder(self) -> Path:
        self._output_dir = self._output_dir or new_run_folder(Path.cwd() / "runs")
        return self._output_dir


def _checked_plan(
    rounds: int, resume: bool, rounds_per_eval: int, callbacks: object, debug: bool = False
) -> Plan:
    return Plan(
        whole_number("rounds", rounds),
        boolean("resume", resume),
        whole_number("rounds_per_eval", rounds_per_eval),
        _checked_callbacks(callbacks),
        boolean("debug", debug),
    )


def _checked_callbacks(callbacks: object) -> list[Callback]:
    listed: list[Any] = list(callbacks) if isinstance(callbacks, Iterable) else [None]
    if not all(map(callable, listed)):
        raise SettingsError(f"callbacks must be a list of functions, not {callbacks!r:.80}")
    return listed

"""What every built-in trainer must do. Subclass `TrainerContract`, and give it a `trainer` fixture.

That trainer takes `FEATURES` numbers to `CLASSES` classes, by plain SGD and without dropout.
"""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flox
from flox.client.context import TaskContext, running
from flox.core.correction import Correction
from flox.core.weights import as_weights, copy_of, read_only, structure_of, zeros_of

FEATURES, CLASSES, ROWS = 8, 3, 50
_CENTRES = np.random.default_rng(0).normal(size=(CLASSES, FEATURES))


def blobs(rows=ROWS, seed=1, spread=1.0):
    """Points around one centre for each class."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(rows) % CLASSES
    return (_CENTRES[y] + spread * rng.normal(size=(rows, FEATURES))).astype(np.float32), y


def save(folder, x, y, split="train"):
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / f"x_{split}.npy", x)
    np.save(folder / f"y_{split}.npy", y)
    return folder


def bits(weights):
    return {name: array.tobytes() for name, array in weights.items()}


def flat(weights):
    return np.concatenate([array.ravel() for array in weights.values()], dtype=np.float64)


class SetAfter:
    """An abort flag that is set once it has been asked `checks` times."""

    def __init__(self, checks):
        self._asked, self._checks = itertools.count(), checks

    def is_set(self):
        return next(self._asked) >= self._checks


class TrainerContract:
    #: What every `fit` and `evaluate` gets, unless a test says otherwise.
    config = {"batch_size": 16, "learning_rate": 0.1, "seed": 0, "threads": 1}  # noqa: RUF012

    # What a subclass may override.

    @pytest.fixture
    def stateful_trainer(self, trainer):
        """The same problem, with all that could outlast a task: momentum, dropout, buffers."""
        return trainer

    @pytest.fixture
    def backend(self, shared_workers):
        return shared_workers

    def present(self, x, y):
        """The `data` argument, and further config, by which the trainer gets these rows."""
        return (x, y), {}

    def initial(self, trainer, seed=0):
        return trainer.initial_weights(seed)

    def predict(self, trainer, source, x):
        """The class of each row according to the native model, `trainer.load_model(source)`."""
        raise NotImplementedError

    # The trainer, called as a task calls it.

    def fit(self, trainer, rows=None, weights=None, **config):
        data, extra = self.present(*(rows or blobs()))
        weights = copy_of(weights or self.initial(trainer))
        update = trainer.fit(weights, data, {**self.config, **extra, **config})
        update.weights = as_weights(update.weights, list(weights))
        return update

    def evaluate(self, trainer, weights, rows=None, **config):
        data, extra = self.present(*(rows or blobs()))
        return trainer.evaluate(read_only(weights), data, {**self.config, **extra, **config})

    def row_losses(self, trainer, weights, rows):
        singles = ((x[None], y[None]) for x, y in zip(*rows, strict=True))
        return np.array([self.evaluate(trainer, weights, one).metrics["loss"] for one in singles])

    # Training.

    @pytest.mark.parametrize(
        ("config", "steps"),
        [
            ({}, 4),
            ({"epochs": 3}, 12),
            ({"batch_size": 25}, 2),
            ({"batch_size": 1000, "epochs": 2}, 2),
            ({"local_steps": 2}, 2),
            ({"local_steps": 11, "epochs": 50}, 11),
        ],
    )
    def test_steps_follow_the_config_and_rows_are_the_sample_count(self, trainer, config, steps):
        update = self.fit(trainer, **config)
        assert (update.steps, update.samples_count) == (steps, ROWS)

    def test_planned_steps_stay_within_the_epochs(self, trainer):
        with running(TaskContext()) as task:
            task.within_epochs = True
            assert self.fit(trainer, local_steps=11, epochs=2).steps == 8

    def test_an_update_has_the_structure_of_the_model(self, stateful_trainer):
        before, after = self.initial(stateful_trainer), self.fit(stateful_trainer).weights
        assert list(structure_of(after).items()) == list(structure_of(before).items())
        assert stateful_trainer.buffer_names() < before.keys()

    def test_local_steps_cycle_through_the_data_as_epochs_do(self, trainer):
        by_steps, by_epochs = self.fit(trainer, local_steps=12), self.fit(trainer, epochs=3)
        assert bits(by_steps.weights) == bits(by_epochs.weights)

    def test_the_step_is_proportional_to_the_learning_rate(self, trainer):
        start = flat(self.initial(trainer))
        none, single, triple = (
            flat(self.fit(trainer, learning_rate=rate, local_steps=1).weights) - start
            for rate in (0, 1e-4, 3e-4)
        )
        assert not none.any()
        assert np.linalg.norm(triple - 3 * single) < 0.05 * np.linalg.norm(triple)

    def test_the_seed_decides_the_update(self, stateful_trainer):
        first, other, again = (self.fit(stateful_trainer, seed=seed) for seed in (1, 2, 1))
        assert bits(first.weights) == bits(again.weights) != bits(other.weights)
        assert first.metrics == again.metrics

    def test_the_seed_decides_the_initial_weights(self, trainer):
        first, other, again = (bits(self.initial(trainer, seed)) for seed in (1, 2, 1))
        assert first == again != other

    @pytest.mark.parametrize("checks", [0, 6])
    def test_an_aborted_task_stops(self, trainer, checks):
        weights = self.initial(trainer)
        with running(TaskContext(abort=SetAfter(checks))):
            update = self.fit(trainer, weights=weights, epochs=10**6)
        assert update.steps <= checks

    def test_gradients_are_corrected_as_the_strategy_asks_or_the_trainer_says_not(self, trainer):
        """Two corrected steps, against two plain ones that are corrected here."""
        start, rate, mu = self.initial(trainer), 0.1, 3.0
        rng = np.random.default_rng(0)
        offsets = {name: rng.normal(size=w.shape).astype(np.float32) for name, w in start.items()}
        task = TaskContext(correction=(correction := Correction(mu, offsets)))
        with running(task):
            update = self.fit(trainer, weights=start, batch_size=ROWS, local_steps=2)
        assert task.correction_seen == trainer.corrects_gradients
        if not trainer.corrects_gradients:
            return

        expected, sums = copy_of(start), dict.fromkeys(start, 0)
        for _ in range(2):
            plain = self.fit(trainer, weights=expected, batch_size=ROWS, local_steps=1).weights
            for name, w in expected.items():
                sums[name] += (w - plain[name]) / rate
                w[...] = plain[name] - rate * (mu * (w - start[name]) + offsets[name])
        assert flat(update.weights) == pytest.approx(flat(expected), abs=1e-5)
        in_order = {name: correction.gradient_sums[name] for name in start}
        assert flat(in_order) == pytest.approx(flat(sums), abs=1e-4)

    # Endpoints that share a worker.

    def test_nothing_is_left_over_from_another_endpoint(self, stateful_trainer):
        first = self.fit(stateful_trainer)
        kept = bits(first.weights)
        other = self.initial(stateful_trainer, seed=5)
        self.fit(stateful_trainer, blobs(70, seed=2), other, seed=9, learning_rate=0.3, epochs=2)
        assert bits(first.weights) == kept
        again = self.fit(stateful_trainer)
        assert (bits(again.weights), again.metrics) == (kept, first.metrics)

    def test_threads_do_not_disturb_each_other(self, stateful_trainer):
        weights = self.initial(stateful_trainer)

        def train(seed):
            rows = blobs(seed=seed)
            return bits(self.fit(stateful_trainer, rows, weights, seed=seed, epochs=3).weights)

        with ThreadPoolExecutor(2) as threads:
            together = list(threads.map(train, range(4)))
        assert together == [train(seed) for seed in range(4)]

    def test_the_controllers_random_state_is_left_alone(self, stateful_trainer):
        def states():
            return random.getstate(), repr(np.random.get_state())

        before = states()
        self.evaluate(stateful_trainer, self.initial(stateful_trainer))
        assert states() == before

    # Metrics.

    def test_the_three_losses(self, trainer):
        """At a rate of 0 the model stands still, so each step's loss is known from `evaluate`."""
        rows, weights = blobs(2), self.fit(trainer, local_steps=1).weights
        a, b = losses = self.row_losses(trainer, weights, rows)
        assert a != pytest.approx(b, rel=0.01)
        metrics = self.fit(trainer, rows, weights, learning_rate=0, batch_size=1).metrics
        assert metrics["loss"] == pytest.approx(losses.mean(), rel=1e-4)
        oort = 2 * np.sqrt(np.mean(losses**2))
        assert metrics["statistical_utility"] == pytest.approx(oort, rel=1e-4)
        either_order = [(0.9 * a + b) / 1.9, (0.9 * b + a) / 1.9]
        assert metrics["moving_loss"] in [pytest.approx(m, rel=1e-4) for m in either_order]

    def test_the_training_loss_is_a_mean_over_rows_not_batches(self, trainer):
        weights = self.fit(trainer).weights
        loss = self.fit(trainer, weights=weights, learning_rate=0, batch_size=49).metrics["loss"]
        assert loss == pytest.approx(self.evaluate(trainer, weights).metrics["loss"], rel=1e-4)

    def test_evaluation_does_not_depend_on_batch_size_or_seed(self, stateful_trainer):
        weights = self.fit(stateful_trainer).weights
        whole = self.evaluate(stateful_trainer, weights, batch_size=1000)
        assert {"loss", "accuracy"} <= whole.metrics.keys()
        for size in (1, 7, 49):
            scores = self.evaluate(stateful_trainer, weights, batch_size=size, seed=size)
            assert (scores.samples_count, scores.counts) == (ROWS, whole.counts)
            assert scores.metrics == pytest.approx(whole.metrics, rel=1e-5)

    def test_precision_recall_and_f1_of_summed_counts_are_scikit_learns(self, trainer):
        from sklearn.metrics import precision_recall_fscore_support

        weights, (x, y) = self.fit(trainer, epochs=3).weights, blobs(90, seed=3, spread=3)
        predicted = self.predict(trainer, weights, x)
        assert 0.34 < np.mean(predicted == y) < 1
        assert self.evaluate(trainer, weights, (x, y)).metrics["accuracy"] == pytest.approx(
            np.mean(predicted == y)
        )

        a, b = (self.evaluate(trainer, weights, (x[at], y[at])).counts for at in (y == 0, y > 0))
        summary = trainer.summarize({name: a.get(name, 0) + b.get(name, 0) for name in a | b})
        expected = precision_recall_fscore_support(y, predicted, average="macro", zero_division=0)
        assert [summary[name] for name in ("precision", "recall", "f1")] == pytest.approx(
            expected[:3]
        )

    # Checks.

    def test_check_data_passes_good_data_and_refuses_an_unknown_label(self, trainer):
        zeros, (x, y) = zeros_of(structure_of(self.initial(trainer))), blobs()

        def check(labels):
            data, extra = self.present(x, labels)
            trainer.check_data(zeros, data, {**self.config, **extra})

        check(y)
        with pytest.raises(flox.FloxError, match="label"):
            check(np.where(np.arange(ROWS) == ROWS - 1, CLASSES, y))

    def test_weights_of_another_model_are_refused(self, trainer):
        wider = {name: np.repeat(w, 2, axis=-1) for name, w in self.initial(trainer).items()}
        with pytest.raises(flox.FloxError):
            self.fit(trainer, weights=wider)

    # A real federation.

    def test_a_federation_learns_and_its_model_loads(self, trainer, backend, tmp_path):
        x, y = blobs(300, spread=0.7)
        shares = {"few": np.arange(300) < 40, "no-zeros": y != 0, "no-twos": y != 2}
        endpoints = [
            flox.Endpoint(name, backend=backend, path_dir=save(tmp_path / name, x[at], y[at]))
            for name, at in shares.items()
        ]
        test_x, test_y = blobs(90, seed=4, spread=0.7)
        run = flox.Controller(
            endpoints,
            trainer,
            config={"batch_size": 16, "learning_rate": 0.1},
            test_data=(test_x, test_y) if trainer.needs_data else None,
            output_dir=tmp_path / "run",
        ).run(6, progress=False)

        assert {task["endpoint"]: (task["samples_count"], task["steps"]) for task in run.tasks} == {
            "few": (40, 3),
            "no-zeros": (200, 13),
            "no-twos": (200, 13),
        }
        first, *_, last = run.rounds
        for name in ("train_loss", "train_moving_loss", "train_statistical_utility"):
            assert 0 < last[name] < first[name]
        for source in (run, run.weights, run.path, run.path / "model.safetensors"):
            accuracy = np.mean(self.predict(trainer, source, test_x) == test_y)
            assert accuracy > 0.85
        if trainer.needs_data:
            assert last["test_accuracy"] == pytest.approx(accuracy)
            assert last["test_f1"] > 0.85

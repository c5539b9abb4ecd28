"""The secure workload on flox, with `SecureMean` and otherwise its defaults."""

import tempfile

from flox_side import AddOne
from secure_workload import Costs, rows_of, trained
from workload import arguments

import flox
from flox.backends.base import Outcome
from flox.strategies import FedAvg, SecureMean


class SeededValues(AddOne):
    def fit(self, weights, data, config):
        site, round = config["endpoint_index"], config["round"]
        return flox.Update({n: trained(w, site, round) for n, w in weights.items()}, rows_of(site))


class CountingBackend(flox.LocalBackend):
    """Notes the size of every reply, since tasks.csv has no rows for the exchange of keys."""

    def __init__(self, uploads):
        super().__init__()
        self.uploads = uploads

    def submit(self, task, report):
        def count(news):
            if isinstance(news, Outcome):
                self.uploads.append(news.bytes_received)
            report(news)

        super().submit(task, count)


def main():
    count, model_bytes, rounds, _ = arguments()
    costs = Costs(count)
    backend = CountingBackend(costs.uploads)
    endpoints = [flox.Endpoint(f"site-{index}", backend=backend) for index in range(count)]
    trainer, strategy = SeededValues(model_bytes), FedAvg(aggregator=SecureMean())

    def end_round(event):
        costs.end_round()
        if len(costs.totals) == rounds:
            event.stop()

    with tempfile.TemporaryDirectory() as folder:
        controller = flox.Controller(endpoints, trainer, strategy=strategy, output_dir=folder)
        # A run's last round is cheaper, as it exchanges no keys for a next one. It is not reached.
        run = controller.run(rounds + 1, callbacks=[end_round])
        costs.report(run.weights.values(), [row["participants"] for row in run.rounds])


if __name__ == "__main__":
    main()

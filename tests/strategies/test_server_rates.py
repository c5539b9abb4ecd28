"""Nesterov momentum, and a server's learning rate that follows the round or changes on resume."""

import numpy as np
import pytest

import flox
from flox.strategies import FedAdagrad, FedAdam, FedAvgM, FedYogi, Flars
from flox.trainers import DeltaTrainer
from tests.rigs.processes import flox_command
from tests.strategies.rounds import Server, bits

RATES = [0.0, 0.5, 0.2, 0.1]


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_with_a_falling_rate_is_that_of_pytorch(nesterov):
    import torch

    rng = np.random.default_rng(0)
    start = rng.normal(size=5)
    server = Server(FedAvgM(lambda round: 0.7 / round, 0.9, nesterov=nesterov), {"w": start})
    w = torch.tensor(start, requires_grad=True)
    sgd = torch.optim.SGD([w], lr=0.7, momentum=0.9, nesterov=nesterov)
    falling = torch.optim.lr_scheduler.LambdaLR(sgd, lambda done: 1 / (done + 1))
    for change in rng.normal(size=(6, 5)):
        server.play([server.shifted(change)])
        w.grad = torch.tensor(-change)
        sgd.step()
        falling.step()
        assert server.model["w"] == pytest.approx(w.detach().numpy(), abs=1e-12)


@pytest.mark.parametrize("kind", [FedAvgM, FedAdam, FedYogi, FedAdagrad, Flars])
def test_a_function_gives_the_bits_of_resuming_with_each_rate(federate, kind):
    following = federate(DeltaTrainer(), strategy=kind(lambda round: RATES[round]), folder="f")
    for number in (1, 2, 3):
        resumed = federate(DeltaTrainer(), strategy=kind(RATES[number])).run(number)
    assert bits(following.run(3).weights) == bits(resumed.weights)
    changed = [change["changed"]["strategy.learning_rate"] for change in resumed.record["changes"]]
    assert changed == [{"from": 0.5, "to": 0.2}, {"from": 0.2, "to": 0.1}]


def test_a_number_may_become_a_function_but_nothing_else_may_change(federate):
    def train(rounds, *arguments, **options):
        return federate(DeltaTrainer(size=1), strategy=FedAvgM(*arguments, **options)).run(rounds)

    train(1, 1.0, 0)
    assert train(3, lambda round: 10 * round, 0).weights["values"] == 1 + 20 + 30
    with pytest.raises(flox.FloxError, match="has done 3 rounds with other settings"):
        train(3, lambda round: 11 * round, 0)
    with pytest.raises(flox.FloxError, match=r"strategy.nesterov was False and is True"):
        train(4, 1.0, 0, nesterov=True)


@pytest.mark.parametrize("rate", [None, -1, float("nan")])
def test_a_bad_rate_names_its_round_and_keeps_the_model(federate, tmp_path, rate):
    strategy = FedAvgM(lambda round: 1 if round < 2 else rate)
    with pytest.raises(flox.FloxError, match="learning_rate in round 2 must be a number"):
        federate(DeltaTrainer(size=1), strategy=strategy).run(3)
    assert flox.Run.open(tmp_path / "run").weights["values"] == 1


def test_a_federation_file_names_the_function(tmp_path):
    (tmp_path / "rates.py").write_text("def rising(round):\n    return round\n")
    (tmp_path / "f.yaml").write_text(
        "trainer: {type: delta, size: 1}\nendpoints: [{name: a}]\nrounds: 2\noutput_dir: out\n"
        "strategy: {type: fedavgm, learning_rate: 'rates.py:rising', momentum: 0.5, nesterov: yes}"
    )
    assert flox_command("run", "f.yaml", cwd=tmp_path).returncode == 0
    assert flox.Run.open(tmp_path / "out").weights["values"] == 1 * 1.5 + 2 * 1.75


@pytest.mark.parametrize("kind", [FedAvgM, FedAdam, FedYogi, FedAdagrad, Flars])
def test_a_subclass_keeps_its_own_state_beside_the_optimizers(kind):
    class Counting(kind):
        def observe(self, endpoint, update, start, state):
            super().observe(endpoint, update, start, state)
            state["seen"] = state.get("seen", np.array(0)) + 1

    servers = [Server(strategy, {"w": np.ones(2)}) for strategy in (Counting(), kind())]
    for server in servers * 3:
        server.play([server.shifted(0.5), server.shifted(1)])
    assert servers[0].latest.strategy_state["seen"] == 6
    assert bits(servers[0].model) == bits(servers[1].model)

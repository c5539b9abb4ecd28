"""A Flower project that uses what an app can: own keys, a mod, a lifespan and state.

Training and evaluation both change the state, and the model depends on both.
"""

from importlib import import_module

import numpy as np
from flwr.app import Context, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.supercore.task_identity import TaskIdentity

CLIENT = """
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

def halving(message, context, call_next):
    message.content["settings"]["step"] /= 2
    return call_next(message, context)

app = ClientApp(mods=[halving])

@app.lifespan()
def lifespan(context):
    context.state["open"] = ConfigRecord({"scale": context.run_config["data.scale"]})
    yield
    del context.state["open"]

def errors(message, context):
    rng = np.random.default_rng([context.run_config["seed"], context.node_config["partition-id"]])
    x = context.state["open"]["scale"] * rng.normal(size=(rng.integers(10, 40), 3))
    model = {name: array.numpy() for name, array in message.content["model"].items()}
    return x, model, x @ model["z.weight"] + model["a.bias"] - x.sum(axis=1)

@app.train()
def train(message, context):
    x, model, error = errors(message, context)
    settings, kept = message.content["settings"], context.state.get("momentum")
    momentum = x.T @ error / len(x) + (0.5 * kept.to_numpy_ndarrays()[0] if kept else 0)
    context.state["momentum"] = ArrayRecord([momentum])
    seen = context.state.get("seen", {"errors": []})["errors"]
    step = settings["step"] / settings["server-round"] / (1 + sum(seen))
    model["z.weight"] -= step * momentum
    model["a.bias"] -= step * error.mean()
    arrays = ArrayRecord({name: Array(model[name]) for name in sorted(model)})
    metrics = MetricRecord({"rows": len(x), "train_loss": np.mean(error**2).item()})
    return Message(RecordDict({"trained": arrays, "numbers": metrics}), reply_to=message)

@app.evaluate()
def evaluate(message, context):
    x, _, error = errors(message, context)
    seen = context.state.get("seen", {"errors": []})["errors"]
    context.state["seen"] = MetricRecord({"errors": [*seen, np.abs(error).mean().item()]})
    spread = [error.min().item(), error.max().item(), message.content["settings"]["step"]]
    spread.append(float(len(seen)))
    metrics = MetricRecord({"rows": len(x), "spread": spread})
    return Message(RecordDict({"numbers": metrics}), reply_to=message)
"""

SERVER = """
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()

@app.main()
def main(grid, context):
    run = context.run_config
    first = {"z.weight": Array(np.full(3, run["start"])), "a.bias": Array(np.ones(1))}
    strategy = FedAvg(arrayrecord_key="model", configrecord_key="settings", weighted_by_key="rows")

    def central(number, arrays):
        return MetricRecord({"sum": number + arrays["z.weight"].numpy().sum().item()})

    grid.result = strategy.start(
        grid,
        ArrayRecord(first),
        num_rounds=3,
        train_config=ConfigRecord({"step": 2 * run["learning-rate"]}),
        evaluate_config=ConfigRecord({"step": 8.0}),
        evaluate_fn=central,
    )
"""

PYPROJECT = """
[tool.flwr.app.components]
serverapp = "{package}.server_app:app"
clientapp = "{package}.client_app:app"

[tool.flwr.app.config]
learning-rate = 0.1
start = 0.25
seed = 7
data.scale = 1.5
"""
RUN_CONFIG = {"learning-rate": 0.1, "start": 0.25, "seed": 7, "data.scale": 1.5}


def write_project(folder, package, server=SERVER):
    (folder / package).mkdir(parents=True)
    (folder / package / "__init__.py").touch()
    (folder / package / "client_app.py").write_text(CLIENT)
    (folder / package / "server_app.py").write_text(server)
    (folder / "pyproject.toml").write_text(PYPROJECT.format(package=package))


class LocalGrid:
    """Carries a real `ServerApp`'s messages to a `ClientApp`, encoded as Flower sends them."""

    def __init__(self, app, nodes, run_config):
        self.app = app
        self.contexts = {
            10 + n: Context(1, 10 + n, {"partition-id": n}, RecordDict(), run_config)
            for n in range(nodes)
        }

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, timeout=None):
        copies = [message_from_proto(message_to_proto(message)) for message in messages]
        return [self.app(one, self.contexts[one.metadata.dst_node_id]) for one in copies]


def result_in_flower(package, monkeypatch, nodes, run_config=RUN_CONFIG):

    with monkeypatch.context() as patch:
        for name in ("_task_id", "_run_id", "_node_id"):
            patch.setattr(TaskIdentity, name, 1)
        grid = LocalGrid(import_module(f"{package}.client_app").app, nodes, run_config)
        import_module(f"{package}.server_app").app(
            grid, Context(1, 0, {}, RecordDict(), run_config)
        )
    return grid.result


def assert_same_model(record, result):
    assert list(record) == ["z.weight", "a.bias"]
    for name, array in result.arrays.items():
        np.testing.assert_allclose(record[name].numpy(), array.numpy(), rtol=1e-12)

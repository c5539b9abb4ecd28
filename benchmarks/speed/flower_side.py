"""The workload on Flower: over gRPC with a process for each client, or simulated on Ray."""

import os
import socket
import subprocess
import sys
import time

from flwr.client import ClientApp, NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from workload import arguments, initial_arrays, peak_memory, report


class AddOne(NumPyClient):
    def __init__(self, index):
        self.index = index

    def fit(self, parameters, config):
        return [array + 1 for array in parameters], 1 + self.index, {}


def strategy_for(count, model_bytes, rounds):
    from flwr.server.strategy import FedAvg

    ends, participants = [], []

    class Reporting(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            parameters, metrics = super().aggregate_fit(server_round, results, failures)
            ends.append(time.time())
            participants.append(len(results))
            if server_round == rounds:
                peak = peak_memory()
                report(parameters_to_ndarrays(parameters), ends, participants, peak)
            return parameters, metrics

    return Reporting(
        fraction_evaluate=0,
        min_fit_clients=count,
        min_available_clients=count,
        initial_parameters=ndarrays_to_parameters(initial_arrays(model_bytes)),
    )


def over_grpc(count, model_bytes, rounds):
    from flwr.server import ServerConfig, start_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, __file__, "client", address]
    clients = [subprocess.Popen([*command, str(index)]) for index in range(count)]
    try:
        strategy = strategy_for(count, model_bytes, rounds)
        start_server(server_address=address, config=ServerConfig(rounds), strategy=strategy)
    finally:
        for client in clients:
            client.kill()
            client.wait()


def on_ray(count, model_bytes, rounds):
    from flwr.server import ServerApp, ServerAppComponents, ServerConfig

    def server_fn(context):
        strategy = strategy_for(count, model_bytes, rounds)
        return ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))

    def client_fn(context):
        return AddOne(context.node_config["partition-id"]).to_client()

    simulate(ServerApp(server_fn=server_fn), ClientApp(client_fn), count)


def simulate(server, client, count):
    from flwr.simulation import run_simulation

    run_simulation(
        server,
        client,
        num_supernodes=count,
        backend_config={
            "init_args": {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False},
            "client_resources": {"num_cpus": 1, "num_gpus": 0},
        },
    )


if __name__ == "__main__":
    if sys.argv[1] == "client":
        client = AddOne(int(sys.argv[3])).to_client()
        start_client(server_address=sys.argv[2], client=client, insecure=True)
    else:
        *work, mode = arguments()
        {"grpc": over_grpc, "ray": on_ray}[mode](*work)

"""The secure workload on Flower's SecAgg+, simulated on Ray. All sites share with each other."""

from flower_side import simulate
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from secure_workload import Costs, rows_of, trained
from workload import arguments, initial_arrays


class SeededValues(NumPyClient):
    def __init__(self, site):
        self.site = site

    def fit(self, parameters, config):
        arrays = [trained(array, self.site, config["round"]) for array in parameters]
        return arrays, rows_of(self.site), {}


def count_uploads(grid, uploads):
    send_and_receive = grid.send_and_receive

    def counting(*arguments, **options):
        replies = list(send_and_receive(*arguments, **options))
        contents = (reply.content for reply in replies if reply.has_content())
        uploads.extend(record.count_bytes() for content in contents for record in content.values())
        return replies

    grid.send_and_receive = counting


def main():
    count, model_bytes, rounds, _ = arguments()
    costs, participants, server = Costs(count), [], ServerApp()

    class Reporting(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            parameters, metrics = super().aggregate_fit(server_round, results, failures)
            costs.end_round()
            participants.append(len(results))
            if server_round == rounds:
                costs.report(parameters_to_ndarrays(parameters), participants)
            return parameters, metrics

    @server.main()
    def serve(grid, context):
        count_uploads(grid, costs.uploads)
        strategy = Reporting(
            fraction_evaluate=0,
            min_fit_clients=count,
            min_available_clients=count,
            on_fit_config_fn=lambda round: {"round": round},
            initial_parameters=ndarrays_to_parameters(initial_arrays(model_bytes)),
        )
        secure = SecAggPlusWorkflow(num_shares=count, reconstruction_threshold=2 * count // 3 + 1)
        DefaultWorkflow(secure)(grid, LegacyContext(context, ServerConfig(rounds), strategy))

    def client_fn(context):
        return SeededValues(context.node_config["partition-id"]).to_client()

    simulate(server, ClientApp(client_fn, mods=[secaggplus_mod]), count)


if __name__ == "__main__":
    main()

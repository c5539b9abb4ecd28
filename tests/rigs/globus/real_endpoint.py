"""The real `globus-compute-endpoint start`, on a configuration folder as it is."""

import os
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tests.rigs.globus.broker import run_broker
from tests.rigs.globus.processes import Program
from tests.rigs.globus.queues import Queues
from tests.rigs.processes import hide_modules

# Run as root, the endpoint would drop the variables that keep it on loopback.
AS_A_PLAIN_USER = """
from globus_compute_endpoint.endpoint import utils
utils.is_privileged = lambda *_, **__: False
from globus_compute_endpoint.cli import cli_run
cli_run()
"""


@contextmanager
def run_real_endpoint(service, configuration):
    """Start a broker and an endpoint, and yield the service's `Endpoint` once it is online.

    The workers get a scratch `HOME` and `FLOX_STATE_DIR`.
    """
    if "address: 127.0.0.1" not in (configuration / "user_config_template.yaml.j2").read_text():
        raise ValueError("The template must say `address: 127.0.0.1`, or Parsl leaves loopback")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="endpoint-")))
        variables = {
            **service.environment(),
            "HOME": str(home),
            "TMPDIR": str(home),
            "GLOBUS_COMPUTE_USER_DIR": str(configuration.parent),
            "FLOX_STATE_DIR": str(home / "state"),
            "PYTHONPATH": str(hide_modules(home / "hidden", "boto3", "kubernetes")),
        }

        broker_url = stack.enter_context(run_broker())
        identity = variables["GLOBUS_COMPUTE_CLIENT_ID"]
        queues = stack.enter_context(closing(Queues(broker_url, identity)))
        endpoint = service.add_endpoint(queues, registration=queues.registration)
        (home / "start.py").write_text(AS_A_PLAIN_USER)
        start = [sys.executable, home / "start.py", "start", configuration.name]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        program = Program(
            [*start, "--endpoint-uuid", endpoint.id, "--log-to-console"],
            environment={"PATH": path, **variables},
            log=home / "console.log",
        )
        stack.callback(program.stop)
        program.wait_until(queues.heard_from_endpoint.is_set)
        yield endpoint

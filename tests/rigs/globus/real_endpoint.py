"""The real `globus-compute-endpoint start`, on a configuration folder as it is."""

import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.rigs.globus.processes import Program
from tests.rigs.processes import hide_modules

# Run as root, the endpoint would drop the variables that keep it on loopback.
AS_A_PLAIN_USER = """
from globus_compute_endpoint.endpoint import utils
utils.is_privileged = lambda *_, **__: False
from globus_compute_endpoint.cli import cli_run
cli_run()
"""


@contextmanager
def taking_real_endpoints(service, broker_url):
    """Let real endpoints register with `service`, which reaches them through the broker."""
    service.broker_url = broker_url
    try:
        yield
    finally:
        service.close_queues()


def online_endpoint(service):
    """The real endpoint that has registered and sent a heartbeat, or None."""
    for endpoint in list(service.endpoints.values()):
        if (heard := getattr(endpoint.runner, "heard_from_endpoint", None)) and heard.is_set():
            return endpoint
    return None


@contextmanager
def run_real_endpoint(service, configuration, broker_url):
    """Start a single-user endpoint, and yield the service's `Endpoint` once it is online.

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

        stack.enter_context(taking_real_endpoints(service, broker_url))
        (home / "start.py").write_text(AS_A_PLAIN_USER)
        start = [sys.executable, home / "start.py", "start", configuration.name]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        program = Program(
            [*start, "--log-to-console"],
            environment={"PATH": path, **variables},
            log=home / "console.log",
        )
        stack.callback(program.stop)
        program.wait_until(lambda: online_endpoint(service))
        yield online_endpoint(service)

"""Globus Compute on loopback: the real SDK and the real endpoint code, and a stand-in between.

    with Engine(workers=2) as engine, Service() as service:
        endpoint = service.add_endpoint(engine)
        backend = flox.GlobusBackend(endpoint.id, client=service.client())

An `Engine` takes seconds to start, so share one between tests; a `Service` and its endpoints cost
nothing, so make them anew. Any number of endpoints can stand in front of one engine.

A process that builds its own SDK client needs `service.environment()` among its variables.

    service.requests                    every request so far, without its body
    Service(Limits(window=0.5))         the same 20 requests, in a shorter window
    service.fail("submit", 502, times=2)
    service.fail("submit", 500, after_accepting=True)       the SDK's retry runs the task again
    service.logins.expire()             401 until a new token is fetched, or `restore()`
    service.logins.demand_consent()     403 with authorization requirements, until `restore()`
    endpoint.authentication_policy = id     the same, until a person logs in for that policy
    service.add_endpoint(engine, owner="site")      403 for all but `service.client("site")`
    service.logins.groups[id].add(name)     may run the functions that are shared with that group
    endpoint.go_offline()               tasks queue until `resume()`; or `refuse=True`
    endpoint.wait_for_nodes()           as in a cluster's queue, until `resume()`
    endpoint.tasks_to_repeat = 1        the next task runs twice
    endpoint.tasks_to_lose = 1          the next task never resolves
    endpoint.failures = [text]          the next task fails with that traceback, unrun
    endpoint.rewrite_result = on_json(lambda result: ...)   likewise `rewrite_arguments`
    engine.kill_workers()               their tasks fail with `WorkerLost`

The full rig puts the real `globus-compute-endpoint start` and RabbitMQ in the engine's place:

    with run_broker() as url, run_real_endpoint(service, configuration_folder, url) as endpoint:
        ...

`at_a_terminal` runs a command for a person who logs in when asked.

The service runs on threads of the test's process. It keeps arguments only until they are sent to a
worker and keeps results on disk, but both pass through its heap: to measure a controller's peak
memory, run that in a process of its own.

The replies are inferred from the SDK's code, so the rig proves nothing about the hosted service.
"""

from tests.rigs.globus.broker import run_broker
from tests.rigs.globus.endpoint import on_json
from tests.rigs.globus.engine import Engine
from tests.rigs.globus.limits import Limits
from tests.rigs.globus.real_endpoint import run_real_endpoint
from tests.rigs.globus.service import Service
from tests.rigs.globus.terminal import at_a_terminal

__all__ = [
    "Engine",
    "Limits",
    "Service",
    "at_a_terminal",
    "on_json",
    "run_broker",
    "run_real_endpoint",
]

"""A stand-in for the Globus Compute web service."""

import json
import re
import tempfile
import threading
import uuid
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from globus_compute_sdk import Client
from globus_compute_sdk.serialize import ComputeSerializer, PureSourceTextInspect
from globus_sdk import AccessTokenAuthorizer

from tests.rigs.globus.endpoint import Endpoint
from tests.rigs.globus.limits import Limits, RateLimit
from tests.rigs.globus.logins import Logins
from tests.rigs.globus.queues import Queues
from tests.rigs.globus.server import ApiError, Server
from tests.rigs.globus.tasks import Task, TaskTable

# Each name is a method of `Service`, and what `fail` and the log call the route.
ROUTES = {
    "version": "GET /v2/version",
    "token": "POST /v2/oauth2/token",
    "userinfo": "GET /v2/oauth2/userinfo",
    "identities": "GET /v2/api/identities",
    "openid_configuration": "GET /.well-known/openid-configuration",
    "public_keys": "GET /jwk.json",
    "register_function": "POST /v3/functions",
    "submit": "POST /v3/endpoints/([^/]+)/submit",
    "batch_status": "POST /v2/batch_status",
    "task": "GET /v2/tasks/([^/]+)",
    "endpoint_status": "GET /v2/endpoints/([^/]+)/status",
    "allowed_functions": "GET /v3/endpoints/([^/]+)/allowed_functions",
    "register_endpoint": "(?:POST|PUT) /v3/endpoints/?([^/]+)?",
}
ROUTES_WITHOUT_LIMIT = {
    *("version", "token", "userinfo", "identities", "openid_configuration", "public_keys")
}


class Function(NamedTuple):
    code: str
    owner: str
    group: str | None
    public: bool


@dataclass(kw_only=True)
class LoggedRequest:
    time: float  # on the monotonic clock
    method: str
    route: str
    request_bytes: int
    reply_bytes: int = 0
    status: int = 200
    endpoint: str | None = None
    tasks: int = 0  # submitted or asked about
    injected: bool = False  # the status is one that the test asked for


class Service:
    """Serves on a free loopback port, or on `port`: the SDK's "local" environment is 5000."""

    def __init__(self, limits=None, *, port=0):
        self.limits = limits or Limits()
        self.logins = Logins()
        self.tasks = TaskTable(self.limits)
        self.requests = []
        self.functions = {}
        self.endpoints = {}
        #: A RabbitMQ's URL, which real endpoints get when they register.
        self.broker_url = None
        self._queues = []
        self._faults = defaultdict(deque)
        self._rate_limit = RateLimit(self.limits)
        self._lock = threading.Lock()
        self._client_id = str(uuid.uuid4())
        self.logins.link("user", self._client_id)
        self._task_endpoints = {}
        self._token_folder = tempfile.TemporaryDirectory(prefix="globus-tokens-")
        self._server = Server(self._respond, port)
        self.url = self._server.url

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._server.close()
        self.close_queues()
        self.tasks.close()
        self._token_folder.cleanup()

    def add_endpoint(self, runner, *, allowed_functions=None, owner="user"):
        """Put a new endpoint id in front of `runner`. It takes tasks only from `owner`."""
        endpoint = Endpoint(runner, self.tasks, owner, allowed_functions=allowed_functions)
        self.endpoints[endpoint.id] = endpoint
        return endpoint

    def close_queues(self):
        while self._queues:
            self._queues.pop().close()

    def client(self, identity="user"):
        """An SDK client that talks to this service. Those of one identity share a rate limit."""
        authorizer = AccessTokenAuthorizer(self.logins.issue_token(identity))
        client = Client(environment="local", authorizer=authorizer, do_version_check=False)
        client.web_service_address = self.url
        client._compute_web_client.v2.base_url = self.url
        client._compute_web_client.v3.base_url = self.url
        return client

    def environment(self, *, unattended=True):
        """Variables with which a plain `Client()` logs in here.

        If `unattended`, it has client credentials, which are linked to the identity "user".

        The SDK's "local" address is fixed, so the service poses as the HTTP proxy to it. As the
        HTTPS proxy it refuses everything, which keeps a mistake from reaching the hosted service.
        """
        proxies = {"http_proxy": self.url, "https_proxy": self.url, "no_proxy": "127.0.0.1"}
        credentials = {
            "GLOBUS_COMPUTE_CLIENT_ID": self._client_id,
            "GLOBUS_COMPUTE_CLIENT_SECRET": "made-up",
        }
        return {
            "GLOBUS_SDK_ENVIRONMENT": "local",
            "GLOBUS_SDK_SERVICE_URL_AUTH": self.url,
            **(credentials if unattended else {}),
            "GLOBUS_COMPUTE_USER_DIR": self._token_folder.name,
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
        }

    def fail(self, route, status, *, times=1, after_accepting=False, endpoint=None):
        """Answer the next requests to `route` with `status`, before or after acting on them.

        With `endpoint`, only those that name that id.
        """
        if route not in ROUTES:
            raise ValueError(f"{route!r} is not one of {', '.join(ROUTES)}")
        self._faults[route, endpoint].extend([(status, after_accepting)] * times)

    def requests_to(self, route):
        return [request for request in self.requests if request.route == route]

    def _respond(self, request):
        route, ids = _find_route(request)
        entry = LoggedRequest(
            time=request.time, method=request.method, route=route, request_bytes=len(request.body)
        )
        if ids and route != "task":
            entry.endpoint = ids[0]
        try:
            reply = self._handle(route, request, entry, ids)
        except ApiError as error:
            entry.status, reply = error.status, error.body
        body = json.dumps(reply).encode()
        entry.reply_bytes = len(body)
        self.requests.append(entry)
        return entry.status, body

    def _handle(self, route, request, entry, ids):
        if route not in ROUTES:
            raise ApiError(404, "NOT_FOUND", f"The stand-in has no route {route}")
        with self._lock:
            if route not in ROUTES_WITHOUT_LIMIT:
                self._rate_limit.admit(self.logins.identify(request), request.time)
            faults = self._faults[route, entry.endpoint] or self._faults[route, None]
            fault = faults.popleft() if faults else None
        handler = getattr(self, f"_{route}")
        if fault is None:
            return handler(request, entry, *ids)
        status, after_accepting = fault
        entry.injected = True
        if after_accepting:
            handler(request, entry, *ids)
        raise ApiError(status, "INJECTED_FAULT", f"The test asked for a {status}")

    def _version(self, request, entry):
        return {"api": "stand-in", "min_sdk_version": "4.0.0", "min_ep_version": "4.0.0"}

    def _token(self, request, entry):
        return self.logins.grant(request)

    def _userinfo(self, request, entry):
        return self.logins.describe_user(request)

    def _identities(self, request, entry):
        return {"identities": self.logins.describe_user(request)["identity_set"][:1]}

    def _openid_configuration(self, request, entry):
        keys = f"{self.url}/jwk.json"
        return {"jwks_uri": keys, "id_token_signing_alg_values_supported": ["RS512"]}

    def _public_keys(self, request, entry):
        return self.logins.public_keys()

    def _register_function(self, request, entry):
        function = request.json()
        code = function["function_code"]
        if not function["serialized"]:
            source = f"{PureSourceTextInspect.identifier}{function['function_name']}:{code}"
            code = ComputeSerializer.pack_buffers([source])
        function_id = str(uuid.uuid4())
        self.functions[function_id] = Function(
            code, self.logins.identify(request), function.get("group"), "public" in function
        )
        return {"function_uuid": function_id}

    def _submit(self, request, entry, endpoint_id):
        if len(request.body) > self.limits.submit_bytes:
            reason = f"{len(request.body)} bytes is over the limit of {self.limits.submit_bytes}"
            raise ApiError(413, "TASK_PAYLOAD_TOO_LARGE", reason)
        endpoint = self._endpoint(endpoint_id)
        batch, identity = request.json(), self.logins.identify(request)
        account = self.logins.account_of(identity)
        endpoint.check_admits(account)
        self.logins.check_policy(request, endpoint.authentication_policy)
        for function_id in batch["tasks"]:
            self._check_may_run(account, function_id)
            endpoint.check_accepts(function_id)
        options = batch.get("user_endpoint_config", {})
        user_endpoint = endpoint.start_user_endpoint(self.logins.identity_set(identity), options)
        task_ids = defaultdict(list)
        for function_id, calls in batch["tasks"].items():
            for arguments in calls:
                task = Task(
                    function_id=function_id,
                    code=self.functions[function_id].code,
                    arguments=arguments,
                    result_serializers=batch.get("result_serializers", []),
                    user_endpoint_config=options,
                    user_endpoint=user_endpoint,
                )
                self._task_endpoints[task.id] = endpoint
                endpoint.accept(task)
                task_ids[function_id].append(task.id)
                entry.tasks += 1
        return {
            "request_id": str(uuid.uuid4()),
            "task_group_id": batch.get("task_group_id") or str(uuid.uuid4()),
            "endpoint_id": endpoint_id,
            "tasks": task_ids,
        }

    def _check_may_run(self, account, function_id):
        if (function := self.functions.get(function_id)) is None:
            raise ApiError(404, "FUNCTION_NOT_FOUND", f"Function {function_id} not found")
        allowed = {function.owner, *self.logins.groups.get(function.group, ())}
        if not function.public and allowed.isdisjoint(account):
            reason = f"Unauthorized access to function {function_id}"
            raise ApiError(403, "FUNCTION_ACCESS_FORBIDDEN", reason)

    def _batch_status(self, request, entry):
        task_ids = request.json()["task_ids"]
        entry.tasks = len(task_ids)
        for endpoint in filter(None, map(self._task_endpoints.get, task_ids)):
            self.logins.check_policy(request, endpoint.authentication_policy)
        unknown = {"status": "failed", "reason": "Unknown task id"}
        results = {id_: self.tasks.report(id_) or {"task_id": id_, **unknown} for id_ in task_ids}
        return {"response": "batch", "results": results}

    def _task(self, request, entry, task_id):
        entry.tasks = 1
        if report := self.tasks.report(task_id):
            return report
        raise ApiError(404, "TASK_NOT_FOUND", f"Task {task_id} not found")

    def _endpoint_status(self, request, entry, endpoint_id):
        online = self._endpoint(endpoint_id).online
        return {"status": "online" if online else "offline", "details": {}}

    def _allowed_functions(self, request, entry, endpoint_id):
        allowed = self._endpoint(endpoint_id).allowed_functions
        restricted = allowed is not None
        return {"endpoint_id": endpoint_id, "restricted": restricted, "functions": allowed or []}

    def _register_endpoint(self, request, entry, endpoint_id):
        identity, registration = self.logins.identify(request), request.json()
        if endpoint_id is None:
            self._queues.append(Queues(self.broker_url))
            endpoint_id = self.add_endpoint(self._queues[-1], owner=identity).id
        endpoint = self._endpoint(endpoint_id)
        if endpoint.owner not in self.logins.account_of(identity):
            raise endpoint.access_forbidden()
        endpoint.allowed_functions = registration.get("allowed_functions")
        endpoint.authentication_policy = registration.get("authentication_policy")
        endpoint.multi_user = bool(registration.get("multi_user"))
        return {"endpoint_id": endpoint_id, **endpoint.runner.registration}

    def _endpoint(self, endpoint_id):
        if endpoint_id not in self.endpoints:
            raise ApiError(404, "ENDPOINT_NOT_FOUND", f"Endpoint {endpoint_id} not found")
        return self.endpoints[endpoint_id]


def _find_route(request):
    line = f"{request.method} {request.path}"
    for route, pattern in ROUTES.items():
        if match := re.fullmatch(pattern, line):
            return route, match.groups()
    return line, ()

"""The four requests that flox makes of the Globus Compute service. Each is exactly one request.

The SDK's `Client` is used only to log in. Its own methods retry silently, which would break the
rate limit; prompt for a login in any thread; unpickle results; and keep every result for ever.
"""

from __future__ import annotations

import json
import platform
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import globus_compute_sdk
from globus_compute_sdk.sdk.batch import Batch, create_user_runtime
from globus_compute_sdk.sdk.client import FunctionRegistrationData, FunctionRegistrationMetadata
from globus_compute_sdk.serialize import ComputeSerializer, JSONData
from globus_sdk import AuthAPIError, ComputeClientV2, ComputeClientV3, GlobusAPIError, NetworkError
from globus_sdk.gare import to_gare
from globus_sdk.transport import RetryConfig

from flox.backends.globus import limits
from flox.backends.globus.calls import Address
from flox.backends.globus.service import advice, function
from flox.backends.globus.service.demands import SERVICE
from flox.backends.globus.service.errors import LOGIN_TRIES, TRIES, LoginDemandError, RequestError
from flox.backends.globus.service.login import Login
from flox.core.version import __version__

_LONGEST_PAUSE = 60.0


class Account:
    """What is kept of one login from one connection to the next."""

    #: The id of the function that this process registered, once it has.
    function_id: str | None = None


class ServiceAPI:
    """The service's web API. Raises `RequestError`. One thread may submit while another polls."""

    def __init__(self, client: globus_compute_sdk.Client | None, account: Account) -> None:
        self.login = Login(client)
        self.url, self.account = self.login.url, account
        shared: dict[str, Any] = {
            "base_url": self.url,
            "authorizer": self.login,
            "app_name": f"flox/{__version__}",
        }
        self._v2 = ComputeClientV2(**shared, retry_config=RetryConfig(max_retries=0))
        self._v3 = ComputeClientV3(**shared, retry_config=RetryConfig(max_retries=0))
        self._serializer = ComputeSerializer(strategy_data=JSONData())  # type: ignore[no-untyped-call]
        self._runtime = create_user_runtime()
        self._has_answered = False

    def register(self, *, group: str | None = None, public: bool = False) -> str:
        registration = FunctionRegistrationData(
            function_name=function.NAME,
            function_code=function.SOURCE,
            description="Hands a task to the flox that is installed at the endpoint",
            metadata=FunctionRegistrationMetadata(
                platform.python_version(), globus_compute_sdk.__version__
            ),
            serialized=False,
            group=group,
            public=public,
        )
        body = registration.to_dict()  # type: ignore[no-untyped-call]
        with self._translating_errors(SERVICE):
            self.account.function_id = str(self._v3.register_function(body)["function_uuid"])
        return self.account.function_id

    def submit(
        self, address: Address, function_id: str, arguments: Iterable[dict[str, Any]]
    ) -> list[str]:
        """The ids of the new tasks, in the order of their arguments."""
        batch = Batch(
            task_group_id=None,
            user_endpoint_config=json.loads(address.user_config_json),
            serializer=self._serializer,
            user_runtime=self._runtime,
            result_serializers=[f"{JSONData.__module__}.{JSONData.__name__}"],
        )
        for argument in arguments:
            batch.add(function_id, (argument,))
        with self._translating_errors(address.endpoint_id):
            (ids,) = self._v3.submit(address.endpoint_id, batch.prepare())["tasks"].values()
        self.login.demands.forget(address.endpoint_id)
        if len(ids) != len(batch):
            raise RequestError(f"the Globus service took {len(ids)} of {len(batch)} tasks")
        return list(map(str, ids))

    def reports(self, task_ids: list[str], endpoint_id: str | None) -> dict[str, dict[str, Any]]:
        """The report of each task that the service lists, without the fields that are null.

        `endpoint_id` is given if all the tasks are at that endpoint.
        """
        with self._translating_errors(endpoint_id):
            listed = self._v2.get_task_batch(task_ids)["results"]
        return {
            task_id: {field: value for field, value in report.items() if value is not None}
            for task_id, report in listed.items()
            if isinstance(report, dict)
        }

    def is_offline(self, endpoint_id: str) -> bool:
        with self._translating_errors(None):
            return bool(self._v2.get_endpoint_status(endpoint_id)["status"] == "offline")

    def close(self) -> None:
        self._v2.close()
        self._v3.close()

    @contextmanager
    def _translating_errors(self, subject: str | None) -> Iterator[None]:
        """Raise `RequestError`. A demand for a new login is recorded as that of `subject`."""
        try:
            yield
        except NetworkError as error:
            cause = type(error.underlying_exception).__name__
            # A network that worked in this run is likely to come back, as when a laptop wakes.
            tries = limits.LONGEST_OUTAGE if self._has_answered else TRIES
            raise RequestError(
                f"the Globus service cannot be reached ({cause})", tries=tries
            ) from None
        except GlobusAPIError as error:
            raise self._request_error(error, subject) from None
        self._has_answered = True

    def _request_error(self, error: GlobusAPIError, subject: str | None) -> RequestError:
        status = error.http_status
        body = error.raw_json if isinstance(error.raw_json, dict) else {}
        message = str(body.get("reason") or error.message or error.http_reason)[:500]
        said = f"{status} {error.code or ''}".strip() + f": {message}"
        if status == 429:
            asked = error.headers.get("Retry-After", "")
            pause = min(float(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0.0
            reason = f"the Globus service has too many requests from this identity ({said})"
            return RequestError(reason, tries=TRIES, pause=pause)
        if status >= 500 or status == 408 or error.code == "RESOURCE_CONFLICT":
            return RequestError(f"the Globus service is failing ({said})", tries=TRIES)
        requirements = to_gare(error)
        if needs_login := requirements or isinstance(error, AuthAPIError):
            self.login.reload()
        if needs_login or status == 401:
            # A 401 makes the authorizer drop its token, so the next try may have a good one.
            reason = f"{advice.LOG_IN_AGAIN} ({said})"
            if not requirements:
                return RequestError(reason, tries=LOGIN_TRIES, of_login=True)
            if subject:
                self.login.demands.record(subject, requirements)
            return LoginDemandError(reason, can_be_met=self.login.is_a_persons)
        known = advice.for_refusal(error.code or "", message)
        return RequestError(f"{known or 'the Globus service refused'} ({said})")


def register_function(*, group: str | None = None, public: bool = False) -> str:
    """Log in and register the function, outside any run."""
    with closing(ServiceAPI(None, Account())) as service:
        service.login.meet_demands()
        try:
            return service.register(group=group, public=public)
        except LoginDemandError:
            service.login.meet_demands()
            return service.register(group=group, public=public)

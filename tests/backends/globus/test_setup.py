"""Arguments, the record of them, and logging in."""

import json
import threading
import uuid
from types import SimpleNamespace

import pytest
from globus_compute_sdk import Client
from globus_sdk import AccessTokenAuthorizer, UserApp

from flox.backends.globus.backend import GlobusBackend
from flox.core.errors import FloxError, SettingsError
from tests.backends.globus.federating import statuses

ID = "4b116d3c-0000-4000-8000-000000000000"
NO_CREDENTIALS = {"GLOBUS_COMPUTE_CLIENT_ID": None, "GLOBUS_COMPUTE_CLIENT_SECRET": None}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"endpoint_id": "my-pi"}, "endpoint_id must be a UUID"),
        ({"function_id": 7}, "function_id must be a UUID"),
        ({"user_endpoint_config": "workers=2"}, "must be a dict"),
        ({"user_endpoint_config": {"workers": {2}}}, "only JSON values"),
        ({"store": "bucket/folder"}, "store must be a URL"),
        ({"store": 5}, "store must be a URL"),
        ({"client": "me"}, r"client must be a globus_compute_sdk\.Client"),
    ],
)
def test_a_wrong_argument_is_named(arguments, complaint):
    with pytest.raises(SettingsError, match=complaint):
        GlobusBackend(**{"endpoint_id": ID, **arguments})


def test_the_description_holds_no_secret():
    backend = GlobusBackend(
        uuid.UUID(ID),
        store="sftp://me:hunter2@host/folder?token=hunter2",
        user_endpoint_config={"worker_init": "export TOKEN=hunter2"},
    )
    assert json.loads(json.dumps(backend.describe())) == {
        "type": "GlobusBackend",
        "endpoint_id": ID,
        "function_id": None,
        "user_endpoint_config": ["worker_init"],
        "store": "sftp://host/folder",
    }


def test_building_a_backend_loads_no_sdk_and_asks_nobody(globus, service):
    script = f"""
with GlobusBackend("{ID}", store="s3://bucket") as backend:
    backend.describe()
print([name for name in sys.modules if name.startswith(("globus", "fsspec", "requests"))])
"""
    assert globus.run_script(script).strip() == "[]"
    assert service.requests == []


def test_with_nobody_to_ask_a_login_is_an_error_and_not_a_hang(globus, service):
    script = f"""
endpoints = [flox.Endpoint("pi", backend=GlobusBackend("{ID}"))]
print(flox.Controller(endpoints, flox.trainers.DeltaTrainer()).check().rows[0]["problem"])
"""
    output = globus.run_script(script, environment=NO_CREDENTIALS)
    assert "no terminal or notebook" in output and "GLOBUS_COMPUTE_CLIENT_SECRET" in output
    assert service.requests == []


@pytest.fixture
def rig_environment(service, monkeypatch):
    for name, value in service.environment().items():
        monkeypatch.setenv(name, value)


def test_client_credentials_renew_an_expired_token(rig_environment, globus, service, endpoint):
    globus.client = Client(do_version_check=False)
    run = globus.controller({"a": endpoint}).run(2, callbacks=[lambda _: service.logins.expire()])
    assert statuses(run, "a") == ["ok", "ok"]
    assert 401 in {request.status for request in service.requests}


def test_a_person_is_asked_only_by_the_thread_that_runs(
    rig_environment, globus, service, endpoint, monkeypatch
):
    for name in NO_CREDENTIALS:
        monkeypatch.delenv(name)
    logins = []

    def log_in(app, auth_params=None):
        logins.append((threading.current_thread(), auth_params and auth_params.prompt))
        service.logins.restore()
        authorizer = AccessTokenAuthorizer(service.logins.issue_token("user"))
        app.get_authorizer = lambda resource_server: authorizer

    monkeypatch.setattr(UserApp, "_run_login_flow", log_in)
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True))
    globus.client = Client(do_version_check=False)
    controller = globus.controller({"a": endpoint})

    with pytest.raises(FloxError, match="Run again to log in"):
        controller.run(2, callbacks=[lambda _: service.logins.demand_consent()])
    assert len(logins) == 1
    assert statuses(controller.run(2), "a") == ["ok", "ok"]
    assert logins == [(threading.current_thread(), None), (threading.current_thread(), "login")]


def test_register_prints_an_id_that_a_site_can_allow(globus, service, endpoint):
    script = "from flox.cli.endpoint import endpoint; endpoint(['register'])"
    function_id = globus.run_script(script).strip()
    endpoint.allowed_functions = [function_id]

    backend = globus.backend(endpoint, function_id=function_id)
    assert statuses(globus.controller({"a": backend}).run(1), "a") == ["ok"]
    assert list(service.functions) == [function_id]

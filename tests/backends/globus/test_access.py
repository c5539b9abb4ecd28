"""Who may run a function and use an endpoint, and what the others are told."""

import uuid

import pytest
from click.testing import CliRunner

import flox
from flox.cli.endpoint import endpoint as endpoint_commands
from tests.backends.globus.federating import statuses

GROUP = str(uuid.uuid4())


@pytest.fixture
def register(service, monkeypatch):
    for name, value in service.environment().items():
        monkeypatch.setenv(name, value)
    return lambda *options: CliRunner().invoke(endpoint_commands, ["register", *options])


@pytest.mark.parametrize(
    ("options", "admitted"),
    [([], {"user"}), (["--group", GROUP], {"user", "member"}), (["--public"], None)],
)
def test_a_function_runs_for_those_it_is_shared_with(
    globus, service, engine, register, options, admitted
):
    service.logins.groups[GROUP].add("member")
    function_id = register(*options).stdout.strip()
    for name in ("user", "member", "stranger"):
        globus.client = service.client(name)
        backend = globus.backend(service.add_endpoint(engine, owner=name), function_id=function_id)
        controller = globus.controller({"a": backend}, folder=name)
        if admitted is None or name in admitted:
            assert statuses(controller.run(1), "a") == ["ok"]
        else:
            with pytest.raises(flox.FloxError, match=r"not shared with you.*register --public"):
                controller.run(1)


@pytest.mark.parametrize("options", [["--group", "radiology"], ["--public", "--group", GROUP]])
def test_a_mistake_in_sharing_registers_nothing(service, register, options):
    assert register(*options).exit_code == 2
    assert service.functions == {}


def test_the_endpoint_of_another_owner_says_what_its_site_must_do(globus, service, engine):
    with pytest.raises(flox.FloxError, match=r"only from its owner.*locked-down --coordinator"):
        globus.controller({"a": service.add_endpoint(engine, owner="site")}).run(1)


def test_an_endpoint_that_refuses_only_after_the_submit_says_so_too(globus, endpoint):
    endpoint.failures = ["Identity failed to map to a local user name.\n  Globus username: x"] * 2
    with pytest.raises(flox.FloxError, match="does not admit your Globus identity"):
        globus.controller({"a": endpoint}).run(1)

"""The shipped Globus Compute configurations, read by the endpoint package's own code."""

import json
import os
import pwd
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import jinja2
import jsonschema
import pytest
import yaml
from click.testing import CliRunner
from globus_compute_endpoint.endpoint.config import CoreEndpointConfig
from globus_compute_endpoint.endpoint.config import utils as loader
from globus_compute_endpoint.endpoint.identity_mapper import (
    MappedPosixIdentity,
    PosixIdentityMapper,
)

from flox.cli.endpoint import endpoint
from flox.cli.endpoint_setup.admission import identity_mapping

CONFIGURATIONS = Path(__file__).parents[2] / "endpoints" / "globus"
PYTHON_BIN = "/opt/flox env/bin"
PROVIDERS = {
    "workstation": "LocalProvider",
    "locked-down": "LocalProvider",
    "raspberry-pi": "LocalProvider",
    "slurm-cpu": "SlurmProvider",
    "slurm-gpu": "SlurmProvider",
    "pbs": "PBSProProvider",
    "kubernetes": "KubernetesProvider",
}
LOCKED_DOWN = {
    "locked-down": "LocalProvider",
    "locked-down-slurm": "SlurmProvider",
    "locked-down-slurm-gpu": "SlurmProvider",
    "locked-down-pbs": "PBSProProvider",
}
ADDRESS_SETTING = re.compile(r"^  address:.*(\n    .*)*", re.MULTILINE)
BATCH_KINDS = ["slurm-cpu", "slurm-gpu", "pbs"]


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    """Two providers look for their cluster as soon as they are built."""
    monkeypatch.setattr("kubernetes.config.load_kube_config", lambda: None)
    monkeypatch.setattr("parsl.providers.SlurmProvider.execute_wait", lambda *_: (1, "", ""))


@pytest.fixture
def render(monkeypatch):
    """The YAML that an endpoint of some kind derives from a `user_endpoint_config`."""

    def render(kind, *, python_bin=PYTHON_BIN, variables=None, identity=None, **options):
        folder = CONFIGURATIONS / kind

        def read(name):
            return (folder / name).read_text().replace("@PYTHON_BIN@", python_bin)

        written = yaml.safe_load(read("user_environment.yaml")) or {}
        for name, value in (written | (variables or {})).items():
            monkeypatch.setenv(name, str(value))
            if value is None:
                monkeypatch.delenv(name)
        return loader.render_config_user_template(
            loader.get_config(folder),
            read("user_config_template.yaml.j2"),
            folder / "user_config_template.yaml.j2",
            MappedPosixIdentity(
                local_user_record=pwd.getpwuid(os.getuid()),
                globus_identity_candidates=[],
                matched_identity=identity,
            ),
            loader.load_user_config_schema(folder / "user_config_schema.json"),
            options,
        )

    return render


@pytest.fixture
def load(render):
    def load(kind, **options):
        text = ADDRESS_SETTING.sub("  address: 127.0.0.1", render(kind, **options))
        # With any other address, building the engine would make Parsl look this machine up.
        assert yaml.safe_load(text)["engine"]["address"] == "127.0.0.1"
        return loader.load_config_yaml(text)

    return load


def after_worker_init(provider, variable):
    script = f'{provider.worker_init}\nprintf %s "${variable}"'
    return subprocess.check_output(["/bin/bash", "-c", script], env={"PATH": "/bin"}, text=True)


def test_every_shipped_kind_is_tested():
    assert set(PROVIDERS) == {path.name for path in CONFIGURATIONS.iterdir() if path.is_dir()}


@pytest.mark.parametrize("kind", PROVIDERS)
def test_it_loads_with_no_options(load, kind):
    engine = load(kind).engine

    assert isinstance(loader.get_config(CONFIGURATIONS / kind), CoreEndpointConfig)
    assert type(engine.provider).__name__ == PROVIDERS[kind]
    assert (engine.provider.max_blocks, engine.provider.nodes_per_block) == (1, 1)
    assert engine.encrypted


@pytest.mark.parametrize("kind", PROVIDERS)
def test_it_gives_parsl_an_address_that_needs_no_outside_host(render, kind):
    assert yaml.safe_load(render(kind))["engine"]["address"] in (
        "127.0.0.1",
        {"type": "address_by_hostname"},
        {"type": "address_by_interface", "ifname": "eth0"},
    )


@pytest.mark.parametrize("kind", PROVIDERS)
def test_it_keeps_its_block_for_half_an_hour_between_rounds(load, kind):
    config = load(kind)
    engine = config.engine

    assert engine.provider.min_blocks == 1 or engine._job_status_kwargs["max_idletime"] == 1800
    assert config.idle_heartbeats_soft * config.heartbeat_period > 1800


@pytest.mark.parametrize("kind", PROVIDERS)
def test_it_keeps_a_task_that_queues_or_runs_for_a_year(load, kind):
    config = load(kind)
    assert config.idle_heartbeats_hard * config.heartbeat_period >= 365 * 86_400


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_misspelt_option_is_refused(render, kind):
    with pytest.raises(jsonschema.ValidationError, match="'wrokers' was unexpected"):
        render(kind, wrokers=2)


@pytest.mark.parametrize(("kind", "workers"), [("workstation", 2), ("raspberry-pi", 1)])
def test_one_machine_runs_its_workers_in_the_python_that_holds_flox(load, kind, workers):
    engine = load(kind).engine

    assert os.environ["PATH"].startswith(f"{PYTHON_BIN}:")
    assert engine.provider.worker_init == ""
    assert engine.max_workers_per_node == workers
    assert load(kind, workers=3).engine.max_workers_per_node == 3


@pytest.mark.parametrize("kind", ["workstation", "raspberry-pi", "kubernetes"])
def test_a_copy_made_by_hand_says_what_to_edit(render, kind):
    with pytest.raises(jinja2.UndefinedError, match="edit_PATH_in_user_environment_yaml"):
        render(kind, python_bin="@PYTHON_BIN@")


@pytest.mark.parametrize("kind", BATCH_KINDS)
def test_a_job_runs_worker_init_and_then_puts_the_python_that_holds_flox_first(load, kind):
    provider = load(kind, worker_init='# a "module"\nPATH="/module:$PATH"').engine.provider

    assert after_worker_init(provider, "PATH") == f"{PYTHON_BIN}:/module:/bin"
    assert after_worker_init(load(kind).engine.provider, "PATH") == f"{PYTHON_BIN}:/bin"


@pytest.mark.parametrize("kind", BATCH_KINDS)
def test_a_job_takes_the_users_account_and_times(load, kind):
    engine = load(kind, account="ml-42", walltime="1:00:00", idle_minutes=90).engine

    assert (engine.provider.account, engine.provider.walltime) == ("ml-42", "1:00:00")
    assert engine._job_status_kwargs["max_idletime"] == 5400
    assert load(kind).engine.provider.account is None


@pytest.mark.parametrize("kind", BATCH_KINDS)
def test_an_account_is_one_word_because_it_lands_in_a_script(render, kind):
    with pytest.raises(jsonschema.ValidationError, match="does not match"):
        render(kind, account="two words")


def test_slurm_asks_for_part_of_a_node(load):
    provider = load("slurm-cpu", partition="short", cores=16, memory_gb=32).engine.provider

    assert provider.scheduler_options.split() == ["#SBATCH", "--partition=short"]
    assert (provider.cores_per_node, provider.mem_per_node) == (16, 32)


def test_each_slurm_worker_has_a_gpu_of_its_own(load):
    engine = load("slurm-gpu", gpus=4).engine

    assert "#SBATCH --gpus-per-node=4" in engine.provider.scheduler_options
    assert engine.executor.available_accelerators == ["0", "1", "2", "3"]
    assert engine.executor.workers_per_node == 4


def test_pbs_passes_the_state_folder_to_its_job(load, monkeypatch):
    monkeypatch.setenv("FLOX_STATE_DIR", "/scratch/flox")

    provider = load("pbs", queue="debug", select_options="ngpus=1").engine.provider

    directive, flag, names = provider.scheduler_options.split()
    assert (directive, flag) == ("#PBS", "-v")
    assert {"PATH", "FLOX_STATE_DIR"} <= set(names.split(","))
    assert (provider.queue, provider.select_options) == ("debug", "ngpus=1")


@pytest.mark.parametrize("policy", [None, "", "None", "/home/me/lax_policy.yaml"])
def test_locked_down_starts_no_worker_without_its_own_policy(render, policy):
    with pytest.raises(jinja2.UndefinedError, match="user_environment_yaml_with_FLOX_SITE_POLICY"):
        render("locked-down", variables={"FLOX_SITE_POLICY": policy})


@pytest.mark.parametrize("config", ["display_name: ward", "allowed_functions:"])
def test_locked_down_starts_no_worker_that_would_run_any_function(render, tmp_path, config):
    folder = shutil.copytree(CONFIGURATIONS / "locked-down", tmp_path / "ward")
    (folder / "config.yaml").write_text(config)
    with pytest.raises(jinja2.UndefinedError, match="allowed_functions_in_config_yaml"):
        render(folder)


@pytest.fixture
def init(tmp_path):
    def init(kind, *options):
        arguments = ["init", kind, "--output-dir", str(tmp_path / "it's here"), *options]
        assert CliRunner().invoke(endpoint, arguments, catch_exceptions=False).exit_code == 0
        return tmp_path / "it's here" / "flox"

    return init


@pytest.mark.parametrize("kind", LOCKED_DOWN)
def test_locked_down_workers_get_their_policy_even_if_a_scheduler_drops_variables(load, init, kind):
    folder, requester = init(kind), str(uuid.uuid4())
    config = load(folder, identity=requester)
    provider = config.engine.provider

    assert type(provider).__name__ == LOCKED_DOWN[kind]
    assert config.idle_heartbeats_hard == load("workstation").idle_heartbeats_hard
    assert {each.__name__ for each in config.engine.serde.allowed_deserializer_types} == {
        "JSONData",
        "PureSourceTextInspect",
    }
    variables = after_worker_init(provider, "FLOX_SITE_POLICY\n$FLOX_REQUESTER\n$PYTHONPATH")
    policy, who, startup = variables.splitlines()
    assert (policy, who) == (str(folder / "site_policy.yaml"), requester)
    assert Path(startup, "sitecustomize.py").exists()
    assert "FLOX_REQUESTER" not in load(folder).engine.provider.worker_init


@pytest.mark.parametrize("kind", list(LOCKED_DOWN)[1:])
def test_only_the_site_chooses_a_locked_down_job(load, render, init, kind):
    options = ["account=ml-42", "walltime=1:00:00", "idle_minutes=2", "worker_init=A='<\"b\">'"]
    folder = init(kind, *(f"--job={option}" for option in options))
    engine = load(folder).engine

    assert (engine.provider.account, engine.provider.walltime) == ("ml-42", "1:00:00")
    assert engine._job_status_kwargs["max_idletime"] == 120
    assert after_worker_init(engine.provider, "A") == '<"b">'
    with pytest.raises(jsonschema.ValidationError, match="'worker_init' was unexpected"):
        render(folder, worker_init="reboot")
    (folder / "user_config_schema.json").unlink()
    schemas = (json.loads(f.read_text()) for f in CONFIGURATIONS.glob("*/user_config_schema.json"))
    names = {"job", "exports", *(name for schema in schemas for name in schema["properties"])}
    assert render(folder, **dict.fromkeys(names, "reboot")) == render(folder)


def test_a_locked_down_job_finds_the_scheduler(init, tmp_path, monkeypatch):
    (tmp_path / "qsub").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PBS_CONF_FILE", "/opt/pbs.conf")
    variables = yaml.safe_load((init("locked-down-pbs") / "user_environment.yaml").read_text())
    assert variables["PATH"].endswith(f":{tmp_path}")
    assert variables["PBS_CONF_FILE"] == "/opt/pbs.conf"


def test_the_mapping_admits_exactly_the_named_identities(tmp_path):
    def admitted(*usernames, identity_id=None):
        identities = [
            {"id": identity_id or name, "username": name, "email": named, "status": "used"}
            for name in usernames
        ]
        return [found for found in mapper.map_identities(identities)[0] if found]

    named, named_id = "a.da+x@uni.example", str(uuid.uuid4())
    (file := tmp_path / "mapping.json").write_text(
        identity_mapping([named.upper(), named_id.upper()], "flox")
    )
    mapper = PosixIdentityMapper(file, "endpoint")
    mapper.stop_watching()

    assert admitted(named) == admitted("linked@else.example", named) == [{named: ["flox"]}]
    assert admitted("renamed@uni.example", identity_id=named_id) == [{named_id: ["flox"]}]
    near = ["a-da+x@uni.example", "a.daax@uni.example", "a.da+x@uni-example"]
    for other in [*near, f"m{named}", f"{named}.org", f"{named}@else.example"]:
        assert admitted(other) == []
    assert admitted(named_id, identity_id="another") == []


def test_kubernetes_keeps_state_on_a_volume(load):
    provider = load("kubernetes", memory_gb=16, gpus=1).engine.provider

    state_dir = Path(after_worker_init(provider, "FLOX_STATE_DIR"))
    assert state_dir.is_relative_to(dict(provider.persistent_volumes)["flox"])
    assert (provider.max_mem, provider.extra_limits) == ("16Gi", {"nvidia.com/gpu": "1"})

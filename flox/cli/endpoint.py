"""`flox endpoint`: setting up a Globus Compute endpoint."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from uuid import UUID

import click
from click.core import ParameterSource

from flox.cli.endpoint_setup import admission, locked_down
from flox.cli.endpoint_setup.configuration import CONFIG, POLICY, Configuration, new_folder
from flox.core.errors import SettingsError, suggest

_FOLDER = click.Path(path_type=Path, file_okay=False)
_DEFAULT_PARENT = "~/.globus_compute"
_SITES = Path("/srv/flox")


@click.group()
def endpoint() -> None:
    """Set up a Globus Compute endpoint."""


@endpoint.command()
@click.argument("kind")
@click.option("--name", default="flox", help="The endpoint's name on this machine.")
@click.option(
    "--output-dir",
    type=_FOLDER,
    help="Gets the folder NAME.  [default: $GLOBUS_COMPUTE_USER_DIR or ~/.globus_compute]",
)
@click.option("--email", help="A contact address, which Globus demands of root.")
@click.option("--function-id", type=click.UUID, help="What `flox endpoint register` printed.")
@click.option(
    "--data",
    type=click.Path(path_type=Path, exists=True, file_okay=False),
    multiple=True,
    help="A folder that tasks may read.",
)
@click.option("--allow", multiple=True, metavar="MODULE:NAME", help="Installed code that may run.")
@click.option("--job", multiple=True, metavar="OPTION=VALUE", help="Such as account=ml-42.")
@click.option(
    "--coordinator",
    multiple=True,
    metavar="IDENTITY",
    help="Admit this Globus identity: an id or a user name. Needs root.",
)
@click.option("--user", default="flox", help="The local user who runs a coordinator's tasks.")
@click.option(
    "--site-dir",
    type=_FOLDER,
    help=f"With a coordinator, gets the policy, audit log and ledger.  [default: {_SITES}/NAME]",
)
def init(
    kind: str,
    name: str,
    output_dir: Path | None,
    email: str | None,
    function_id: UUID | None,
    data: tuple[Path, ...],
    allow: tuple[str, ...],
    job: tuple[str, ...],
    coordinator: tuple[str, ...],
    user: str,
    site_dir: Path | None,
) -> None:
    """Write an endpoint's configuration, for this Python environment.

    \b
    KIND is workstation, raspberry-pi, slurm-cpu, slurm-gpu, pbs or kubernetes,
    or one that runs only what its site's policy allows: locked-down,
    locked-down-slurm, locked-down-slurm-gpu or locked-down-pbs.

    The options from --function-id on are for the locked-down kinds. Of those, --data, --allow,
    --job and --coordinator may be repeated.
    """
    cluster = locked_down.CLUSTERS.get(kind)
    configuration = _shipped(locked_down.KIND if cluster else kind)
    _check_options(kind, name, email, bool(coordinator))
    usual = _absolute(os.environ.get("GLOBUS_COMPUTE_USER_DIR") or _DEFAULT_PARENT)
    folder = _absolute(output_dir or usual) / name
    site = _absolute(site_dir or _SITES / name) if coordinator else folder

    if cluster:
        locked_down.move_to_cluster(configuration, cluster, _shipped(cluster.workers_of), job)
    if email:
        configuration.replace(CONFIG, r"^# email: .*", f"email: {json.dumps(email)}")
    if function_id:
        locked_down.allow_function(configuration, function_id)
    if coordinator:
        configuration.texts[admission.MAPPING] = admission.identity_mapping(coordinator, user)
        configuration.texts[CONFIG] += configuration.fragment("multi_user.yaml")
        if cluster and cluster.submit_command == "qsub":
            configuration.texts[CONFIG] += configuration.fragment("multi_user_pbs.yaml")
    python_bin = Path(sys.executable).parent  # Not resolved: that would leave the venv.
    configuration.fill_in("@PYTHON_BIN@", python_bin, "Make the Python environment elsewhere")
    configuration.fill_in("@ENDPOINT_DIR@", folder, "Choose another --output-dir")
    option = "--site-dir" if coordinator else "--output-dir"
    configuration.fill_in("@SITE_DIR@", site, f"Choose another {option}")
    if data:
        locked_down.allow_data(configuration, list(map(_absolute, data)))
    if allow:
        locked_down.allow_code(configuration, allow)

    _write(configuration, folder, site, admission.LocalUser(user) if coordinator else None)
    click.echo(f"Wrote {' and '.join(dict.fromkeys(map(str, (folder, site))))}. Next:\n")
    steps = _next_steps(folder, usual, site / POLICY, user if coordinator else None, bool(email))
    for number, step in enumerate(steps, start=1):
        click.echo(f"  {number}. {step}")


@endpoint.command()
@click.option("--group", type=click.UUID, help="Let the members of this Globus group run it.")
@click.option("--public", is_flag=True, help="Let anyone run it, at endpoints that admit them.")
def register(group: UUID | None, public: bool) -> None:
    """Register flox's one function, and print its id for an endpoint's allowed_functions.

    Give the same id to GlobusBackend as function_id. Each registration makes a new one.
    Only you can run the function, unless you give --group or --public.
    """
    from flox.backends.globus.service.api import register_function

    if group and public:
        raise click.UsageError("give --group or --public, not both")
    with redirect_stdout(sys.stderr):  # A login's prompt must show inside $(...) too.
        function_id = register_function(group=str(group) if group else None, public=public)
    click.echo(function_id)


def _shipped(kind: str) -> Configuration:
    package = Path(__file__).resolve().parents[1]
    installed = package / "_endpoints" / "globus"
    shipped = installed if installed.is_dir() else package.parent / "endpoints" / "globus"
    kinds = sorted(config.parent.name for config in shipped.glob(f"*/{CONFIG}"))
    if kind not in kinds:
        nearest = suggest(kind, [*kinds, *locked_down.CLUSTERS])
        raise SettingsError(f"there is no configuration for {kind!r}. {nearest}")
    return Configuration(shipped / kind)


def _absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def _check_options(kind: str, name: str, email: str | None, has_coordinator: bool) -> None:
    def refuse(options: list[str], unless: bool, reason: str) -> None:
        for option in options:
            if is_given(option) and not unless:
                raise SettingsError(f"--{option.replace('_', '-')} {reason}")

    def is_given(option: str) -> bool:
        return click.get_current_context().get_parameter_source(option) != ParameterSource.DEFAULT

    if not re.fullmatch(r"\w[\w.-]{0,127}", name):
        raise SettingsError(f"--name may hold letters, digits, '.', '_' and '-', not {name!r}")
    if email is not None and not re.fullmatch(r"[^@\s]+@[^@\s]+", email):
        raise SettingsError(f"--email must be an address, not {email!r}")
    is_cluster = kind in locked_down.CLUSTERS
    refuse(
        ["function_id", "data", "allow", "coordinator"],
        is_cluster or kind == locked_down.KIND,
        f"is for the locked-down kinds. A {kind} endpoint runs any code that it is sent",
    )
    refuse(["job"], is_cluster, f"is for {', '.join(locked_down.CLUSTERS)}")
    refuse(["user", "site_dir"], has_coordinator, "needs --coordinator")
    refuse(["coordinator"], bool(email), "needs --email, a contact address that Globus demands")
    refuse(
        ["coordinator"],
        is_given("site_dir") or not is_cluster,
        "needs --site-dir on a cluster: a new folder that the compute nodes see too",
    )


def _write(
    configuration: Configuration, folder: Path, site: Path, user: admission.LocalUser | None
) -> None:
    """Globus keeps `folder` from other users, so the files that `user` needs go to `site`."""
    if user:
        user.check_can_work()
        for place, what in [
            (folder, "the endpoint's configuration"),
            (site, "the policy"),
            (Path(sys.prefix), "Python's packages"),
            (Path(__file__).parents[1], "flox"),
        ]:
            user.check_cannot_replace(place, what)
    with new_folder(folder, 0o700, _how_to_correct(configuration, site)):
        policy_text = configuration.texts.pop(POLICY) if user else ""
        configuration.write(folder)
        if user:
            quoted = shlex.quote(str(site))
            remedy = (
                "It may hold a study's ledger. Choose another --site-dir, or if no task has run "
                f"there, remove it with `chattr -ai {quoted}/*; rm -r {quoted}`"
            )
            with new_folder(site, admission.SITE_FOLDER_MODE, remedy):
                user.write_site_files(site, policy_text)


def _how_to_correct(configuration: Configuration, site: Path) -> str:
    """What to do in place of a second `init` under the same name."""
    if POLICY not in configuration.texts:
        return "Edit its files and restart the endpoint, or choose another --name"
    has_coordinator = admission.MAPPING in configuration.texts
    identity = f"the coordinator in {admission.MAPPING} there, or " * has_coordinator
    return (
        f"To correct it, edit {identity}the function id in {CONFIG} there, and restart the "
        f"endpoint. Data and code are listed in {site / POLICY}. For a second study, choose "
        f"another --name{', and best another --user' * has_coordinator}"
    )


def _next_steps(
    folder: Path, usual_parent: Path, policy: Path, user: str | None, has_email: bool
) -> list[str]:
    steps = []
    if find_spec("globus_compute_endpoint") is None:
        steps.append(f"{shlex.quote(sys.executable)} -m pip install globus-compute-endpoint")
    if folder.parent != usual_parent:
        steps.append(f"export GLOBUS_COMPUTE_USER_DIR={shlex.quote(str(folder.parent))}")
    for file in sorted({*folder.iterdir(), *filter(Path.exists, [policy])}):
        if "EDIT" in file.read_text(encoding="utf-8"):
            steps.append(f"Go through the lines marked EDIT in {file}")
    if hasattr(os, "geteuid") and os.geteuid() == 0 and not has_email:
        steps.append(f"As root, set `email` in {folder / CONFIG}")
    if policy.exists():
        check = ["flox", "site", "check", "--policy", str(policy)]
        steps.append(shlex.join(["runuser", "-u", user, "--", *check] if user else check))
    # Globus's service unit finds only an endpoint in the default folder. It logs in if need be.
    if user and folder.parent == _absolute(_DEFAULT_PARENT):
        steps.append(f"globus-compute-endpoint enable-on-boot {folder.name}")
        steps.append(f"systemctl enable --now globus-compute-endpoint-{folder.name}")
    else:
        steps.append("globus-compute-endpoint login")
        steps.append(
            f"globus-compute-endpoint start {folder.name} --detach    "
            "(or, to start it at every boot, see docs/globus.md in flox)"
        )
    reader = "the coordinator" if user else "GlobusBackend"
    steps.append(
        f"cat {shlex.quote(str(folder / 'endpoint.json'))}    (the id to give to {reader})"
    )
    return steps

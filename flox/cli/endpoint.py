"""`flox endpoint`: setting up a Globus Compute endpoint."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from uuid import UUID

import click

from flox.core.errors import SettingsError, suggest

#: Folders are written into YAML strings, a shell command and PATH.
_UNQUOTABLE = re.compile(r"""["\\$`:{}\n]""")


@click.group()
def endpoint() -> None:
    """Set up a Globus Compute endpoint."""


@endpoint.command()
@click.argument("kind")
@click.option("--name", default="flox", help="The endpoint's name on this machine.")
@click.option(
    "--output-dir",
    type=click.Path(path_type=Path, file_okay=False),
    help="Gets the folder NAME.  [default: $GLOBUS_COMPUTE_USER_DIR or ~/.globus_compute]",
)
def init(kind: str, name: str, output_dir: Path | None) -> None:
    """Write an endpoint's configuration, for this Python environment.

    KIND is workstation, locked-down, raspberry-pi, slurm-cpu, slurm-gpu, pbs or kubernetes.
    """
    source = _configuration(kind)
    if not re.fullmatch(r"\w[\w.-]{0,127}", name):
        raise SettingsError(f"--name may hold letters, digits, '.', '_' and '-', not {name!r}")
    usual = Path(os.environ.get("GLOBUS_COMPUTE_USER_DIR") or "~/.globus_compute").expanduser()
    parent = (output_dir or usual).expanduser().absolute()
    _write(source, parent / name)

    click.echo(f"Wrote {parent / name}. Next:\n")
    for number, step in enumerate(_next_steps(parent / name, usual), start=1):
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


def _configuration(kind: str) -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "_endpoints" / "globus"
    shipped = installed if installed.is_dir() else package.parent / "endpoints" / "globus"
    kinds = sorted(config.parent.name for config in shipped.glob("*/config.yaml"))
    if kind not in kinds:
        raise SettingsError(f"there is no configuration for {kind!r}. {suggest(kind, kinds)}")
    return shipped / kind


def _write(source: Path, folder: Path) -> None:
    python_bin = str(Path(sys.executable).parent)  # Not resolved: that would leave the venv.
    texts = {file.name: file.read_text(encoding="utf-8") for file in source.iterdir()}
    texts = _filled_in(texts, "@PYTHON_BIN@", python_bin, "Make the Python environment elsewhere")
    texts = _filled_in(texts, "@ENDPOINT_DIR@", str(folder), "Choose another --output-dir")
    if os.path.lexists(folder):
        raise SettingsError(f"{folder} exists, and is left as it is. Choose another --name")
    made = False
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700)
        made = True
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        if made:
            shutil.rmtree(folder, ignore_errors=True)
        raise SettingsError(f"cannot write {folder}: {error.strerror}") from error


def _filled_in(texts: dict[str, str], placeholder: str, path: str, remedy: str) -> dict[str, str]:
    if (odd := _UNQUOTABLE.search(path)) and any(placeholder in text for text in texts.values()):
        raise SettingsError(
            f"a configuration cannot name {path}, because of the {odd.group()!r} in it. {remedy}"
        )
    return {name: text.replace(placeholder, path) for name, text in texts.items()}


def _next_steps(folder: Path, usual_parent: Path) -> list[str]:
    steps = []
    if find_spec("globus_compute_endpoint") is None:
        steps.append(f"{shlex.quote(sys.executable)} -m pip install globus-compute-endpoint")
    if folder.parent != usual_parent.absolute():
        steps.append(f"export GLOBUS_COMPUTE_USER_DIR={shlex.quote(str(folder.parent))}")
    for file in sorted(folder.iterdir()):
        if "EDIT" in file.read_text(encoding="utf-8"):
            steps.append(f"Go through the lines marked EDIT in {file}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        steps.append(f"As root, set `email` in {folder / 'config.yaml'}")
    return [
        *steps,
        "globus-compute-endpoint login",
        f"globus-compute-endpoint start {folder.name} --detach",
        "globus-compute-endpoint list    (shows the id to give to GlobusBackend)",
    ]

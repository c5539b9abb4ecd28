"""Finding where a `ClientApp` is defined, and the `pyproject.toml` that goes with it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flox.core.config import Config, as_json
from flox.core.errors import SettingsError
from flox.trainers.flower.configs import flattened


@dataclass(frozen=True)
class FlowerProject:
    """What a `pyproject.toml` says of an app."""

    run_config: Config = field(default_factory=dict)
    #: As "module:name".
    server_app: str | None = None


def is_client_app(value: object) -> bool:
    return any(kind.__name__ == "ClientApp" for kind in type(value).__mro__)


def name_after_variable(app: Any) -> None:
    """Give the app the name of the variable that holds it, so that it travels as a function does.

    One from a module is then imported at the endpoint, and one from a notebook is copied.
    """
    # A module moves to the end of the list once it has run, so the first is the one that made it.
    # The script is listed from the start, and multiprocessing lists it under a second name.
    modules = {name: module for name, module in sys.modules.items() if name != "__mp_main__"}
    for name, module in sorted(modules.items(), key=lambda entry: entry[0] == "__main__"):
        for variable, value in list(getattr(module, "__dict__", {}).items()):
            if value is app:
                app.__module__, app.__qualname__ = name, variable
                return


def project_of(app: Any) -> FlowerProject:
    """The project around the app's file, or else the one in the working folder, as in `flwr run`.

    `app` may be a name that only the endpoints can import.
    """
    module = app.partition(":")[0] if isinstance(app, str) else vars(app).get("__module__")
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    around = list(Path(file).absolute().parents) if file else []
    for folder in (*around, Path.cwd()):
        if (section := _app_section(folder / "pyproject.toml")) is None:
            continue
        components = section.get("components", {})
        listed = str(components.get("clientapp")).partition(":")[0]
        # A federation file loads `package/client_app.py` as `client_app`.
        is_listed = listed.rpartition(".")[2] == str(module).rpartition(".")[2]
        if is_listed or folder in around or module in (None, "__main__"):
            run_config = flattened(as_json(section.get("config", {}), f"{folder}/pyproject.toml"))
            return FlowerProject(run_config, components.get("serverapp") if is_listed else None)
    return FlowerProject()


def _app_section(path: Path) -> dict[str, Any] | None:
    if not path.is_file() or sys.version_info < (3, 11):  # Today's Flower needs 3.11 too.
        return None
    import tomllib

    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"{path} cannot be read: {error}") from None
    match document:
        case {"tool": {"flwr": {"app": dict(section)}}}:
            if not all(isinstance(section.get(k, {}), dict) for k in ("config", "components")):
                raise SettingsError(
                    f"{path}: config and components in tool.flwr.app must be tables"
                )
            return section
    return None

"""The site's policy file. A mistake in it must never pass for permission."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from flox.client.folders import POLICY_VARIABLE
from flox.core.arguments import boolean, real_number, whole_number
from flox.core.errors import PolicyError, SettingsError
from flox.core.yaml.entry import Entry
from flox.core.yaml.reading import read_yaml_file
from flox.transfer.store import public_url


@dataclass(frozen=True)
class SitePrivacy:
    clip_norm: float
    noise_multiplier: float


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The rules of a site. docs/security.md explains each."""

    #: With every link resolved. None allows any folder.
    data_roots: tuple[Path, ...] | None = None
    stores: tuple[str, ...] = ()
    allow_shipped_code: bool = True
    #: Each as "module:name".
    allowed_code: tuple[str, ...] = ()
    min_samples: int = 0
    send_tracebacks: bool = False
    allow_auc: bool = False
    audit_log: Path | None = None
    privacy: SitePrivacy | None = None

    def summary(self) -> dict[str, Any]:
        """The rules that are in force, as the controller may see them."""
        shown = vars(self) | {
            "data_roots": None if self.data_roots is None else list(map(str, self.data_roots)),
            "stores": list(map(public_url, self.stores)) or None,
            "allowed_code": None if self.allow_shipped_code else list(self.allowed_code),
            "min_samples": self.min_samples or None,
            "allow_auc": self.allow_auc or None,
            "audit_log": self.audit_log is not None,
            "privacy": self.privacy and vars(self.privacy),
        }
        return {rule: value for rule, value in shown.items() if value is not None}


def read_policy(name: str) -> Policy:
    try:
        if not name.strip():
            raise SettingsError("it is set, but names no file")
        path = Path(name).expanduser().absolute()
        return _policy(read_yaml_file(path), path.parent)
    except (SettingsError, OSError, RuntimeError, ValueError) as error:
        cause = re.sub(r"://\S*@", "://", str(error))  # A store's URL may hold a password.
        raise PolicyError(
            POLICY_VARIABLE, f"every task is refused until this is mended: {cause}"
        ) from None


def _policy(root: Entry, folder: Path) -> Policy:
    readers: dict[str, Callable[[Entry], Any]] = {
        "data_roots": _each(partial(_data_root, folder)),
        "stores": _each(lambda entry: entry.text().rstrip("/")),
        "allow_shipped_code": partial(_checked, boolean),
        "allowed_code": _each(_code_name),
        "min_samples": partial(_checked, whole_number),
        "send_tracebacks": partial(_checked, boolean),
        "allow_auc": partial(_checked, boolean),
        "audit_log": lambda entry: entry.path(folder),
        "privacy": _privacy,
    }
    entries = _filled_in(root, list(readers))
    rules = {key: readers[key](entry) for key, entry in entries.items()}
    if "allowed_code" in rules and rules.setdefault("allow_shipped_code", False):
        raise entries["allowed_code"].error("it means nothing while allow_shipped_code is true")
    return Policy(**rules)


def _filled_in(parent: Entry, keys: list[str]) -> dict[str, Entry]:
    entries = parent.mapping(keys)
    for key in parent.value.keys() - entries.keys():
        raise parent.value[key].error("it has no value. Give it one, or remove it")
    return entries


def _each(read: Callable[[Entry], Any]) -> Callable[[Entry], tuple[Any, ...]]:
    return lambda entry: tuple(
        map(read, [entry] if isinstance(entry.value, str) else entry.items())
    )


def _checked(check: Callable[[str, Any], Any], entry: Entry) -> Any:
    with entry.blamed():
        return check("it", entry.plain())


def _data_root(folder: Path, entry: Entry) -> Path:
    # An empty path would mean the policy's own folder.
    if not entry.text().strip() or not (root := entry.path(folder).resolve()).is_dir():
        raise entry.error(f"{entry.typed!r} is not a folder")
    return root


def _code_name(entry: Entry) -> str:
    if not (parts := re.fullmatch(r"([\w.]+):([\w.]+)|([\w.]+)\.(\w+)", entry.text())):
        raise entry.error(f"write it as module:name, not {entry.typed!r}")
    return ":".join(filter(None, parts.groups()))


def _privacy(entry: Entry) -> SitePrivacy:
    keys = ["clip_norm", "noise_multiplier"]
    entries = _filled_in(entry, keys)
    for key in keys:
        if key not in entries:
            raise entry.error(f"the key {key!r} is missing")
    return SitePrivacy(
        _checked(partial(real_number, above=0), entries["clip_norm"]),
        _checked(partial(real_number, minimum=0), entries["noise_multiplier"]),
    )

"""Reading a site's policy file. A mistake in it must never pass for permission."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import partial
from pathlib import Path
from typing import Any, get_args

from flox.client.policy.rules import Policy, SitePrivacy, beside
from flox.client.privacy.budget import Level
from flox.client.secure.rule import SecureRule
from flox.core.arguments import boolean, real_number, whole_number
from flox.core.disclosure import confidential, is_withholding
from flox.core.errors import SettingsError, suggest
from flox.core.yaml.entry import Entry
from flox.core.yaml.reading import read_yaml, read_yaml_file, read_yaml_text
from flox.datasets.listing import expanded

#: Beside the policy. It gets the refusals under a policy that does not say where its log is.
SPARE_LOG = "audit.jsonl"

_UNUSABLE = (SettingsError, OSError, RuntimeError, ValueError)
_MOST_ALIAS_CHARACTERS = 200
#: With two sites, each can subtract its own part from the sum.
DEFAULT_MIN_SITES = 3


def read_policy(name: str) -> Policy:
    """The policy in that file. If it is missing or invalid, one that refuses everything."""
    if not name.strip():
        return Policy(path=Path(), ledger=Path(), mistake="it is set, but names no file")
    path = expanded(name).absolute()
    try:
        return _policy(read_yaml_file(path), path)
    except _UNUSABLE as error:
        return closed_policy(path, _without_paths(str(error), path))


def closed_policy(path: Path, mistake: str) -> Policy:
    """A policy that refuses everything, and logs that where the file at `path` asks."""
    files = {"ledger": _usual_ledger(path), "audit_log": path.parent / SPARE_LOG}
    for key in files:
        with suppress(KeyError, *_UNUSABLE):
            files[key] = _salvaged(path, key).path(path.parent)
    if not os.access(path.parent, os.X_OK):  # A misspelt variable must not make folders.
        return Policy(path=path, ledger=files["ledger"], mistake=mistake)
    return Policy(path=path, ledger=files["ledger"], audit_log=files["audit_log"], mistake=mistake)


def _salvaged(path: Path, key: str) -> Entry:
    """One key's value, even if another line is not valid YAML."""
    try:
        return read_yaml_file(path).mapping()[key]
    except SettingsError:
        lines = re.findall(rf"(?m)^\s*({key}:.*)", read_yaml_text(path))
        return read_yaml("".join(lines[:1]), str(path)).mapping()[key]


def _without_paths(cause: str, path: Path) -> str:
    cause = re.sub(r"://\S*@", "://", cause)  # A store's URL may hold a password.
    if not is_withholding():
        return cause
    confidential(cause)
    sent = cause.replace(str(path), "the policy")
    if not re.search(r"[/\\~]", sent):
        return sent
    place = re.match(r"the policy(, line \d+)?", sent)
    return f"{place[0] if place else 'the policy'} has a mistake, which `flox site check` shows"


def _usual_ledger(path: Path) -> Path:
    return beside(path, ".ledger.jsonl")


def _policy(root: Entry, path: Path) -> Policy:
    folder = path.parent
    readers: dict[str, Callable[[Entry], Any]] = {
        "data_roots": _each(partial(_data_root, folder)),
        "stores": _each(lambda entry: entry.text().rstrip("/")),
        "allow_shipped_code": partial(_checked, boolean),
        "allowed_code": _each(_code_name),
        "min_samples": partial(_checked, whole_number),
        "send_tracebacks": partial(_checked, boolean),
        "allow_auc": partial(_checked, boolean),
        "metrics": _each(_metric_name),
        "min_cell_count": partial(_checked, whole_number),
        "max_categories": partial(_checked, whole_number),
        "columns": _each(Entry.text),
        "alias": _alias,
        "expires": _end,
        "audit_log": lambda entry: entry.path(folder),
        "ledger": lambda entry: entry.path(folder),
        "privacy": _privacy,
        "secure_aggregation": partial(_secure_rule, beside(path, ".key")),
    }
    entries = _filled_in(root, list(readers))
    rules = {key: readers[key](entry) for key, entry in entries.items()}
    if "allowed_code" in rules and rules.setdefault("allow_shipped_code", False):
        raise entries["allowed_code"].error("it means nothing while allow_shipped_code is true")
    policy = Policy(path=path, **{"ledger": _usual_ledger(path), **rules})
    if len(set(map(os.path.realpath, policy.own_files))) < len(policy.own_files):
        raise root.error("the policy, its key, its audit_log and its ledger must be separate files")
    return policy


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
        raise entry.error(f"{confidential(repr(entry.typed)) or 'it'} is not a folder")
    return root


def _code_name(entry: Entry) -> str:
    if not (parts := re.fullmatch(r"([\w.]+):([\w.]+)|([\w.]+)\.(\w+)", entry.text())):
        raise entry.error(f"write it as module:name, not {entry.typed!r}")
    return ":".join(filter(None, parts.groups()))


def _metric_name(entry: Entry) -> str:
    if "," in entry.text():
        raise entry.error(f"put several names in brackets: [{entry.typed:.200}]")
    return entry.text()


def _alias(entry: Entry) -> str:
    if not 0 < len(alias := entry.text().strip()) <= _MOST_ALIAS_CHARACTERS:
        raise entry.error(f"it must have 1 to {_MOST_ALIAS_CHARACTERS} characters")
    return alias


def _end(entry: Entry) -> datetime:
    """A day lasts to its end. Without a zone, a day or a time is the site's own."""
    text = entry.text().strip()
    with suppress(ValueError, OverflowError, OSError):
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            return datetime.combine(date.fromisoformat(text) + timedelta(1), time()).astimezone()
        if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d", text):
            moment = datetime.fromisoformat(re.sub("Z$", "+00:00", text))
            return moment if moment.tzinfo else moment.astimezone()
    raise entry.error(
        "write a day as year-month-day, such as 2030-06-30, or a time as 2030-06-30 17:00"
    )


def _privacy(entry: Entry) -> SitePrivacy:
    readers: dict[str, Callable[[Entry], Any]] = {
        "level": _level,
        "clip_norm": partial(_checked, partial(real_number, above=0)),
        "noise_multiplier": partial(_checked, partial(real_number, minimum=0)),
        "max_epsilon": partial(_checked, partial(real_number, above=0)),
        "delta": partial(_checked, partial(real_number, above=0, below=1)),
    }
    entries = _filled_in(entry, list(readers))
    privacy = SitePrivacy(**{key: readers[key](value) for key, value in entries.items()})
    if privacy.level == "endpoint":
        for key in ("clip_norm", "noise_multiplier"):
            if key not in entries:
                raise entry.error(f"the key {key!r} is missing")
        if privacy.max_epsilon and not privacy.noise_multiplier:
            raise entries["max_epsilon"].error("no update is within it while noise_multiplier is 0")
    return privacy


def _secure_rule(key_file: Path, entry: Entry) -> SecureRule:
    entries = _filled_in(entry, ["min_sites", "peers"])
    if "peers" not in entries:
        raise entry.error("the key 'peers' is missing. List what `flox site key` prints at each")
    peers, least = frozenset(_each(_fingerprint)(entries["peers"])), DEFAULT_MIN_SITES
    if "min_sites" in entries:
        least = _checked(partial(whole_number, minimum=2), entries["min_sites"])
    if least > len(peers) + 1:
        raise entry.error(f"min_sites is {least}, but this site and its peers are {len(peers) + 1}")
    return SecureRule(key_file=key_file, peers=peers, min_sites=least)


def _fingerprint(entry: Entry) -> str:
    if not re.fullmatch("[0-9a-f]{64}", text := entry.text().strip().lower()):
        raise entry.error("a fingerprint is the 64 characters that `flox site key` prints")
    return text


def _level(entry: Entry) -> str:
    if (level := entry.text()) not in get_args(Level):
        raise entry.error(f"there is no level {level!r:.80}. {suggest(level, get_args(Level))}")
    return level

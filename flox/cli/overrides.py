"""`--set key.path=value`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from flox.core.errors import suggest
from flox.core.yaml.entry import Entry, PlacedError
from flox.core.yaml.nodes import past_the_limits
from flox.core.yaml.reading import read_yaml


def apply_overrides(document: Entry, assignments: Iterable[str]) -> None:
    """Apply `--set`. Values are YAML, and a list's item is chosen by its `name` or its index."""
    values = characters = 0
    for assignment in assignments:
        added = _apply(document, assignment)
        more_values, more_characters = added.size()
        values, characters = values + more_values, characters + more_characters
        if limit := past_the_limits(values, characters):
            raise added.error(f"the values of --set are past {limit}")


def _apply(document: Entry, assignment: str) -> Entry:
    origin = f"--set {assignment:.200}"
    key_path, equals, text = assignment.partition("=")
    keys = re.sub(r"\[(\w+)\]", r".\1", key_path.strip()).split(".")
    if not equals or not all(keys):
        raise PlacedError(f"{origin}: expected key.path=value, such as config.epochs=2")
    if limit := past_the_limits(0, 0, depth=len(keys)):
        raise PlacedError(f"{origin}: the key is past {limit}")

    parent = document
    for key in keys[:-1]:
        slot = _slot(parent, key, origin)
        if isinstance(parent.value, dict):
            parent.value.setdefault(slot, Entry(None, origin))
        parent = parent.value[slot]
    slot = _slot(parent, keys[-1], origin)
    parent.value[slot] = added = read_yaml(text, origin, numbered=False)
    return added


def _slot(parent: Entry, key: str, origin: str) -> str | int:
    if parent.value is None:
        parent.value = {}
    if isinstance(parent.value, dict):
        return key
    if not isinstance(parent.value, list):
        raise PlacedError(f"{origin}: {parent.key_path} is one value, and has no {key!r} in it")
    slots = {str(index): index for index in range(len(parent.value))}
    for index, item in enumerate(parent.value):
        if isinstance(item.value, dict) and "name" in item.value:
            slots[item.value["name"].typed] = index
    if key not in slots:
        raise PlacedError(f"{origin}: {parent.key_path} has no item {key!r}. {suggest(key, slots)}")
    return slots[key]

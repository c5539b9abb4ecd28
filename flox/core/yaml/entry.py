"""A value from a file, which knows where it was written."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flox.core.errors import FloxError, SettingsError, suggest

_MAX_PATH_CHARACTERS = 4096


class PlacedError(SettingsError):
    """A mistake whose message already says where it is."""


@dataclass(slots=True)
class Entry:
    """A value in a YAML file, with its place: a dict or list of entries, or a scalar as `typed`."""

    value: Any
    #: Such as "federation.yaml, line 7".
    origin: str
    #: Such as "endpoints[2].backend".
    key_path: str = ""
    typed: str = ""
    #: Why `value` may not be what was meant. Only `text` then reads it.
    doubt: str = ""

    @property
    def place(self) -> str:
        return f"{self.origin}: {self.key_path}" if self.key_path else self.origin

    def error(self, message: str) -> PlacedError:
        return PlacedError(f"{self.place}: {message}")

    def mapping(self, allowed: Collection[str] | None = None) -> dict[str, Entry]:
        """The keys that have a value. `key:` with nothing after it counts as left out."""
        if not isinstance(self.value, dict):
            raise self.error(f"expected keys with values, such as `key: value`, not {self._kind}")
        for key, entry in self.value.items():
            if allowed is not None and key not in allowed:
                raise entry.error(f"unknown key {key!r}. {suggest(key, allowed)}")
        return {key: entry for key, entry in self.value.items() if entry.value is not None}

    def items(self) -> list[Entry]:
        if not isinstance(self.value, list):
            raise self.error(f"expected a list, with `-` before each item, not {self._kind}")
        return self.value

    def text(self) -> str:
        """The scalar as it was typed, so that a name such as `007` or `no` stays as it is."""
        if isinstance(self.value, dict | list) or self.value is None:
            raise self.error(f"expected text, not {self._kind}")
        return self.typed

    def path(self, folder: Path) -> Path:
        """A path on this machine, relative to `folder`."""
        if len(self.text()) > _MAX_PATH_CHARACTERS or "\0" in self.text():
            raise self.error(f"{self.typed!r:.60} cannot be a path")
        try:
            return folder / Path(self.text()).expanduser()
        except RuntimeError:
            raise self.error(f"cannot tell whose home folder {self.typed!r} means") from None

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: entry.plain() for key, entry in self.value.items()}
        if isinstance(self.value, list):
            return [entry.plain() for entry in self.value]
        if self.doubt:
            raise self.error(self.doubt)
        return self.value

    def size(self) -> tuple[int, int]:
        """The values in it, and the characters of those and of their keys."""
        values, characters, pending = 0, 0, [self]
        while pending:
            entry = pending.pop()
            values, characters = values + 1, characters + len(entry.typed)
            if isinstance(entry.value, dict):
                characters += sum(map(len, entry.value))
                pending += entry.value.values()
            elif isinstance(entry.value, list):
                pending += entry.value
        return values, characters

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Give an error this place, or that of the key with which its message starts."""
        try:
            yield
        except PlacedError:
            raise
        except FloxError as error:
            keys = self.value if isinstance(self.value, dict) else {}
            raise keys.get(str(error).partition(" ")[0], self).error(str(error)) from None

    @property
    def _kind(self) -> str:
        kinds = {dict: "keys with values", list: "a list", type(None): "nothing"}
        return kinds.get(type(self.value), f"{self.typed!r:.60}")

"""The files of an endpoint's configuration, between being read and being written."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flox.core.errors import SettingsError

CONFIG = "config.yaml"
ENVIRONMENT = "user_environment.yaml"
POLICY = "site_policy.yaml"
SCHEMA = "user_config_schema.json"
TEMPLATE = "user_config_template.yaml.j2"

#: Folders are written into YAML strings, a shell command and PATH.
_UNQUOTABLE = re.compile(r"""["\\$`:{}\n]""")


class Configuration:
    """The texts of one shipped configuration, by file name."""

    def __init__(self, source: Path) -> None:
        self.texts = {file.name: file.read_text(encoding="utf-8") for file in source.iterdir()}
        self._fragments = source.parents[1] / "globus-fragments"

    def fragment(self, name: str) -> str:
        """A text that several configurations add to one of their files."""
        return (self._fragments / name).read_text(encoding="utf-8")

    def replace(self, name: str, pattern: str, text: str) -> None:
        """Put `text` in place of the first match of `pattern` in the file `name`."""
        self.texts[name], count = re.subn(
            pattern, lambda _: text, self.texts[name], count=1, flags=re.MULTILINE
        )
        assert count, f"{name} has nothing like {pattern}"

    def fill_in(self, placeholder: str, path: str | Path, remedy: str) -> None:
        if any(placeholder in text for text in self.texts.values()):
            path = quotable(path, remedy)
            self.texts = {n: text.replace(placeholder, path) for n, text in self.texts.items()}

    def write(self, folder: Path) -> None:
        for name, text in self.texts.items():
            (folder / name).write_text(text, encoding="utf-8")


def quotable(path: str | Path, remedy: str) -> str:
    if odd := _UNQUOTABLE.search(str(path)):
        raise SettingsError(
            f"a configuration cannot name {path}, because of the {odd.group()!r} in it. {remedy}"
        )
    return str(path)


@contextmanager
def new_folder(folder: Path, mode: int, remedy: str) -> Iterator[None]:
    """Make a folder, and any missing parents, with `mode`. If the block fails, remove it again."""
    if os.path.lexists(folder):
        raise SettingsError(f"{folder} exists, and is left as it is. {remedy}")
    made = False
    try:
        for missing in [path for path in reversed(folder.parents) if not path.exists()] + [folder]:
            missing.mkdir(mode=mode)
            missing.chmod(mode)  # Whatever the umask.
        made = True
        yield
    except BaseException as error:
        if made:
            shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError):
            raise SettingsError(f"cannot write {folder}: {error.strerror}") from error
        raise

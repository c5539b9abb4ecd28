"""The files on this machine that the user's code or the config names, such as "vocab.json"."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from flox.client.data_files.digests import Digester, FileVersion, version_of
from flox.client.data_files.listing import CODE_SUFFIXES
from flox.client.folders import state_root
from flox.controller.changes.walk import ValueWalk, could_be_a_path
from flox.controller.setup.federation import Federation
from flox.datasets.listing import expanded
from flox.transfer.code.decoding import strings_in

_MOST_TEXTS = 2_000
_MOST_FILES = 100


class NamedFiles:
    """Digests of the named files. These may hold data, so they are keyed as an endpoint's are."""

    def __init__(self, federation: Federation, walks: Iterable[ValueWalk]) -> None:
        configs = [m.endpoint.config for m in federation.roster.members.values()]
        texts, words, folders = set[str](), set[str](), {""}
        for walk in walks:
            texts |= walk.texts
            words |= walk.words
            folders |= walk.folders
        # A config made of a script's arguments also names its log and its table of results.
        for config in [federation.config, *configs]:
            if not callable(config):
                read = strings_in([config[key] for key in config if key in words])
                texts.update(filter(could_be_a_path, read))
        paths = sorted(texts)[:_MOST_TEXTS]
        #: Those of the texts that are folders here.
        self.folders = [text for text in paths if os.path.isdir(expanded(text))]  # noqa: PTH112
        found = list(islice(_files(paths, sorted(folders)), _MOST_FILES))
        self._key_id, self._digests = "", {}
        if found:
            digester = Digester(state_root(None))
            self._key_id = digester.key_id
            self._digests = {name: digester.of_file(name, path, v) for name, path, v in found}

    def stored(self) -> dict[str, Any]:
        return {"key": self._key_id, "digests": dict(self._digests)}

    def compare(self, stored: dict[str, Any]) -> tuple[dict[str, tuple[str, str]], list[str]]:
        """The files that have changed, with both digests, and those of which that is unknown."""
        changed, unknown = {}, []
        for name, before in stored["digests"].items():
            after = self._digests.get(name)
            if before is None:
                unknown.append(f"the file {name}, which changed during the run")
            elif after is None or stored["key"] != self._key_id:
                unknown.append(f"the file {name}")
            elif after != before:
                changed[name] = before, after
        return changed, unknown

    def drop_changed(self, stored: dict[str, Any]) -> None:
        """Drop the digest of each file that changed during the run, and so is likely its output."""
        stored["digests"] |= dict.fromkeys(self.compare(stored)[0])


def _files(texts: list[str], folders: list[str]) -> Iterator[tuple[str, str, FileVersion]]:
    for text in texts:
        if text.endswith(CODE_SUFFIXES) or "\0" in text:
            continue
        for path in (str(folder / expanded(text)) for folder in folders):
            if version := version_of(path):
                yield text, path, version
                break

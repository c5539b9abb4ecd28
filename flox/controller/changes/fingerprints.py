"""What a run records of its code and of the values that this reads, and how that is compared.

Only digests are recorded, because a value may be a secret.
"""

from __future__ import annotations

import importlib.util
import platform
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from flox.controller.changes.digest_tree import DigestNode, Place, differing, without
from flox.controller.changes.named_files import NamedFiles
from flox.controller.changes.walk import ITSELF, ValueWalk
from flox.controller.setup.federation import Federation
from flox.core.encoding import checksum, encode
from flox.core.weights import Weights
from flox.display.wording import some_of

#: Enough to name the part that has changed, and too few to confirm a guess at its value.
_HINT_DIGITS = 3
_MOST_PLACES = 500
_MOST_PLACES_SOUGHT = 20_000
#: Raise the number with any change to what `ValueWalk` gives. Bytecode differs between Pythons.
_METHOD = f"2-{importlib.util.MAGIC_NUMBER.hex()}"


@dataclass
class Comparison:
    """How the present settings, code and data differ from those of a stored run."""

    #: By dotted name, with "from" and "to". A change of a digest also says "what" it was.
    changed: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: What may or may not have changed.
    unknown: list[str] = field(default_factory=list)
    #: The settings that are the same in every part.
    identical: set[str] = field(default_factory=set)

    def add(self, name: str, before: str | None, after: str | None, what: str) -> None:
        self.changed[f"{name}.fingerprint"] = {"from": before, "to": after, "what": what}


def settings_with_code(federation: Federation) -> dict[str, object]:
    config = federation.config
    return {
        "trainer": federation.trainer,
        "client": federation.client,
        "strategy": federation.strategy,
        "selector": federation.selector,
        "schedule": federation.schedule,
        "config_function": config if callable(config) else None,
        "test_data": federation.evaluator.test_data,
        "evaluate_fn": federation.evaluator.evaluate_fn,
    }


class Fingerprints:
    """Digests of a federation's present settings, and of the code and files behind them."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        holders = settings_with_code(federation).items()
        self._walks = {name: ValueWalk(value, name) for name, value in holders if value is not None}
        self._files = NamedFiles(federation, self._walks.values())
        #: The folders on this machine that the user's code or the config names.
        self.named_folders = self._files.folders
        self._libraries = {n: v for w in self._walks.values() for n, v in w.libraries.items()}

    def stored(self, model: Weights) -> dict[str, Any]:
        """The entry for run.json. `model` is the initial one."""
        return {
            "method": _METHOD,
            "host": platform.node(),
            "libraries": dict(sorted(self._libraries.items())),
            "initial_model": _model_digest(model),
            "files": self._files.stored(),
            "settings": {name: _stored(walk.tree) for name, walk in self._walks.items()},
        }

    @property
    def have_users_code(self) -> bool:
        return any(len(walk.tree.children or ()) > 1 for walk in self._walks.values())

    def is_partly_unreadable(self, name: str) -> bool:
        return bool(self._walks[name].unreadable)

    def library_changes(self, stored: dict[str, Any]) -> dict[str, dict[str, Any]]:
        return {
            f"versions.{name}": {"from": old, "to": self._libraries[name]}
            for name, old in stored["libraries"].items()
            if self._libraries.get(name, old) != old
        }

    def compare(self, stored: dict[str, Any], model: Weights | None) -> Comparison:
        result = Comparison()
        changed_files, result.unknown = self._files.compare(stored["files"])
        for name, (before, after) in changed_files.items():
            result.add(f"files.{name}", before, after, f"the file {name} has changed")
        if stored["method"] != _METHOD:
            result.unknown.append("its code, which another version of Python or flox recorded")
            return result
        for name, walk in self._walks.items():
            if name in stored["settings"]:  # If not, the settings' descriptions differ.
                _compare(name, stored["settings"][name], walk, result)
        if model is not None and not result.changed and "trainer" in result.identical:
            self._compare_models(stored, model, result)
        return result

    def note_run_changes(self, stored: dict[str, Any], *, except_for: Iterable[str] = ()) -> None:
        """Note in `stored` what the run has changed, such as a log, so that it is no edit."""
        now = Fingerprints(self._federation)
        now._files.drop_changed(stored["files"])
        if stored["method"] != _METHOD:
            return
        for name in (self._walks.keys() & stored["settings"].keys()) - set(except_for):
            before, after = self._walks[name].tree, now._walks[name].tree
            found = dict(islice(differing(before, after), _MOST_PLACES_SOUGHT))
            if found and not any(found.values()):  # Only the user replaces code.
                old = stored["settings"][name]
                places = _coarsened({*found, *map(tuple, old["changed_by_the_run"])})
                digests = [old["digests"][0], after.digest]
                stored["settings"][name] = _stored(before, places) | {"digests": digests}

    def _compare_models(self, stored: dict[str, Any], model: Weights, result: Comparison) -> None:
        """Compare the initial models, which reveals inputs of the trainer that no walk found."""
        before, after = stored["initial_model"], _model_digest(model)
        is_given = self._federation.initial_weights is not None
        if before == after or is_given or stored["settings"]["trainer"]["changed_by_the_run"]:
            return
        if stored["host"] != platform.node() or self.library_changes(stored):
            result.unknown.append("the initial model, which this machine builds with other bits")
        elif _model_digest(self._federation.initial_model()) != after:
            result.unknown.append("the initial model, which the trainer draws anew each time")
        else:
            result.add("initial_model", before, after, "the trainer builds another initial model")


def is_well_formed(stored: object) -> bool:
    """Whether an entry of run.json has the shape of `Fingerprints.stored`, with its round."""
    match stored:
        case {
            "from_round": int(),
            "method": method,
            "libraries": dict(),
            "files": {"key": _, "digests": dict()},
            "settings": dict(settings),
        }:
            parts = _stored(DigestNode("")).keys()
            return method != _METHOD or all(
                isinstance(setting, dict) and setting.keys() == parts
                for setting in settings.values()
            )
    return False


def _stored(tree: DigestNode, changed_by_the_run: Iterable[Place] = ()) -> dict[str, Any]:
    places = sorted(changed_by_the_run)
    rest = without(tree, places)
    return {
        "digests": [tree.digest],
        "changed_by_the_run": list(map(list, places)),
        "digest_of_the_rest": rest.digest,
        "hints": _hints(rest),
    }


def _hints(tree: DigestNode) -> dict[str, str]:
    """A short digest of each part, with which a message can name the part that has changed."""
    parts = dict(tree.children or {})
    own = parts.pop(ITSELF).children if ITSELF in parts else None
    parts |= {f"attribute {key[1:]}": n for key, n in (own or {}).items() if key.startswith(".")}
    return {key: node.digest[:_HINT_DIGITS] for key, node in parts.items()}


def _compare(name: str, old: dict[str, Any], walk: ValueWalk, result: Comparison) -> None:
    result.unknown += walk.unreadable
    if walk.tree.digest in old["digests"]:
        result.identical.add(name)
        return
    places = [tuple(place) for place in old["changed_by_the_run"]]
    rest = without(walk.tree, places)
    if rest.digest == old["digest_of_the_rest"]:
        owners = dict.fromkeys(name if key == ITSELF else f"the {key}" for key, *_ in places)
        result.unknown += [f"what the run itself changes in {owner}" for owner in owners]
        return
    before, after = old["hints"], _hints(rest)
    parts = [key for key in before if after.get(key, before[key]) != before[key]]
    named = some_of([f"the {key}" for key in parts or sorted(before.keys() ^ after.keys())])
    what = f"the code of {name}, or a value that it reads, has changed"
    result.add(name, old["digests"][0], walk.tree.digest, f"{what}: {named}" if named else what)


def _coarsened(places: set[Place]) -> set[Place]:
    """The places, cut back to their parents until there are few enough to store."""
    while len(places) > _MOST_PLACES and (longest := max(map(len, places))) > 1:
        places = {place[: longest - 1] for place in places}
    return places


def _model_digest(model: Weights) -> str:
    return checksum(encode(model))[:32]

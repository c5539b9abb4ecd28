"""Rules for the whole source: docstrings on the public API, distinct names, no import cycles."""

import ast
import graphlib
import inspect
import re
from collections import defaultdict
from pathlib import Path

import grimp
import pytest

import flox
from flox.client.context import TaskContext
from flox.controller.background import BackgroundRun
from flox.controller.event import RoundEvent
from flox.core.correction import Correction
from flox.display.check_report import CheckReport
from flox.display.cross_evaluation import CrossEvaluation
from flox.study.regression import CoxResult, GlmResult

PACKAGES = (flox, flox.callbacks, flox.datasets, flox.strategies, flox.trainers)
#: Users get these from flox, and never build them.
RETURNED = (BackgroundRun, CheckReport, CrossEvaluation, RoundEvent, TaskContext, flox.Run)
RETURNED += (CoxResult, GlmResult)


def public_objects():
    found = [getattr(package, name) for package in PACKAGES for name in package.__all__]
    found = [one for one in found if callable(one) and one.__module__.startswith("flox")]
    return list(dict.fromkeys([*found, *RETURNED, Correction]))


def undocumented(function, text):
    """The arguments that `text` neither lists nor names in backticks."""
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    listed = r"^\s*\**(\w+, )*{0}(, \w+)*:|`{0}`"
    return [name for name in names if not re.search(listed.format(name), text, re.MULTILINE)]


@pytest.mark.parametrize("public", public_objects(), ids=lambda one: one.__name__)
def test_help_explains_every_public_argument(public):
    text = vars(public).get("__doc__") if inspect.isclass(public) else public.__doc__
    assert text and not text.startswith(f"{public.__name__}(")  # As a dataclass makes one up.
    is_error = inspect.isclass(public) and issubclass(public, BaseException)
    if public not in RETURNED and not is_error:
        assert not undocumented(public, text)
    faults = {}
    for name, member in inspect.getmembers(public) if inspect.isclass(public) else ():
        function = getattr(member, "fget", getattr(member, "func", member))
        if name[0] != "_" and inspect.isroutine(function) and not is_error:
            text = inspect.getdoc(member)
            if missing := undocumented(function, text) if text else ["its docstring"]:
                faults[name] = missing
    assert not faults


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in Path(flox.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path))
    assert len(homes) > 100
    assert not {name: paths for name, paths in homes.items() if len(paths) > 1}


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions, and those only for type checkers, count too."""
    graph = grimp.build_graph("flox", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "flox.controller.loop" in graphlib.TopologicalSorter(imports).static_order()

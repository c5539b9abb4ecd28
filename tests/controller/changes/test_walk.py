"""An edit that can change a result changes the fingerprint, and nothing else does."""

import json
import os
import textwrap
import threading
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

from flox.controller.changes.settings import describe
from flox.controller.changes.walk import ValueWalk
from tests.rigs.processes import run_script

IMPORTS = "import argparse, collections, dataclasses, enum, functools, os, re, numpy as np"
TORCH = "import torch; from torch import nn; import torch.nn.functional as F\n"
KERAS = "import keras\n"

#: Each is a cell that defines `f`, with two things to put in place of the `$`.
EDITS = {
    "a NumPy scalar": ("R = np.linspace(0, 1, 3)[$]\ndef f(): return R", "1", "2"),
    "an entry of a dict": ("hp = {'p': $}\ndef f(): return hp['p']", ".1", ".2"),
    "the order of a dict": ("hp = dict($)\ndef f(): return [*hp]", "a=1, b=1", "b=1, a=1"),
    "the end of a long list": ("L = [0] * 5000 + [$]\ndef f(): return L", "1", "2"),
    "a late row": ("L = [{'a': ('b', 0)}] * 5000 + [{'a': ('b', $)}]\nf = lambda: L", "1", "2"),
    "a late array": ("L = [[0]] * 5000 + [[np.eye(99) * $]]\nf = lambda: L", "1", "1 + 1e-12"),
    "one value of a large array": ("A = np.zeros(10**5); A[7] = $\nf = lambda: A", "1", "2"),
    "a masked array": ("A = np.ma.array([1, 2], mask=[0, $])\nf = lambda: A", "0", "1"),
    "an array of objects": ("A = np.array([{}, $])\nf = lambda: A", "1", "2"),
    "an array of dates": ("A = np.array(['$'], 'M8[Y]')\nf = lambda: A", "2001", "2002"),
    "an argument": ("args = argparse.Namespace(lr=$)\nf = lambda: args.lr", "1", "2"),
    "a whole number for a float": ("def f(): return $", "1", "1.0"),
    "a set in the code": ("def f(x): return x in {'a', 'b', $}", "'c'", "'d'"),
    "a closure": ("def make(v): return lambda: v\nf = make([{'a': {$}}])", "1", "2"),
    "a default": ("def f(sizes=[$]): return sizes", "1", "2"),
    "a partial": ("f = functools.partial(np.clip, a_max=np.array([$]))", "1", "2"),
    "a bound method": ("f = np.random.default_rng($).normal", "1", "2"),
    "a library's function": ("g = np.$\nf = lambda x: g(x)", "sin", "cos"),
    "an import's alias": ("import $ as m\nf = lambda x: m.sqrt(x)", "math", "cmath"),
    "an indentation": ("def f(x):\n if x:\n  x += 1\n$x *= 2\n return x", " ", "  "),
    "a cached helper": ("@functools.cache\ndef g(): return $\nf = lambda: g()", "1", "2"),
    "a base class": ("class A:\n def m(self): return $\nclass f(A): pass", "1", "2"),
    "a property": ("class f:\n @property\n def p(self): return $", "1", "2"),
    "a static method": ("class f:\n @staticmethod\n def p(): return $", "1", "2"),
    "a class's list": ("class f:\n sizes = [$]", "1", "2"),
    "a class in a function": ("def f():\n class A:\n  size = $\n return A", "1", "2"),
    "a dataclass": ("@dataclasses.dataclass\nclass C:\n n: int = $\nf = lambda: C()", "1", "2"),
    "a named tuple": ("C = collections.namedtuple('C', 'n', defaults=[$])\nf = C", "1", "2"),
    "an enum": ("class E(enum.Enum):\n A = $\nf = lambda: E.A.value", "1", "2"),
    "a pattern": ("P = re.compile('$')\nf = lambda: P", "a", "b"),
    "a registry": ("R = {'m': lambda: $}\nf = lambda: R['m']()", "1", "2"),
    "the environment": ("os.environ['LR'] = '$'\nf = lambda: os.environ['LR']", "1", "2"),
    "a data frame": ("import pandas as pd\nf = pd.DataFrame({'a': ['x', '$']})", "y", "z"),
    "a sparse matrix": ("from scipy import sparse\nf = sparse.eye(3).tocsr() * $", "1", "2"),
    "a forward": (
        TORCH + "class Net(nn.Module):\n def forward(s, x): return torch.$(x)\nf = lambda: Net()",
        "relu",
        "sigmoid",
    ),
    "a decorated function": (TORCH + "@torch.no_grad()\ndef f(): return $", "1", "2"),
    "class weights": (
        TORCH + "f = functools.partial(F.cross_entropy, weight=torch.tensor([1., $]))",
        "2",
        "3",
    ),
    "a loss's buffer": (TORCH + "f = nn.NLLLoss(torch.tensor([1, $]).bfloat16())", "2", "3"),
    "a module's layer": (TORCH + "f = nn.Sequential(nn.Dropout($))", ".1", ".2"),
    "a data set": (TORCH + "f = torch.utils.data.TensorDataset(torch.eye(3)[:, $])", "0", "1"),
    "a Keras model": (
        KERAS + "x = keras.Input((2,))\n"
        "f = keras.Model(x, keras.layers.Dense(1, '$', kernel_initializer='ones')(x))\n"
        "f.compile('adam', 'mse')",
        "relu",
        "tanh",
    ),
    "a Keras activation": (
        KERAS + "def a(x): return x * $\nf = keras.layers.Activation(a)",
        "1",
        "2",
    ),
    "a Keras metric": (KERAS + "f = keras.metrics.AUC(num_thresholds=$)", "3", "4"),
    "a Keras optimizer": (KERAS + "f = keras.optimizers.Adam($)", ".1", ".2"),
    "a Keras loss of one's own": (KERAS + "class L(keras.Loss): pass\nf = L(); f.g = $", "1", "2"),
    "objects by their id": ("a = [$]; f = {id(a): a, id(os): os}", "1", "2"),
    "a Keras loss": (KERAS + "f = keras.losses.Huber(delta=$)", "1.0", "2.0"),
}


def walk_of(*cells):
    scope = {"__name__": "__main__"}
    for cell in (IMPORTS, *cells):
        exec(textwrap.dedent(cell), scope)
    return ValueWalk(scope["f"], "f")


def digest_of(*cells):
    with mock.patch.dict(os.environ):
        walk = walk_of(*cells)
    assert not walk.unreadable
    return walk.tree.digest


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_noticed(name):
    cell, before, after = EDITS[name]
    first, again, edited = (digest_of(cell.replace("$", text)) for text in (before, before, after))
    assert first == again != edited


def test_another_process_gets_the_same_fingerprints(tmp_path):
    cells = [cell.replace("$", text) for cell, text, _ in EDITS.values() if KERAS not in cell]
    script = f"""
        import json
        from flox.controller.changes.walk import ValueWalk
        digests = []
        for cell in {cells!r}:
            scope = {{"__name__": "__main__"}}
            exec({IMPORTS!r} + "\\n" * 7 + cell, scope)
            digests.append(ValueWalk(scope["f"], "f").tree.digest)
        print(json.dumps(digests))
    """
    printed = run_script(tmp_path, script, env={**os.environ, "PYTHONHASHSEED": "123"})
    assert json.loads(printed) == [digest_of(cell) for cell in cells]


@pytest.mark.parametrize(
    ("cells", "others"),
    [
        (["def f(x): return x + 1"], ['\n# Why.\ndef f(x):\n """Adds."""\n return (x\n + 1)']),
        (["def f():\n class A:\n  'Old.'"], ["def f():\n class A:\n  'New.'"]),
        (["import math\nf = lambda: math.sqrt(2)"], ["import math", "f = lambda: math.sqrt(2)"]),
        (
            ["a = argparse.Namespace(lr=1, rounds=2)\nf = lambda: a.lr"],
            ["a = argparse.Namespace(lr=1, rounds=9)\nf = lambda: a.lr"],
        ),
        (
            ["class A: pass", "a = A()\nf = lambda: (a, A)"],
            ["class A: pass", "a = A()\nf = lambda: (a, A)", "class A: pass"],
        ),
        (["from random import random as f"], ["from random import random as f; f()"]),
    ],
)
def test_what_cannot_change_a_result_is_no_change(cells, others):
    assert digest_of(*cells) == digest_of(*others)


@pytest.mark.parametrize(
    ("made", "used"),
    [
        ("@functools.cache\ndef f(x): return x", "f(1)"),
        (
            TORCH + "torch.manual_seed(0); f = nn.LSTM(2, 2)",
            "f(torch.ones(1, 2))[0].sum().backward()",
        ),
        (
            KERAS + "f = keras.Sequential([keras.Input((2,)), keras.layers.ReLU()])",
            "f.predict(np.ones((1, 2)), verbose=0)",
        ),
        ("import pandas as pd; f = pd.DataFrame({'a': [1], 'b': 'x'})", "f.describe(); f.loc[0]"),
    ],
)
def test_using_an_object_does_not_change_it(made, used):
    assert digest_of(made) == digest_of(made, used)


@pytest.mark.parametrize(
    ("cell", "told"),
    [
        ("G = (n for n in [1])\nf = lambda: G", "the variable G, which holds an unreadable gen"),
        ("f = lambda: globals()['g']", "f, which calls globals()"),
        ("f = []\nfor _ in range(5000): f = [f]", "f, which is too large"),
    ],
)
def test_what_cannot_be_read_is_named(cell, told):
    (unreadable,) = walk_of(cell).unreadable
    assert unreadable.startswith(told)


@pytest.mark.parametrize(
    "service",
    [
        "from concurrent.futures import ThreadPoolExecutor as E; S = E(); S.submit(int).result()",
        "import logging; S = logging.FileHandler(FOLDER + os.urandom(4).hex(), delay=True)",
        "import sqlite3; S = sqlite3.connect(':memory:')",
    ],
)
def test_a_live_object_is_named_and_hides_nothing_beside_it(service, tmp_path):
    cell = f"FOLDER = {str(tmp_path)!r}\n{service}\nf = functools.partial(print, S, rate=$)"
    first, again, edited = (walk_of(cell.replace("$", rate)) for rate in "112")
    assert first.tree.digest == again.tree.digest != edited.tree.digest
    assert len(first.unreadable) == 1


class Hostile:
    __slots__ = "value"

    def __getattr__(self, name):
        raise RuntimeError(name)

    def __reduce_ex__(self, protocol):
        raise RuntimeError

    __repr__ = __eq__ = __bool__ = __reduce_ex__


@dataclass
class Nested:
    inner: object


def awkward_values():
    loop = Nested(None)
    loop.inner = [loop] * 100
    yield from (Hostile(), loop, threading.Thread(), mock.MagicMock(), 10**5000, "\udc80")
    yield from (np.bytes_(b"a"), np.datetime64("2001"), np.longdouble(1), np.zeros((0, 2)), os)
    yield from ({(1, 2): {None: float("nan")}}, np.zeros(2, "i4,O"), iter([1]), np.float32)


@pytest.mark.parametrize("depth", range(4))
def test_any_value_can_be_recorded(depth):
    for value in awkward_values():
        for _ in range(depth):
            value = Nested(value)
        recorded = json.dumps([describe(value), ValueWalk(value, "f").tree.digest])
        assert len(recorded) < 1_000_000

"""Code from the cells of a real kernel: pickled for this Python, and as source for another."""

import json
import sys
import textwrap

import pytest

from tests.rigs.kernel import CellError, Kernel

PACK = """
import json as _json
from flox.transfer.code.program import Program as _Program
print(_json.dumps(_Program({{"x": x}}).package({version}).to_json()))
"""

#: Each is a notebook whose cells are parted by "---". It leaves an `x` that is called.
NOTEBOOKS = {
    "imports, helpers and constants": """
        import xml.dom.minidom
        import numpy as np
        from math import sqrt as root
        SCALE, TABLE = 2, {"a": np.array([1.0, 3.0])}
        ---
        def helper(n):
            return 1 if n < 2 else n * helper(n - 1)
        ---
        def x():
            import statistics
            tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
            return root(helper(4) + 1) * SCALE + statistics.mean(TABLE[tag].tolist())
    """,
    "a trainer with a base class, super() and arrays": """
        import numpy as np
        from flox.core.trainer import Trainer, Update
        class Base(Trainer):
            def __init__(self):
                self.__offset = np.float32([1, 2])
                self.activation = np.tanh
            def initial_weights(self, seed: int) -> dict[str, np.ndarray]:
                return {"w": self.__offset + self.activation(0)}
            def fit(self, weights, data, config):
                return Update(weights, 1)
        ---
        class Mine(Base):
            def fit(self, weights, data, config):
                return Update(super().fit(weights, data, config).weights, 7)
            def __call__(self):
                update = self.fit(self.initial_weights(0), None, {})
                return [update.weights["w"].tolist(), update.samples_count]
        x = Mine()
    """,
    "a class defined again, and an object of the old one": """
        class Model:
            def answer(self): return "first"
        old = Model()
        ---
        class Model:
            def answer(self): return "second"
        ---
        class Model(Model):
            def answer(self) -> Model: return super().answer() + " and third"
        ---
        x = lambda: [old.answer(), Model().answer()]
    """,
    "a cell without methods, run again after another version": """
        class Settings:
            kinds = tuple("ab")
        ---
        class Settings:
            kinds = tuple("cd")
        ---
        class Settings:
            kinds = tuple("ab")
        ---
        if False:
            class Settings:
                other = 1
        x = lambda: len(Settings.kinds) * Settings.kinds[0]
    """,
    "dataclasses, enums and named tuples": """
        import enum
        from dataclasses import dataclass, field, asdict
        from typing import ClassVar, NamedTuple, Optional
        class Mode(enum.Enum):
            FAST = 1
            SLOW = 2
        class Pair(NamedTuple):
            left: int
            right: int = 2
        @dataclass(frozen=True, slots=True)
        class Settings:
            limit: ClassVar[int] = 9
            rate: Optional[float] = 0.1
            layers: list[int] = field(default_factory=lambda: [1])
        ---
        @dataclass
        class Job:
            settings: Settings
            mode: Mode
            pair: Pair
            def __call__(self):
                return [asdict(self.settings), self.mode is Mode.SLOW, self.pair.right,
                        Settings().layers, Settings.limit]
        x = Job(Settings(0.5), Mode.SLOW, Pair(1))
    """,
    "types made by calls, and the global random generator": """
        import collections, random, typing
        from random import randint
        Point = collections.namedtuple("Point", "x y", defaults=[2])
        T = typing.TypeVar("T")
        class Box(typing.Generic[T]):
            def __call__(self, item: T = Point(1)):
                random.seed(1)
                return [item.y, Point(5).y, randint(0, 10**9)]
        x = Box()
    """,
    "decorators": """
        import contextlib, functools
        def times(factor):
            def decorate(function):
                @functools.wraps(function)
                def wrapper(*arguments):
                    return factor * function(*arguments)
                return wrapper
            return decorate
        @times(2)
        def grow(n):
            return 1 if n == 0 else grow(n - 1)
        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        @contextlib.contextmanager
        def five():
            yield 5
        class Model:
            @property
            def size(self): return 3
            @times(10)
            def __call__(self):
                with five() as number:
                    return grow(3) + fibonacci(60) + number + self.size
        x = Model()
    """,
    "values that changed after the definition": """
        RATE = 1
        class Model:
            rate = RATE
            size = 1
            def step(self, rate=RATE): return rate
            def name(self): return "old"
        def step(rate=RATE, *, also=[RATE]): return [rate, also]
        ---
        RATE = 2
        Model.size = 5
        Model.name = lambda self: "patched"
        x = lambda: [Model.rate, Model.size, Model().step(), Model().name(), step(), RATE]
    """,
    "arrays and objects made from a value that changed since": """
        import functools
        import numpy as np
        RATE = 1
        class Model:
            rates = np.full(2, RATE)
            scale = [functools.partial(max, RATE)]
            def step(self, rates=np.full(2, RATE)): return rates.tolist()
        ---
        RATE = 2
        x = lambda: [Model.rates.tolist(), Model.scale[0](0), Model().step(), RATE]
    """,
    "lambdas and closures": """
        def counter():
            count = 0
            def add():
                nonlocal count
                count += 1
            return add, lambda: count
        add, read = counter()
        both = (lambda v: v + 2, lambda v: v * 2, lambda v: lambda: v * 3, lambda v: v + 3)
        scaled = [lambda v, k=k: v * k for k in (1, 2)]
        x = lambda: [add(), read(), both[0](5), both[1](5), both[2](5)(), both[3](5), scaled[1](4)]
    """,
    "a class made by a function": """
        def make(base, size, factor):
            class Made(base):
                width = size
                def __call__(self):
                    text = '''two
          lines'''
                    return [self.width * factor, text, type(self) is Made, len(self)]
            return Made
        x = make(list, 3, 4)([1, 2])
    """,
    "definitions that refer to each other": """
        class Base:
            def child(self): return Child()
        class Child(Base):
            class Options:
                depth = 2
            def __init__(self):
                self.options = Child.Options()
                self.me = lambda: self
            def __call__(self):
                return [type(self.child()) is Child, self.me() is self,
                        type(self.options) is Child.Options]
        x = Child()
    """,
    "a module beside the notebook, and magics": """
        %%writefile beside.py
        def seven(): return 7
        ---
        %pwd
        def x():
            from beside import seven
            return seven()
    """,
}


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("notebook")) as started:
        yield started


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("get_ipython().reset(new_session=False)")
    return shared_kernel


def pack(kernel, notebook, version):
    for cell in textwrap.dedent(notebook).split("---\n"):
        kernel.run(cell)
    return json.loads(kernel.run(PACK.format(version=version)))


@pytest.mark.parametrize("notebook", NOTEBOOKS.values(), ids=NOTEBOOKS)
def test_an_endpoint_computes_what_the_notebook_does(kernel, any_worker, notebook):
    package = pack(kernel, notebook, any_worker.version)
    expected = json.loads(kernel.run("print(_json.dumps(x()))"))
    assert [any_worker.evaluate(package, "x()") for _ in range(2)] == [expected] * 2
    assert (package["pickle"] is not None) == (any_worker.version == sys.version_info[:2])


def test_annotations_that_are_not_evaluated(tmp_path, other_worker):
    notebook = """
        from __future__ import annotations
        import dataclasses
        from typing import ClassVar
        ---
        @dataclasses.dataclass
        class Settings:
            limit: ClassVar[int] = 9
            parent: Settings | NotDefined = None
        x = Settings()
    """
    with Kernel(tmp_path) as kernel:  # A kernel never forgets a `__future__` import.
        package = pack(kernel, notebook, other_worker.version)
    assert other_worker.evaluate(package, "repr(x)") == "Settings(parent=None)"


def test_a_traceback_shows_the_line_and_nothing_else_of_the_cell_is_sent(kernel, any_worker):
    notebook = """
        password = "not for endpoints"
        class Model:
            def __call__(self):
                return 1 / 0  # on purpose
        x = Model()
    """
    package = pack(kernel, notebook, any_worker.version)
    with pytest.raises(any_worker.Error) as caught:
        any_worker.evaluate(package, "x()")
    assert ", in __call__\n    return 1 / 0  # on purpose" in caught.value.traceback
    assert "not for endpoints" not in json.dumps(package)


def test_another_python_refuses_a_pickle_and_lives(kernel, other_worker):
    package = pack(kernel, "x = lambda: 1", None)
    ours, theirs = (
        "{}.{}".format(*version) for version in (sys.version_info, other_worker.version)
    )
    with pytest.raises(other_worker.Error, match=f"CodeError: .*{ours}, which Python {theirs}"):
        other_worker.evaluate(package, "x()")
    assert other_worker.evaluate(pack(kernel, "", other_worker.version), "x()") == 1


@pytest.mark.parametrize(
    ("notebook", "cause"),
    [
        ("exec('def made(): pass')\nx = lambda: made()", "made (used by <lambda>) is made, whose"),
        ("x = type('Made', (), {})()", "x is of class Made, whose source cannot be found"),
        (
            "def make(size):\n  class Made:\n    width = size + 1\n  return Made\nx = make(1)",
            "Made was defined using size",
        ),
    ],
)
def test_what_cannot_go_as_source_is_refused_with_both_versions(kernel, notebook, cause):
    with pytest.raises(CellError) as caught:
        pack(kernel, notebook, (3, 99))
    assert caught.value.name == "CodeError"
    for part in (cause, "Python 3.99", "Python {}.{}".format(*sys.version_info), "in a module"):
        assert part in caught.value.value


@pytest.mark.skipif(sys.version_info < (3, 11), reason="no supported Python is older")
def test_newer_syntax_is_refused(kernel):
    with pytest.raises(CellError, match=r"Python 3\.10: x has newer syntax \(line 3"):
        pack(kernel, "def x():\n    try: pass\n    except* OSError: pass", (3, 10))


def test_an_interrupted_cell_leaves_its_definitions_usable(kernel, worker):
    kernel.start("x = lambda: 3\nimport time\nprint('asleep', flush=True)\nwhile 1: time.sleep(.1)")
    kernel.wait_for("asleep")
    kernel.interrupt()
    with pytest.raises(CellError, match="KeyboardInterrupt"):
        kernel.finish()
    assert worker.evaluate(pack(kernel, "", None), "x()") == 3

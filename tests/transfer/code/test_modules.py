"""The user's own modules, sent as source."""

import importlib.util
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from flox.client.entry import execute
from flox.core.errors import CodeError
from flox.core.messages import Reply, Request
from flox.trainers import MLPTrainer
from flox.transfer.code.package import Package
from flox.transfer.code.program import Program
from flox.transfer.code.source.syntax import syntax_problem

MODEL = """
    class Model:
        def answer(self):
            import answers
            return answers.ANSWER
"""


def pack(value):
    return Program({"x": value}).package()


def test_a_package_goes_with_all_that_it_imports_and_nothing_else(project, any_worker):
    project.write("lab/__init__.py", "from .base import ONE")
    project.write("lab/base.py", "ONE = 1")
    project.write("lab/unused.py", "")
    project.write("lab/loose/late.py", "from .. import base\nTEN = base.ONE * 10")
    project.write("named.py", "HUNDRED = 100  # é")
    project.write("broken.py", "def (")
    project.write(
        "lab/model.py",
        """
        import importlib
        import numpy as np
        from lab import ONE

        def total():
            from .loose import late
            return int(np.sum([ONE, late.TEN, importlib.import_module("named").HUNDRED]))

        def never_called():
            import broken, not_installed_anywhere
        """,
    )
    program = Program({"x": project.load("lab.model").total})
    package = program.package(any_worker.version)
    project.move_away()

    assert any_worker.evaluate(package, "x()") == 111
    assert program.portable
    assert package.route == "source"
    assert set(package.modules) == {
        *("lab", "lab.base", "lab.model", "lab.loose", "lab.loose.late", "named")
    }


def test_an_unchanged_original_is_used_so_that_data_beside_it_is_found(project, new_worker):
    project.write("words.txt", "beside")
    project.write(
        "model.py",
        """
        from pathlib import Path
        def read():
            return Path(__file__).with_name("words.txt").read_text()
        """,
    )
    with new_worker() as worker:
        assert worker.evaluate(pack(project.load("model").read), "x()") == "beside"
    assert not worker.cache_dir.exists()


def test_a_worker_keeps_the_versions_of_a_module_apart(project, worker):
    project.write("model.py", MODEL)
    packages = []
    for answer in range(3):
        project.write("answers.py", f"ANSWER = {answer}")
        packages.append(pack(project.load("model").Model()))
        assert worker.evaluate(packages[-1], "x.answer()") == answer
    assert [worker.evaluate(packages[index], "x.answer()") for index in (0, 2, 1)] == [0, 2, 1]
    assert not worker.evaluate(pack(None), "[m for m in ('model', 'answers') if m in sys.modules]")


def test_a_module_imported_by_a_computed_name_does_not_outlive_its_package(project, worker):
    project.write("plugin.py", "VALUE = 5")
    project.write("model.py", "def load(name): return __import__(name).VALUE")
    assert worker.evaluate(pack(project.load("model").load), "x('plugin')") == 5
    with pytest.raises(worker.Error, match="No module named 'plugin'"):
        worker.evaluate(pack(None), "__import__('plugin')")


def test_a_module_runs_once_however_the_objects_change(project, worker):
    project.write("model.py", "calls = []\ndef count(): calls.append(1); return len(calls)")
    count = project.load("model").count
    assert [worker.evaluate(pack([count, run]), "x[0]()") for run in range(3)] == [1, 2, 3]


def test_an_object_from_before_a_reload_keeps_its_old_class(project, worker):
    project.write("model.py", "class Model:\n    def answer(self): return 'old'")
    old = project.load("model").Model()
    project.write("model.py", "class Model:\n    def answer(self): return 'new'")
    new = importlib.reload(sys.modules["model"]).Model()
    assert worker.evaluate(pack([old, new]), "[model.answer() for model in x]") == ["old", "new"]


@pytest.mark.parametrize("name", ["model", "my-model", "loaded.by.path", "flox.users_model"])
def test_a_module_loaded_by_path(project, worker, name):
    path = project.write("elsewhere/file.py", "def make(): return __name__")
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    package = pack(module.make)
    project.move_away()
    assert worker.evaluate(package, "x()") == name


def test_a_class_inside_a_test_with_a_function_of_the_test_module(worker):
    class Local:
        def helper_name(self):
            return pack.__name__

    package = pack(Local())
    assert __name__ in package.modules
    assert worker.evaluate(package, "x.helper_name()") == "pack"


def test_an_editable_install_goes_as_source_but_a_real_one_by_name(project):
    project.write("edited.py", "def f(): pass")
    project.write("edited-1.0.dist-info/RECORD", "edited.pth,,\n")
    project.write("copied.py", "def f(): pass")
    project.write("copied_tool-1.0.dist-info/RECORD", "copied.py,,\n")
    assert list(pack(project.load("edited").f).modules) == ["edited"]
    package = pack(project.load("copied").f)
    assert (package.route, package.distributions) == ("by name", {"copied": "copied-tool"})


@pytest.mark.parametrize("started", ["experiment.py", "imports_it.py"])
def test_a_script_with_no_guard_is_never_run_again(project, any_worker, started):
    project.write("answers.py", "ANSWER = 42")
    project.write("imports_it.py", "import experiment")
    project.write(
        "experiment.py",
        f"""{MODEL}
    import json
    from flox.transfer.code.program import Program
    print(json.dumps(Program({{"x": Model()}}).package({any_worker.version}).to_json()))
    """,
    )
    package = json.loads(project.run(started))
    assert list(package["modules"]) == ["answers"]
    assert any_worker.evaluate(package, "x.answer()") == 42


def test_a_child_process_can_import_what_was_sent(project, worker):
    project.write(
        "model.py",
        """
        import multiprocessing
        def double(number):
            return 2 * number
        def in_child():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply_async(double, [21]).get(60)
        """,
    )
    package = pack(project.load("model").in_child)
    project.move_away()
    assert worker.evaluate(package, "x()") == 42


def test_workers_share_a_cache_and_mend_it(project, new_worker):
    project.write("model.py", MODEL)
    project.write("answers.py", "ANSWER = 42")
    package = pack(project.load("model").Model())
    project.move_away()
    with ExitStack() as stack:
        workers = [stack.enter_context(new_worker()) for _ in range(4)]
        for worker in workers:
            worker.start(package, "x.answer()")
        assert [worker.finish() for worker in workers] == [42] * 4
    answers, model = sorted(path for path in worker.cache_dir.rglob("*") if path.is_file())
    assert (answers.name, model.name) == ("answers.py", "model.py")

    answers.write_text("ANSW")
    with new_worker() as worker:
        assert worker.evaluate(package, "x.answer()") == 42
    assert answers.read_text() == "ANSWER = 42"


def test_no_module_name_leads_out_of_the_cache(tmp_path, new_worker):
    module = {"source": "", "path": str(tmp_path / "absent.py"), "is_package": False}
    names = ["../../../outside", str(tmp_path / "outside"), "..", ""]
    content = {"objects": {}, "definitions": [], "pickle": None, "distributions": {}}
    with new_worker() as worker:
        worker.evaluate(Package.create(modules=dict.fromkeys(names, module), **content), "0")
    files = list(tmp_path.rglob("*.py"))
    assert len(files) == len(names)
    assert all(file.is_relative_to(worker.cache_dir) for file in files)


def test_building_in_the_controller_leaves_its_modules_alone(project, tmp_path):
    project.write("model.py", MODEL)
    module = project.load("model")
    assert type(pack(module.Model()).build(tmp_path)["x"]) is module.Model
    assert sys.modules["model"] is module


def test_a_traceback_shows_the_lines_that_were_sent(project, worker):
    project.write("model.py", "def fail():\n    return 1 / 0  # on purpose")
    package = pack(project.load("model").fail)
    project.move_away()
    with pytest.raises(worker.Error) as caught:
        worker.evaluate(package, "x()")
    assert 'model.py", line 2, in fail\n    return 1 / 0  # on purpose' in caught.value.traceback


def test_a_package_that_a_module_needs_is_named(project, other_worker):
    project.write("model.py", "import _pytest\ndef f(): pass")
    with pytest.raises(other_worker.Error, match=r"CodeError: .*'_pytest'.* pip install pytest$"):
        other_worker.evaluate(pack(project.load("model").f), "0")


def test_a_module_that_exits_is_an_error_and_not_the_end_of_the_worker(project, worker):
    project.write("here.txt", "")
    project.write(
        "model.py",
        """
        import pathlib, sys
        if not pathlib.Path(__file__).with_name("here.txt").exists():
            sys.exit("no data")
        def f(): pass
        """,
    )
    package = pack(project.load("model").f)
    project.move_away()
    with pytest.raises(worker.Error, match=r"CodeError: .* SystemExit: no data"):
        worker.evaluate(package, "0")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="no supported Python is older")
def test_newer_syntax_is_refused_for_an_older_python_only(project):
    path = project.write("model.py", "def f():\n    try: pass\n    except* OSError: pass")
    program = Program({"x": project.load("model").f})
    assert not program.portable
    assert program.package().route == "source"
    with pytest.raises(CodeError, match=r"Python 3\.10: the module model has newer") as caught:
        program.package((3, 10))
    assert str(path) in str(caught.value)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the f-strings of Python 3.12")
def test_quotes_reused_in_an_f_string_count_as_newer_syntax():
    assert "line 2" in syntax_problem('\nf"{row["loss"]}"', (3, 11))
    assert syntax_problem("""f"{row['loss']}\\n" f'''{row['a']}'''""", (3, 11)) is None


def test_runs_that_share_a_workers_threads_each_import_their_own_modules(project, worker):
    project.write(
        "lazy.py",
        """
        import time
        import flox
        class Lazy(flox.Client):
            def retrieve_local_data(self, config):
                time.sleep(0.2)
                import answers
                raise flox.FloxError(answers.ANSWER)
        """,
    )
    packages = []
    for answer in ("one", "two"):
        project.write("answers.py", f"ANSWER = {answer!r}")
        objects = {"client": project.load("lazy").Lazy(), "trainer": MLPTrainer([2, 2])}
        packages.append(Program(objects).package().to_json())

    request = Request("t", "initial", {}, state_dir=str(worker.cache_dir)).encode()

    def errors():
        with ThreadPoolExecutor(2) as threads:
            done = threads.map(lambda p: execute(request, Package(**p), dict)[0], packages)
        return [Reply.decode(reply).error for reply in done]

    assert worker.evaluate(pack(errors), "x()") == ["one", "two"]

"""Pickling objects with cloudpickle, for endpoints that run this minor version of Python."""

from __future__ import annotations

import base64
import io
import linecache
import marshal
import sys
import threading
from contextlib import ExitStack
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from flox.core.errors import CodeError
from flox.transfer.code.bytecode import nested_code
from flox.transfer.code.decoding import resolve
from flox.transfer.code.modules.dependencies import Dependencies
from flox.transfer.code.package import MINOR_VERSION, Pickle
from flox.transfer.code.reductions import portable_recipe

# cloudpickle has one list, for the whole process, of the modules that it pickles by value.
_registry_lock = threading.Lock()


def pickled(value: Any, dependencies: Dependencies) -> Pickle:
    """`value` as a pickle. The modules that loading it takes are added to `dependencies`."""
    buffer = io.BytesIO()
    with _registry_lock, ExitStack() as registrations:
        pickler = _CodePickler(buffer, dependencies, registrations)
        pickler.dump(value)
    return {
        "python": MINOR_VERSION,
        "data": base64.b64encode(buffer.getvalue()).decode(),
        "lines": [[*place, text] for place, text in pickler.lines.items()],
    }


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickler that notes the modules and the source lines that its functions need."""

    def __init__(self, file: io.BytesIO, dependencies: Dependencies, registrations: ExitStack):
        super().__init__(file)
        self.lines: dict[tuple[str, int], str] = {}
        self._dependencies = dependencies
        self._registrations = registrations
        self._cells: dict[int, CellType] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            raise TypeError("it is an open file")  # cloudpickle would send the file's contents.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop its file name.
        if name := self._dependencies.name_of(value):
            # pickle would use private names of NumPy's, and copy the generator behind `randint`.
            return NotImplemented if value is resolve else (resolve, (name,))
        if isinstance(value, ModuleType):
            self._send_by_value(value.__name__)
        elif isinstance(value, type | FunctionType):
            self._send_by_value(value.__module__)
        else:
            self._dependencies.name_of(type(value))  # It may be pickled as a name in that module.
        if isinstance(value, FunctionType):
            self._dependencies.add_imports(value.__code__, value.__globals__.get("__package__"))
            self._note_lines(value.__code__)
        reduced = portable_recipe(value) or super().reducer_override(value)
        if isinstance(value, FunctionType) and value.__closure__ and reduced is not NotImplemented:
            return self._with_shared_cells(value.__closure__, *reduced)
        return reduced

    def _with_shared_cells(
        self, closure: tuple[CellType, ...], make: Any, arguments: tuple[Any, ...], *rest: Any
    ) -> tuple[Any, ...]:
        """Keep a `nonlocal` variable shared. cloudpickle would give each function its own."""
        blank = arguments[-1] if arguments else None
        if not isinstance(blank, tuple) or list(map(type, blank)) != [CellType] * len(closure):
            raise CodeError(
                f"cloudpickle {cloudpickle.__version__} takes closures apart in a way that flox "
                'does not know. Run: pip install "cloudpickle==3.1.*", or move the code into a '
                "module beside the script or notebook"
            )
        cells = tuple(self._cells.setdefault(id(cell), CellType()) for cell in closure)
        return make, (*arguments[:-1], cells), *rest

    def _note_lines(self, code: CodeType) -> None:
        for block in nested_code(code):
            for *_, number in block.co_lines():
                if number and (text := linecache.getline(code.co_filename, number)):
                    self.lines[code.co_filename, number] = text

    def _send_by_value(self, name: str) -> None:
        """Keep cloudpickle from referring to a module that only this process can import."""
        module = sys.modules.get(name)
        if module is None or name == "__main__" or self._dependencies.is_importable(name):
            return
        if module.__name__ == name and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)

"""The built-in data sets by name."""

from __future__ import annotations

import re
import shlex
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from flox.core.errors import DataError, SettingsError, suggest
from flox.datasets.builtin import libraries

#: In the order in which a name without a library is looked for.
_LIBRARIES = (libraries.SklearnSets(), libraries.KerasSets(), libraries.TorchvisionSets())
REGRESSIONS = {"diabetes", "linnerud", "california_housing", "boston_housing"}
#: These are standardized: each column has a unit of its own, as pixels and words do not.
TABULAR = {"iris", "wine", "breast_cancer", "covtype", *REGRESSIONS}


@dataclass(frozen=True)
class BuiltInSet:
    """A data set of one library."""

    library: libraries.DatasetLibrary
    name: str

    def __str__(self) -> str:
        return f"{self.library.name}/{self.name}"

    def load(self, downloads: Path) -> libraries.Splits:
        """Have the library decode the set, and download it first if `downloads` lacks it."""
        if find_spec(self.library.name) is None:
            others = [other for other in _sets_named(self.name) if other != str(self)]
            raise DataError(
                f"{self} needs {self.library.name}, which is not installed. Run: "
                f"{shlex.quote(sys.executable)} -m pip install {self.library.requirement}"
                + "".join(f". Or set dataset_name to {other!r}" for other in others)
            )
        try:
            datasets = import_module(f"{self.library.name}.datasets")
        except Exception as error:  # Keras with no backend, or torchvision for another torch.
            raise DataError(
                f"{self} needs {self.library.name}, which is installed but cannot be imported: "
                f"{type(error).__name__}: {error}"
            ) from error
        try:
            return self.library.load(datasets, self.name, downloads)
        except Exception as error:  # Keras reports a failed download as a bare Exception.
            raise DataError(
                f"{self} could not be downloaded to {downloads}, or read from there: "
                f"{' '.join(str(error).split()) or type(error).__name__}. If this machine has no "
                "internet, load the set on one that has, and copy that folder here. If a download "
                "was cut short, delete its files"
            ) from error


_SETS = [BuiltInSet(library, name) for library in _LIBRARIES for name in library.sets]


def find_set(name: object) -> BuiltInSet:
    if not isinstance(name, str) or not name.strip():
        raise SettingsError(
            "data_source is 'framework', so dataset_name must name a data set, such as "
            f"'sklearn/digits' or 'keras/fashion_mnist', not {name!r:.80}"
        )
    names = {known: str(known) if "/" in name else known.name for known in _SETS}
    found = [known for known in _SETS if _normalized(names[known]) == _normalized(name)]
    if not found:
        choices = _sets_named(name.rpartition("/")[2]) or dict.fromkeys(names.values())
        raise SettingsError(f"unknown dataset_name {name!r}. {suggest(name, choices)}")
    # Never by what is installed: two libraries lay a set out differently, and sites must agree.
    return next((known for known in found if known.name == name), found[0])


def _sets_named(name: str) -> list[str]:
    return [str(known) for known in _SETS if _normalized(known.name) == _normalized(name)]


def _normalized(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower().replace("scikitlearn/", "sklearn/")

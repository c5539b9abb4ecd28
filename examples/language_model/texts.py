"""Real text for the sites of a language model, cut into rows of tokens.

Three texts come with every installation, so nothing is downloaded. They differ a little from one
version of Python or NumPy to the next.

    manual   The Python Language Reference   Python Software Foundation, PSF License
    code     Python's standard library       Python Software Foundation, PSF License
    numpy    NumPy's reference pages         NumPy Developers, BSD 3-Clause License
"""

from __future__ import annotations

import ast
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import flox

#: Of each text that has more. This is about 100,000 tokens.
CHARACTERS = 400_000
HELD_OUT = 10


def read_texts(files: Sequence[str | Path] = ()) -> dict[str, str]:
    """Each site's text, by its name: that of a UTF-8 file or, without `files`, a built-in one."""
    if files:
        return {f"{n}-{Path(f).stem}": Path(f).read_text("utf-8") for n, f in enumerate(files, 1)}
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    numpy = sorted(Path(np.__file__).parent.glob("lib/*.py"))
    return {
        "manual": _joined(" ".join(part.split()) for part in _paragraphs(topics.values())),
        "code": _joined(_paragraphs(f.read_text("utf-8").replace("    ", "\t") for f in library)),
        "numpy": _joined(" ".join(part.split()) for part in _paragraphs(_docstrings(numpy))),
    }


def as_rows(tokens: Sequence[int], length: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens in rows of `length`: those for training, and every tenth for testing."""
    if (count := len(tokens) // length) < HELD_OUT:
        raise ValueError(f"a text has {len(tokens)} tokens, but needs {HELD_OUT * length}")
    rows = np.array(tokens[: count * length], np.int32).reshape(count, length)
    return np.delete(rows, np.s_[::HELD_OUT], axis=0), rows[::HELD_OUT]


def make_site(folder: str | Path, train: np.ndarray, test: np.ndarray) -> flox.Endpoint:
    """Write a site's files. The labels are the inputs, as a Hugging Face model shifts them."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    for split, rows in {"train": train, "test": test}.items():
        np.save(folder / f"x_{split}.npy", rows)
        np.save(folder / f"y_{split}.npy", rows)
    return flox.Endpoint(folder.name, path_dir=folder)


def mixed_rows(
    tokenizer: Any, length: int, files: Sequence[str | Path] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """The training rows and the test rows of all texts together, each in a shuffled order."""
    parts = [
        as_rows(tokenizer.encode(text, verbose=False), length)
        for text in read_texts(files).values()
    ]
    rng = np.random.default_rng(0)
    train, test = (rng.permutation(np.concatenate(rows)) for rows in zip(*parts, strict=True))
    return train, test


def _paragraphs(texts: Iterable[str]) -> Iterable[str]:
    return (paragraph for text in texts for paragraph in text.split("\n\n"))


def _docstrings(files: Iterable[Path]) -> Iterable[str]:
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield ast.get_docstring(node) or ""


def _joined(paragraphs: Iterable[str]) -> str:
    """Each paragraph once, or a model would be tested on what it was trained on."""
    return "\n".join(dict.fromkeys(filter(None, paragraphs)))[:CHARACTERS]

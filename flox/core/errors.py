"""The errors and warnings that flox raises on purpose."""

from __future__ import annotations

import difflib
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Literal

from flox.core.disclosure import confidential

_NOT_USERS = ("flox.", "contextlib")


class FloxError(Exception):
    """Base of every error that flox raises on purpose. Its message is written for a person."""


class MissingExtraError(FloxError, ModuleNotFoundError):
    """A feature needs a package that the core install leaves out."""

    def __init__(self, feature: str, extra: str, cause: ModuleNotFoundError) -> None:
        advice = f'In a checkout of flox, run: pip install ".[{extra}]"'
        super().__init__(f"{feature} needs the package {cause.name!r}. {advice}", name=cause.name)


class FloxWarning(UserWarning):
    """Something that deserves a look but does not stop the run."""


class SettingsError(FloxError, ValueError):
    """An argument, a config value or a federation file is wrong."""


class DataError(FloxError, ValueError):
    """Data cannot be read, or does not suit the model."""


class TableError(DataError):
    """A table cannot be read or used. The message holds no cell and no path, so it may be sent."""


class ArrayError(DataError):
    """A trainer cannot use the features or the labels.

    A trainer does not know where its arrays came from, so whoever loaded them names the file.
    `example` holds anything that quotes the data. It is confidential, and `cause` is not.
    """

    def __init__(self, part: Literal["x", "y"], cause: str, example: str = "") -> None:
        self.example = confidential(example)
        super().__init__(part, cause, self.example)
        self.part = part
        self.cause = cause

    def __str__(self) -> str:
        return self.describe(self.part)

    def describe(self, source: str, *, with_example: bool = True) -> str:
        example = f" ({self.example})" if self.example and with_example else ""
        return f"{source}: {self.cause}{example}"


class WeightsError(FloxError, ValueError):
    """Weights are malformed, or do not match the model."""


class CodeError(FloxError):
    """The client or trainer cannot be sent to an endpoint, or cannot be built there."""


class ProtocolError(FloxError):
    """A message between controller and endpoint is malformed or of another version."""


class PolicyError(FloxError):
    """A site's policy refuses a task. The message names the rule, and holds nothing of the data."""

    def __init__(self, rule: str, cause: str) -> None:
        super().__init__(rule, cause)

    def __str__(self) -> str:
        return "refused by the site policy ({}): {}".format(*self.args)


class MaskingError(PolicyError):
    """A site refuses a step of secure aggregation."""

    def __init__(self, cause: str) -> None:
        FloxError.__init__(self, cause)

    def __str__(self) -> str:
        return f"refused by the site (secure aggregation): {self.args[0]}"


class BackendError(FloxError):
    """A backend cannot start, or cannot carry a task."""


class RunDirectoryError(FloxError):
    """A run directory cannot be read, written or continued."""


class StudyError(FloxError):
    """A study's call has no result: a site failed or refused, or the sites' tables disagree."""


class RoundError(FloxError):
    """Too few endpoints succeeded in a round."""

    def __init__(self, summary: str, tracebacks: Sequence[tuple[str, bool]] = ()) -> None:
        super().__init__(summary, tracebacks)
        self._summary = summary
        # Each with whether flox foresaw the error, in which case the summary says it all.
        self._tracebacks = tracebacks

    def __str__(self) -> str:
        return self.describe(all_tracebacks=True)

    def describe(self, *, all_tracebacks: bool) -> str:
        shown = [text for text, foreseen in self._tracebacks if all_tracebacks or not foreseen]
        return "\n\n".join([self._summary, *shown])


def warn(message: str, category: type[FloxWarning] = FloxWarning) -> None:
    """Warn at the line of the user's code that led here, every time.

    `warnings.warn` would remember each text for ever, and hide it in a second run.
    """
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_USERS):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    warnings.warn_explicit(message, category, file, line, module="flox")


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid word, or all of them if none is near."""
    options = list(choices)
    by_lower_case = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Choose from: {', '.join(options)}." if options else "None is accepted here."

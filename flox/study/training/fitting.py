"""Working an encoding out from the sites' sums, or from a table on this machine."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flox.analysis.base import Ask, Statistic, Sums
from flox.analysis.descriptive.levels import ColumnLevels, find_levels
from flox.analysis.features import FEW_VALUES, FeatureProfile, profile_features
from flox.analysis.rows import Rows
from flox.core.arguments import boolean, is_finite_number
from flox.core.config import as_json
from flox.core.errors import SettingsError, StudyError, suggest, warn
from flox.display.wording import some_of
from flox.study.arguments import column_name, column_names, optional_name
from flox.study.training.encoding import ColumnEncoding, TableEncoding
from flox.tables.table import column_key

_TASKS = ("classification", "regression")
#: Such as "id", "patient_id", "Record No." and "caseID", but not "lipid".
_NAME_OF_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|mrn|ssn)$|[\W_]n[or]\.?$|^id[\W_])|[a-z]I[Dd]$")


@dataclass(frozen=True)
class EncodingOptions:
    """The arguments of `Study.client`, checked."""

    target: str
    features: list[str] | None
    categorical: list[str]
    task: str | None
    classes: list[Any] | None
    scale_target: bool
    split_by: str | None


def checked_options(
    target: object,
    features: object = None,
    *,
    categorical: object = (),
    task: Any = None,
    classes: object = None,
    scale_target: object = False,
    split_by: object = None,
) -> EncodingOptions:
    options = EncodingOptions(
        column_name("target", target),
        None if features is None else column_names("features", features),
        column_names("categorical", categorical),
        task,
        None if classes is None else _checked_classes(classes),
        boolean("scale_target", scale_target),
        optional_name("split_by", split_by),
    )
    if task is not None and task not in _TASKS:
        raise SettingsError(f"task cannot be {task!r:.80}. {suggest(task, _TASKS)}")
    if options.classes and task == "regression":
        raise SettingsError("classes are given, but the task is 'regression'")
    if options.features == []:
        raise SettingsError("features is empty. Leave it out to use all suitable columns")
    for argument in ("features", "categorical"):
        if column_key(options.target) in map(column_key, getattr(options, argument) or ()):
            raise SettingsError(f"{argument} has the target, {options.target!r}")
    return options


def _checked_classes(classes: object) -> list[Any]:
    is_many = isinstance(classes, Iterable) and not isinstance(classes, str)
    given = as_json(list(classes), "classes") if is_many else []  # type: ignore[call-overload]
    labels = [int(label) if isinstance(label, bool) else label for label in given]
    is_uniform = all(map(is_finite_number, labels)) or all(isinstance(v, str) for v in labels)
    if not is_uniform or not 2 <= len(set(labels)) == len(labels):
        raise SettingsError(
            f"classes must be two or more different numbers, or texts, not {classes!r:.80}"
        )
    return labels


def fit_to_rows(rows: Rows, options: EncodingOptions) -> TableEncoding:
    """The encoding of a table on this machine."""

    def ask(statistic: Statistic) -> Sums:
        arrays = {name: np.asarray(value) for name, value in statistic.compute(rows).items()}
        kinds = {key: column.kind for key, column in rows.used.items()}
        return Sums(arrays, {"rows": rows.count}, kinds)

    return fit_encoding(ask, options, {column.name: [] for column in rows.columns()})


def fit_encoding(
    ask: Ask, options: EncodingOptions, absent: Mapping[str, Sequence[str]]
) -> TableEncoding:
    """`absent` has all columns, each with the sites that lack it. `features` makes it needless."""
    target, split_by = options.target, options.split_by
    reserved = {column_key(target), column_key(split_by or "")}
    offered = sorted((name for name in absent if column_key(name) not in reserved), key=column_key)
    chosen = {column_key(name): name for name in options.features or offered}
    categorical = [chosen.setdefault(column_key(name), name) for name in options.categorical]
    named = [*(options.features or ()), *categorical]
    left_out = {
        name: f"is absent at endpoint {some_of(list(map(repr, absent[name])))}"
        for name in chosen.values()
        if name not in named and absent[name]
    }
    names = [name for name in chosen.values() if name not in left_out]
    profiles = profile_features(ask, list(dict.fromkeys([target, *names, split_by or target])))
    texts = [name for name in names if profiles[name].kind == "text"]
    # The sites say why a column that was asked for cannot serve as categories.
    required = [
        name
        for name in names
        if name in categorical or (name in named and name in texts)
        if profiles[name].kind != "date"
    ]
    required += [target] * _may_be_classes(options, profiles[target])
    others = [name for name in texts if name not in required]
    levels = find_levels(ask, required, others) if required or others else {}

    features = []
    for name in names:
        fault = _fault(profiles[name], levels.get(name))
        if fault and name in named:
            raise StudyError(f"the column {name!r} cannot be a feature: it {fault}")
        if name not in named and name not in levels and _is_identifier(name, profiles[name]):
            fault = fault or "seems to hold identifiers"
        if fault:
            left_out[name] = fault
        else:
            features.append(_feature(name, profiles[name], levels.get(name)))
    told = some_of([f"{name!r} {why}" for name, why in left_out.items()], 50, "; ")
    if not features:
        raise StudyError(f"no column can be a feature: {told or 'the table has only the target'}")
    encoded_target = _target(options, profiles[target], levels.get(target))
    if left_out:
        warn(f"some columns are left out: {told}. To choose the columns yourself, give features")
    return TableEncoding(
        target=encoded_target, features=features, split_by=split_by, options=dict(vars(options))
    )


def _fault(profile: FeatureProfile, found: ColumnLevels | None) -> str | None:
    """Why a column cannot be encoded, if it cannot."""
    if profile.kind in ("date", "empty"):
        return "holds dates" if profile.kind == "date" else "is empty"
    if found is None or found.levels:
        return None
    if found.levels is None:
        return "is text with too many values, such as names, notes or numbers among words"
    return "has only categories that are rare at every site"


def _is_identifier(name: str, profile: FeatureProfile) -> bool:
    are_codes = profile.is_whole and not profile.has_few_values
    return profile.is_serial or (are_codes and bool(_NAME_OF_IDENTIFIER.search(name)))


def _feature(name: str, profile: FeatureProfile, found: ColumnLevels | None) -> ColumnEncoding:
    centre, scale, marks = profile.centre, profile.scale, profile.has_missing
    if found and found.levels:
        return ColumnEncoding(column=name, levels=found.levels, marks_missing=marks)
    return ColumnEncoding(column=name, centre=centre, scale=scale, marks_missing=marks)


def _may_be_classes(options: EncodingOptions, profile: FeatureProfile) -> bool:
    if profile.kind not in ("number", "text"):
        raise StudyError(f"the target {options.target!r} {_fault(profile, None)}")
    if options.task == "regression" and profile.kind == "text":
        raise StudyError(f"the target {options.target!r} is text, and a regression needs numbers")
    if options.classes or options.task:
        return options.task != "regression"
    return profile.kind == "text" or profile.has_few_values


def _target(
    options: EncodingOptions, profile: FeatureProfile, found: ColumnLevels | None
) -> ColumnEncoding:
    name, named = options.target, (found and found.levels) or []
    is_guess = profile.kind == "number" and not (options.task or options.classes)
    if found is None or (is_guess and len(named) > FEW_VALUES):
        centre, scale = (profile.centre, profile.scale) if options.scale_target else (0.0, 1.0)
        return ColumnEncoding(column=name, centre=centre, scale=scale or 1.0)
    or_regression = ', or give task="regression"' * is_guess
    if options.scale_target:
        raise SettingsError(f"scale_target is set, but {name!r} holds classes{or_regression}")
    if classes := options.classes:
        classes = list(map(str, classes)) if profile.kind == "text" else classes
        if lacking := [level for level in named if level not in classes]:
            raise StudyError(f"the target {name!r} also has {lacking!r:.200}, which classes lacks")
        return ColumnEncoding(column=name, levels=classes)
    if len(named) < 2:
        raise StudyError(
            f"the target {name!r} needs two classes with enough rows at some site, and has only "
            f"{named!r}. If it has rare ones, list all in classes{or_regression}"
        )
    if found.has_rare:
        warn(
            f"a site has a class of {name!r} that is too rare there to be named. Unless it is one "
            f"of {named!r:.200}, its rows are left out. To be sure, list all in classes"
            f"{or_regression}"
        )
    return ColumnEncoding(column=name, levels=named)

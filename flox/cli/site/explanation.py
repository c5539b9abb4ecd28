"""A site's policy, in plain words."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import suppress

from flox.cli.site.spending import Spending
from flox.client.data_files.watch import DATA_FINGERPRINT
from flox.client.policy.rules import Policy
from flox.client.privacy.scores import is_listed
from flox.core.errors import FloxError
from flox.display.wording import counted
from flox.transfer.store import public_url


def explained(policy: Policy) -> dict[str, list[str]]:
    """The sentences under each heading."""
    return {
        "What may run": list(_what_runs(policy)),
        "What may leave": [
            *_masking(policy),
            *_updates(policy),
            *_scores(policy),
            *_statistics(policy),
            *_facts(policy),
        ],
        "What the site records": list(_records(policy)),
    }


def _what_runs(policy: Policy) -> Iterator[str]:
    if policy.allow_shipped_code:
        yield (
            "ANY code that a controller sends. Such code can get around every rule below, so they "
            "only prevent mistakes. To make them binding, list the code under allowed_code."
        )
    else:
        yield (
            f"Only this code, as it is installed here: {', '.join(policy.allowed_code) or 'none'}. "
            "Code that a controller sends is refused."
        )
    if policy.data_roots is None:
        yield "It may read ANY folder that this user can read. To limit that, set data_roots."
    else:
        yield f"It may read data only in: {', '.join(map(str, policy.data_roots)) or 'no folder'}."
    if policy.expires:
        yield f"From {policy.expires:%Y-%m-%d %H:%M %Z} on, every task is refused."
    else:
        yield "The study has no end. To give it one, set expires."


def _masking(policy: Policy) -> Iterator[str]:
    if rule := policy.secure_aggregation:
        yield (
            "Models, scores, statistics and row counts leave only under a mask, which comes off "
            f"only in a sum of at least {rule.min_sites} sites. The others must be among the "
            f"{counted(len(rule.peers or ()), 'peer')} whose keys are listed. The next points say "
            "what goes into such a sum."
        )


def _updates(policy: Policy) -> Iterator[str]:
    privacy = policy.privacy
    if privacy is None:
        yield (
            "Trained models, exactly as they are. They can reveal the rows that they were trained "
            "on. To add noise, set privacy."
        )
    elif privacy.level == "record":
        limits = {"noise_multiplier of at least": privacy.noise_multiplier}
        limits["clip_norm of at most"] = privacy.clip_norm
        told = " and".join(f" a {name} {limit:g}" for name, limit in limits.items() if limit)
        trained = f"DP-SGD, with{told}" if told else "DP-SGD"
        yield (
            f"Models that were trained with {trained}. Its noise hides what any one row adds. Any "
            "other training is refused."
        )
    else:
        deviation = (privacy.clip_norm or 0) * (privacy.noise_multiplier or 0)
        noise = f"noise of deviation {deviation:g} in each value" if deviation else "NO noise"
        yield f"Changes to the model, cut to a norm of {privacy.clip_norm:g}, with {noise}."
    if privacy:
        with suppress(FloxError):  # The trial reports that.
            yield " ".join(Spending(policy).sentences())
    if policy.min_samples:
        yield f"No model and no score leaves from fewer than {counted(policy.min_samples, 'row')}."
    else:
        yield "A model or a score may rest on a single row. To prevent that, set min_samples."
    if policy.stores:
        yield f"Models may travel through: {', '.join(map(public_url, policy.stores))}."


def _scores(policy: Policy) -> Iterator[str]:
    listed = policy.metrics
    if listed is None and not policy.privacy:
        yield (
            "All losses, metrics and counts, such as the true positives of each class, as they "
            "are. To limit them, set metrics."
        )
    elif listed:
        budget = ", and the budget does not cover them" if policy.privacy else ""
        yield f"Only these scores: {', '.join(listed)}. They have no noise{budget}."
    else:
        yield "No loss, metric or count of an evaluation."
    is_free = listed is None and not policy.privacy
    if policy.allow_auc and (is_free or is_listed("auc", listed or (), "eval_")):
        yield "Histograms of the model's scores, for an AUC. They nearly show each row's."
    if not policy.privacy or is_listed(DATA_FINGERPRINT, listed or ()):
        yield "A fingerprint of the data files, which tells only whether they have changed."


def _statistics(policy: Policy) -> Iterator[str]:
    limits = policy.limits
    if limits.columns == ():
        yield "Nothing from a table, but its number of rows."
        return
    columns = "all its columns" if limits.columns is None else ", ".join(limits.columns)
    if policy.privacy:
        yield f"Of a table, no statistic, but the names and kinds of {columns}."
        return
    yield (
        f"Of a table, the names and exact statistics of {columns}: counts, means, quantiles and "
        f"the sums behind a regression. Each rests on at least "
        f"{counted(limits.min_cell_count, 'row')}, but the difference of two may rest on fewer."
        + " To limit them, set columns."
        * (limits.columns is None)
    )


def _facts(policy: Policy) -> Iterator[str]:
    counts = "the number of rows and of steps, the shapes and types of the data, "
    counts = "" if policy.secure_aggregation else counts
    said = f"Always: {counts}times, whether a task failed, and these rules."
    if policy.privacy or policy.secure_aggregation:
        said += " Failures can tell of the data, so watch the log for many failed tasks."
    yield said
    name = f"the alias {policy.alias!r}" if policy.alias else f"its name {platform.node()!r}"
    yield f"Of this machine: {name}, its cores, memory and GPUs, and the versions of its software."
    if policy.send_tracebacks:
        yield "The messages and tracebacks of errors, which name this machine's paths."
    else:
        yield "Of an error, only its class, or what is wrong with a table's form. No path leaves."


def _records(policy: Policy) -> Iterator[str]:
    if policy.audit_log:
        yield f"Each task, with what was asked and what left, in {policy.audit_log}."
    else:
        yield "NO task is recorded. To keep a record, set audit_log."
    if policy.privacy:
        yield f"Each model that left, with its noise, in {policy.ledger}."

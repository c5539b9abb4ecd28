"""Filling in the locked-down configuration, and moving its workers to a cluster."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from flox.cli.endpoint_setup.configuration import (
    CONFIG,
    ENVIRONMENT,
    POLICY,
    SCHEMA,
    TEMPLATE,
    Configuration,
    quotable,
)
from flox.core.errors import SettingsError, suggest


class Cluster(NamedTuple):
    """A locked-down kind whose workers are those of another kind."""

    workers_of: str
    submit_command: str
    #: It names the scheduler's own settings, where they are not in the usual place.
    settings_variable: str


KIND = "locked-down"
CLUSTERS = {
    "locked-down-slurm": Cluster("slurm-cpu", "sbatch", "SLURM_CONF"),
    "locked-down-slurm-gpu": Cluster("slurm-gpu", "sbatch", "SLURM_CONF"),
    "locked-down-pbs": Cluster("pbs", "qsub", "PBS_CONF_FILE"),
}


def allow_function(configuration: Configuration, function_id: UUID) -> None:
    comment = (
        "# The id that `flox endpoint register` printed. The controller gives it as function_id."
    )
    text = f"{comment}\nallowed_functions:\n  - {function_id}\n"
    configuration.replace(CONFIG, r"^# EDIT.*\n(#.*\n)*allowed_functions:\n.*\n", text)


def allow_data(configuration: Configuration, folders: Sequence[Path]) -> None:
    _set_policy_list(configuration, "data_roots", list(map(str, folders)))


def allow_code(configuration: Configuration, names: Sequence[str]) -> None:
    for name in names:
        if not re.fullmatch(r"[\w.]+:[\w.]+", name):
            raise SettingsError(f"--allow must be like flox.trainers:MLPTrainer, not {name!r}")
    _set_policy_list(configuration, "allowed_code", names)


def _set_policy_list(configuration: Configuration, rule: str, values: Sequence[str]) -> None:
    """Replace the entries of a rule, which then needs no editing."""
    entries = "".join(f"  - {json.dumps(value, ensure_ascii=False)}\n" for value in values)
    configuration.replace(POLICY, rf"^{rule}:\n(  - .*\n)+", f"{rule}:\n{entries}")
    configuration.replace(POLICY, rf"^# EDIT: t(?=.*\n(.+\n)*{rule}:)", "# T")


def move_to_cluster(
    configuration: Configuration, cluster: Cluster, workers: Configuration, job: Sequence[str]
) -> None:
    """Run the workers of `workers`, with the options in `job`. The controller can set none."""
    schema = json.loads(workers.texts[SCHEMA])
    rules: dict[str, Any] = schema["properties"]
    assignments = [_assignment(name, rule) for name, rule in rules.items() if name != "worker_init"]
    options = configuration.fragment("job_options.j2")
    options = options.replace("@ASSIGNMENTS@", "\n".join(assignments))
    options = options.replace("@JOB@", json.dumps(dict(_option(text, rules) for text in job)))
    section = r"^\{#- The workers begin[\s\S]*?The workers end.*\n"
    configuration.replace(TEMPLATE, section, options + workers.texts[TEMPLATE])
    configuration.texts[SCHEMA] = json.dumps(schema | {"properties": {}}, indent=2) + "\n"
    configuration.replace(CONFIG, r"^display_name: .*", "display_name: flox locked-down cluster")
    _add_scheduler(configuration, cluster)


def _assignment(name: str, rule: dict[str, Any]) -> str:
    """A line of Jinja that sets a variable from `job`, or else leaves it undefined."""
    value = f"job.{name}"
    if rule["type"] == "string":  # The template expects text as Globus gives it, in JSON's quotes.
        value = f"{value} | tojson if {value} is defined else {value}"
    return f"{{%- set {name} = {value} %}}"


def _option(text: str, rules: dict[str, Any]) -> tuple[str, str | int]:
    name, _, value = text.partition("=")
    if name not in rules:
        raise SettingsError(f"--job has no option {name!r}. {suggest(name, list(rules))}")
    if rules[name]["type"] == "integer":
        if not re.fullmatch(r"[1-9][0-9]*", value):
            raise SettingsError(f"--job {name} must be a whole number above 0, not {value!r}")
        return name, int(value)
    if not re.fullmatch(rules[name].get("pattern", r"[\s\S]+"), value):
        raise SettingsError(f"--job {name} cannot be {value!r}. {rules[name]['description']}")
    return name, value


def _add_scheduler(configuration: Configuration, cluster: Cluster) -> None:
    """As root, Globus passes none of its own variables on, so name all that the scheduler needs."""
    if command := shutil.which(cluster.submit_command):
        folder = quotable(Path(command).absolute().parent, "Link it into /usr/local/bin")
        if folder not in ("/usr/local/bin", "/usr/bin", "/bin"):
            configuration.replace(ENVIRONMENT, r':/bin"$', f':/bin:{folder}"')
    else:
        reminder = f"# EDIT: add the folder that holds {cluster.submit_command}.\nPATH:"
        configuration.replace(ENVIRONMENT, r"^PATH:", reminder)
    if settings := os.environ.get(cluster.settings_variable):
        configuration.texts[ENVIRONMENT] += (
            f"\n{cluster.settings_variable}: {json.dumps(settings)}\n"
        )

"""The commands of `flox site`. Each imports what it needs, so that `--help` is quick."""

from __future__ import annotations

import json
import os
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from flox.cli.endings import FAILED
from flox.core.errors import SettingsError

if TYPE_CHECKING:
    from flox.client.policy.rules import Policy

_policy = click.option(
    "--policy",
    "policy_file",
    envvar="FLOX_SITE_POLICY",
    metavar="FILE",
    help="The site's policy.  [default: $FLOX_SITE_POLICY]",
)


@click.group()
def site() -> None:
    """Look after a site's policy, audit log and privacy budget."""


@site.command()
@click.argument("folders", metavar="[FOLDER]...", nargs=-1, type=click.Path(path_type=Path))
@_policy
def check(folders: tuple[Path, ...], policy_file: str | None) -> None:
    """Try the policy and the data, and say what may run and what may leave.

    It tries the data in each FOLDER, or else all that it finds under the policy's data_roots.
    Run it as the user who runs the tasks. It changes nothing.
    """
    from flox.cli.site.explanation import explained
    from flox.cli.site.trial import SiteTrial

    policy = _read(policy_file, must_be_valid=True)
    trial = SiteTrial(policy, folders)
    click.echo(f"The policy in {policy.path} is valid.")
    sections = explained(policy) | {"The data": trial.data, "Problems": trial.problems}
    for heading, sentences in sections.items():
        if sentences:
            click.echo(f"\n{heading}")
        for sentence in sentences:
            click.echo(_wrapped(sentence))
    click.echo(f"\nThe site is {'not ' if trial.problems else ''}ready.")
    if trial.problems:
        sys.exit(FAILED)


@site.command()
@click.argument("line_id", metavar="[ID]", required=False)
@click.option("--run", "run_id", help="Show only the tasks of this run.")
@click.option("--last", type=click.IntRange(min=1), help="Show only so many of the latest tasks.")
@click.option("--json", "as_json", is_flag=True, help="Print each task whole, as a line of JSON.")
@_policy
def log(
    line_id: str | None,
    run_id: str | None,
    last: int | None,
    as_json: bool,
    policy_file: str | None,
) -> None:
    """Show what was asked of the site, and what left it.

    With the ID of a line, as an error at the controller gives it, show all of that task.
    """
    from flox.cli.site.records import in_brief, in_full, logged, totals

    lines = logged(_read(policy_file), line_id=line_id, run_id=run_id, last=last)
    for line in lines:
        click.echo(json.dumps(line) if as_json else in_full(line) if line_id else in_brief(line))
    if not (as_json or line_id):
        click.echo(totals(lines))


@site.command()
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@_policy
def budget(as_json: bool, policy_file: str | None) -> None:
    """Show how much of the privacy budget is spent, and on which runs."""
    from flox.cli.site.spending import Spending

    spending = Spending(_read(policy_file, must_be_valid=True))
    if as_json:
        click.echo(json.dumps(spending.figures()))
        return
    for sentence in (*spending.sentences(), *spending.by_run()):
        click.echo(_wrapped(sentence, bullet=""))


@site.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Also the runs that the log does not name.")
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@_policy
def purge(
    runs: tuple[str, ...], everything: bool, dry_run: bool, yes: bool, policy_file: str | None
) -> None:
    """Remove what runs have left here: their state, pieces of their models, and their code.

    With no RUN, that is every run in the audit log. The ledger and the log always stay. A run
    whose state is removed cannot simply go on.
    """
    from flox.cli.site.purge import leftovers, remove
    from flox.display.wording import size

    found = leftovers(_read(policy_file), runs, everything=everything)
    for path, count in found.items():
        click.echo(f"{size(count):>9}  {path}")
    if not found:
        click.echo("There is nothing to remove.")
    elif not dry_run:
        if sys.stdin.isatty() and not yes:
            click.confirm("Remove these?", abort=True)
        remove(found)
        click.echo(f"Removed {size(sum(found.values()))}. The ledger and the audit log stay.")


@site.command()
@_policy
def key(policy_file: str | None) -> None:
    """Print the fingerprint of the site's key, which its peers list under secure_aggregation.

    The key is made the first time, beside the policy. Run as root, it is given to the owner of the
    audit log, who runs the tasks.
    """
    from flox.client.secure.site_key import make_key, read_key
    from flox.secure.keys import fingerprint

    # The policy need not be valid yet: it may be waiting for the peers' fingerprints.
    policy = _read(policy_file)
    if not policy.key_file.exists():
        log = policy.audit_log
        try:
            make_key(
                policy.key_file,
                owned_like=log if log and log.exists() and os.geteuid() == 0 else None,
            )
        except OSError as error:
            raise SettingsError(f"{policy.key_file} cannot be made: {error.strerror}") from None
        click.echo(f"Made {policy.key_file}. Keep it secret. Its fingerprint is:", err=True)
    signing_key = read_key(policy.key_file)
    assert signing_key is not None
    click.echo(fingerprint(signing_key.public))


def _read(file: str | None, *, must_be_valid: bool = False) -> Policy:
    from flox.client.policy.reading import read_policy

    if not file:
        raise SettingsError("name the site's policy with --policy FILE, or set FLOX_SITE_POLICY")
    policy = read_policy(file)
    # A log still matters while its policy is broken or gone, but a misspelt name has none.
    is_known = policy.path.is_file() or (policy.audit_log and policy.audit_log.exists())
    if policy.mistake and (must_be_valid or not is_known):
        raise SettingsError(f"{policy.mistake}. Until this is mended, the site refuses every task")
    return policy


def _wrapped(sentence: str, bullet: str = "  - ") -> str:
    return textwrap.fill(
        sentence,
        width=100,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,  # A path stays whole.
        break_on_hyphens=False,
    )

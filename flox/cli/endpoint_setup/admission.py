"""Admitting a coordinator from another institution, whose tasks run as an unprivileged user."""

from __future__ import annotations

import json
import os
import re
import stat
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from flox.cli.endpoint_setup.configuration import POLICY
from flox.core.errors import SettingsError, warn

MAPPING = "identity_mapping.json"
#: Tasks can read the site's folder, but neither add to it nor remove from it.
SITE_FOLDER_MODE = 0o755

_USER_NAME = re.compile(r"[a-z0-9._+'-]+@[a-z0-9-]+(\.[a-z0-9-]+)+")


def identity_mapping(coordinators: Sequence[str], user: str) -> str:
    """Globus's mapping document. Literal matches are whole, and a dot in them is only a dot."""
    mappings = [
        {"source": source, "match": match, "literal": True, "output": user}
        for source, match in map(_identity, coordinators)
    ]
    document = {"DATA_TYPE": "expression_identity_mapping#1.0.0", "mappings": mappings}
    return json.dumps([document], indent=2) + "\n"


def _identity(text: str) -> tuple[str, str]:
    """The field of a Globus identity that `text` gives, and its value."""
    with suppress(ValueError):
        return "{id}", str(UUID(text))
    if text.isascii() and _USER_NAME.fullmatch(text.lower()):
        return "{username}", text.lower()
    raise SettingsError(
        "--coordinator must be one Globus identity, as `flox login` prints it: an id, or a user "
        f"name such as ada@example.edu. {text!r} is neither"
    )


class LocalUser:
    """The account under which a coordinator's tasks run. Only root can make one of these."""

    def __init__(self, name: str) -> None:
        if not hasattr(os, "geteuid") or os.geteuid() != 0:
            raise SettingsError(
                "--coordinator needs root, because Globus admits other identities only at an "
                "endpoint that root runs. For a site without root, see docs/globus.md in flox"
            )
        import pwd

        if not re.fullmatch(r"\w[\w.@-]*", name):
            raise SettingsError(f"--user must be the name of a local user, not {name!r}")
        try:
            self._record = pwd.getpwnam(name)
        except KeyError:
            raise SettingsError(
                f"there is no local user {name!r}. Make one with `useradd --create-home {name}`, "
                "or name another with --user"
            ) from None
        self.name = name
        if self._record.pw_uid == 0:
            raise SettingsError(
                f"--user {name} is root, whom no policy can bind. Name another user"
            )

    def check_can_work(self) -> None:
        home = self._record.pw_dir
        if not self._succeeds("test", "-d", home, "-a", "-w", home):
            raise SettingsError(
                f"the user {self.name} cannot write to its home folder {home}, where Globus and "
                "flox keep their state. Make that folder, or name another user with --user"
            )
        if not self._succeeds(sys.executable, "-c", "import flox.cli"):
            raise SettingsError(
                f"the user {self.name} cannot run flox with {sys.executable}. Install Python and "
                "flox in a folder that all users can read, such as /opt/flox, and not under /root"
            )

    def check_cannot_replace(self, folder: Path, what: str) -> None:
        """Refuse a folder that this user could alter, or swap by renaming one above it."""
        for path in dict.fromkeys(
            p for end in (folder, folder.resolve()) for p in (end, *end.parents)
        ):
            if not path.exists():
                continue
            status = path.stat()
            # In a folder like /tmp, a user can rename only what it owns.
            is_guarded = status.st_mode & stat.S_ISVTX and path != folder
            is_owned = status.st_uid == self._record.pw_uid
            if is_owned or (not is_guarded and self._succeeds("test", "-w", str(path))):
                raise SettingsError(
                    f"the user {self.name} can write to {path}, so its tasks could replace {what} "
                    f"in {folder}. Use a folder that only root can change"
                )

    def write_site_files(self, folder: Path, policy_text: str) -> None:
        """Write a policy that this user can only read, and logs to which it can only append."""
        from flox.client.policy.reading import read_policy

        file = folder / POLICY
        file.write_text(policy_text, encoding="utf-8")
        file.chmod(0o644)
        if not self._succeeds("test", "-r", str(file)):
            raise SettingsError(
                f"the user {self.name} cannot reach {folder}. Choose another --site-dir"
            )
        policy = read_policy(str(file))
        logs = [path for path in (policy.audit_log, policy.ledger) if path]
        for log in logs:
            log.touch()
            log.chmod(0o600)
            os.chown(log, self._record.pw_uid, self._record.pw_gid)
        if not _make_append_only(logs):
            warn(
                f"`chattr +a` does not work in {folder}, as is usual on NFS. So {self.name} cannot "
                "delete the audit log or the ledger, and flox only appends to them, but another "
                "program of that user could overwrite them"
            )

    def _succeeds(self, *command: str) -> bool:
        record = self._record
        try:
            return not subprocess.run(
                command,
                user=record.pw_uid,
                group=record.pw_gid,
                extra_groups=os.getgrouplist(self.name, record.pw_gid),
                cwd="/",
                env={"PATH": os.defpath},
                capture_output=True,
            ).returncode
        except OSError:
            return False


def _make_append_only(files: list[Path]) -> bool:
    with suppress(OSError):
        return not subprocess.run(["chattr", "+a", *files], capture_output=True).returncode
    return False

"""Noticing a Globus endpoint that was meant to have a policy, and whose workers lack it.

Globus starts workers even if it cannot read `user_environment.yaml`. The locked-down template
prevents that, but a site may have another template.
"""

from __future__ import annotations

import functools
import os
import re
from contextlib import suppress
from pathlib import Path

from flox.client.folders import POLICY_VARIABLE
from flox.client.guard import Guard
from flox.client.policy.loading import new_guard
from flox.core.disclosure import confidential

_NAMES_A_POLICY = re.compile(rf"^[^#\n]*{POLICY_VARIABLE}".encode(), re.MULTILINE)


def globus_guard() -> Guard:
    """The guard for a message. If the endpoint's policy has been lost, it refuses everything."""
    if POLICY_VARIABLE in os.environ or (folder := _endpoint_folder()) is None:
        return new_guard()
    variables, policy = b"", folder / "site_policy.yaml"
    with suppress(OSError):
        variables = (folder / "user_environment.yaml").read_bytes()
    if not (policy.exists() or _NAMES_A_POLICY.search(variables)):
        return new_guard()
    from flox.client.policy.reading import closed_policy
    from flox.client.policy.site_guard import SiteGuard

    mistake = (
        f"the endpoint{confidential(f' in {folder}')} has a policy, but its workers were started "
        "without it. Mend its user_environment.yaml, and restart it. To run without a policy, "
        "remove both site_policy.yaml and the variable's line"
    )
    return SiteGuard(closed_policy(policy, mistake))


@functools.cache
def _endpoint_folder() -> Path | None:
    """The worker's user endpoint has a folder of its own. This is that of its parent process."""
    if not (own_folder := os.environ.get("GLOBUS_COMPUTE_ENDPOINT_DIR")):
        return None
    import psutil

    with suppress(OSError, ValueError, psutil.Error):
        parent = psutil.Process(int(Path(own_folder, "daemon.pid").read_text())).ppid()
        for file in Path(own_folder).parent.glob("*/daemon.pid"):
            with suppress(OSError, ValueError):
                if int(file.read_text()) == parent:
                    return file.parent
    return None

"""The rules of a site. docs/site-policy.md explains each."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from flox.analysis.limits import MAX_CATEGORIES, MIN_CELL_COUNT, TABLE_SUFFIXES, Limits
from flox.client.folders import POLICY_VARIABLE
from flox.client.privacy.budget import EndpointBudget, Level
from flox.client.privacy.ledger import EndpointLedger
from flox.client.secure.rule import SecureRule
from flox.core.errors import FloxError, PolicyError
from flox.transfer.store import public_url


@dataclass(frozen=True, kw_only=True)
class SitePrivacy:
    """At the level "endpoint" the site adds this noise. At "record" these bound a DPSGD's."""

    level: Level = "endpoint"
    clip_norm: float | None = None
    noise_multiplier: float | None = None
    max_epsilon: float | None = None
    delta: float = 1e-5

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Policy:
    path: Path
    ledger: Path
    #: Why the file cannot be used, in which case everything is refused.
    mistake: str | None = None
    #: With every link resolved. None allows any folder.
    data_roots: tuple[Path, ...] | None = None
    stores: tuple[str, ...] = ()
    allow_shipped_code: bool = True
    #: Each as "module:name".
    allowed_code: tuple[str, ...] = ()
    min_samples: int = 0
    send_tracebacks: bool = False
    allow_auc: bool = False
    metrics: tuple[str, ...] | None = None
    min_cell_count: int | None = None
    max_categories: int | None = None
    columns: tuple[str, ...] | None = None
    alias: str | None = None
    #: The first moment at which tasks are refused.
    expires: datetime | None = None
    audit_log: Path | None = None
    privacy: SitePrivacy | None = None
    secure_aggregation: SecureRule | None = None

    @property
    def key_file(self) -> Path:
        return beside(self.path, ".key")

    @property
    def own_files(self) -> list[Path]:
        """The files that no task may touch, and that no purge removes."""
        return [path for path in (self.path, self.ledger, self.audit_log, self.key_file) if path]

    @property
    def limits(self) -> Limits:
        """The rules for statistics on tables."""
        return Limits(
            min_cell_count=self.min_cell_count or MIN_CELL_COUNT,
            max_categories=self.max_categories or MAX_CATEGORIES,
            columns=self.columns,
            suffixes=TABLE_SUFFIXES,
            has_privacy_rule=self.privacy is not None,
            masks_counts=self.secure_aggregation is not None,
        )

    def closure(self) -> PolicyError | None:
        """Why the site takes no task at all now, if it does not."""
        if self.mistake is not None:
            cause = f"every task is refused until this is mended: {self.mistake}"
            return PolicyError(POLICY_VARIABLE, cause)
        if self.expires and datetime.now(timezone.utc) >= self.expires:
            return PolicyError("expires", f"this site left the study at {self.expires.isoformat()}")
        return None

    def budget(self) -> EndpointBudget | None:
        if (privacy := self.privacy) is None:
            return None
        ledger = EndpointLedger(self.ledger)
        return EndpointBudget(ledger, privacy.level, privacy.delta, privacy.max_epsilon)

    def summary(self) -> dict[str, Any]:
        """The rules that are in force, as the controller may see them."""
        roots, stores = self.data_roots, list(map(public_url, self.stores))
        if not self.send_tracebacks:
            stores = [url if _is_remote(url) else "a folder" for url in stores]
        privacy = self.privacy and self.privacy.settings()
        if privacy and (budget := self.budget()) and (spent := budget.spent()) is not None:
            privacy["epsilon"] = spent
        shown = {
            "data_roots": roots if roots is None else self._paths(roots),
            "stores": stores or None,
            "allow_shipped_code": self.allow_shipped_code,
            "allowed_code": None if self.allow_shipped_code else list(self.allowed_code),
            "min_samples": self.min_samples or None,
            "send_tracebacks": self.send_tracebacks,
            "allow_auc": self.allow_auc or None,
            "metrics": None if self.metrics is None else list(self.metrics),
            "min_cell_count": self.min_cell_count,
            "max_categories": self.max_categories,
            "columns": None if self.columns is None else list(self.columns),
            "expires": self.expires and self.expires.isoformat(),
            "audit_log": self.audit_log is not None,
            "privacy": privacy,
            "key": self._fingerprint(),
            "secure_aggregation": (secure := self.secure_aggregation)
            and {"min_sites": secure.min_sites, "peers": sorted(secure.peers or ())},
        }
        return {rule: value for rule, value in shown.items() if value is not None}

    def _fingerprint(self) -> str | None:
        if not os.path.exists(self.key_file):  # noqa: PTH110  (it is false for a closed folder)
            return None
        with suppress(FloxError):
            from flox.client.secure.site_key import read_key
            from flox.secure.keys import fingerprint

            if key := read_key(self.key_file):
                return fingerprint(key.public)
        return None

    def _paths(self, paths: tuple[Path, ...]) -> list[str] | int:
        return list(map(str, paths)) if self.send_tracebacks else len(paths)


def beside(policy: Path, suffix: str) -> Path:
    """A file that goes by the policy's file itself, so that all the links to that share it."""
    real = Path(os.path.realpath(policy))
    return real.parent / f"{real.stem}{suffix}"


def _is_remote(url: str) -> bool:
    return "://" in url and not any(f"{scheme}://" in url for scheme in ("file", "local"))

"""Making the tasks of one run or check."""

from __future__ import annotations

import os
from pathlib import Path

from flox.backends.base import Task
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import Member
from flox.controller.setup.federation import Federation
from flox.core.config import Config
from flox.core.messages import Kind, Request
from flox.core.seeds import derive_seed
from flox.core.state_versions import Upkeep
from flox.core.weights import size_in_bytes
from flox.runs.checkpoints import Checkpoint
from flox.runs.directory import JOURNAL
from flox.transfer.broadcast import Broadcast

#: Stands for the size of a model that the controller has not seen yet.
_UNKNOWN_MODEL_BYTES = 2**32


class TaskMaker:
    def __init__(
        self, federation: Federation, run_id: str, total_rounds: int, run_dir: Path | None = None
    ) -> None:
        self._federation = federation
        self._run_id = run_id
        self._total_rounds = total_rounds
        self._run_dir = run_dir
        self._program = federation.program()

    def training(
        self,
        member: Member,
        handout: RoundModel,
        config: Config,
        *,
        state_version: str | None,
        upkeep: Upkeep,
        repeat: int = 0,
    ) -> Attempt:
        """The member's first attempt at a task. `repeat` counts its earlier ones in the round."""
        if repeat:
            config = config | {"seed": derive_seed(config["seed"], repeat)}
        # The same after a restart, so that a backend can find work that it had sent.
        name = f"{handout.round}-{member.index}"
        request = self._request(
            f"{name}-{member.share}-{repeat}" if member.share or repeat else name,
            "train",
            member,
            config,
            state_version,
            upkeep,
        )
        journal, model = self._run_dir and self._run_dir / JOURNAL, handout.broadcast
        may_wait = self._federation.schedule.round_timeout is None
        return Attempt(member, Task(request, self._program, model, model.size, journal, may_wait))

    def errand(
        self,
        kind: Kind,
        member: Member,
        at: Checkpoint,
        model: Broadcast | None = None,
        orders: Config | None = None,
    ) -> Attempt:
        """A task that no later one builds on. It finds the endpoint as it was `at` that point."""
        config = self.config_for(member, at.config, at.round) | (orders or {})
        if kind == "evaluate":
            config["split"] = "test"
        version = at.endpoint_states.get(member.name)
        request = self._request(os.urandom(6).hex(), kind, member, config, version, None)
        sizes = {
            "initial": _UNKNOWN_MODEL_BYTES,
            "local": size_in_bytes(at.weights) + 1,
            "train": model.size if model else 0,
        }
        return Attempt(member, Task(request, self._program, model, sizes.get(kind, 0)))

    def config_for(self, member: Member, shared: Config, number: int) -> Config:
        federation = self._federation
        return federation.roster.config_for(
            member, shared, round=number, total_rounds=self._total_rounds, seed=federation.seed
        )

    def _request(
        self,
        name: str,
        kind: Kind,
        member: Member,
        config: Config,
        state_version: str | None,
        upkeep: Upkeep | None,
    ) -> Request:
        return Request(
            task_id=f"{self._run_id}-{name}",
            kind=kind,
            config=config,
            run_id=self._run_id,
            run_dir=str(self._run_dir) if self._run_dir else None,
            state_dir=member.endpoint.state_dir,
            state_version=state_version,
            state_upkeep=upkeep,
            timeout=None if kind in ("probe", "echo") else self._federation.schedule.timeout,
        )

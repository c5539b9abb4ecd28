"""The contract of an operation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from flox.client.client import Client
from flox.client.context import TaskContext
from flox.client.secure.rule import SecureRule
from flox.core.config import Config
from flox.core.dpsgd import DPSGD
from flox.core.messages import Request
from flox.core.trainer import Trainer
from flox.core.weights import Weights

T = TypeVar("T")


@dataclass(frozen=True)
class TaskInputs:
    """What an operation has to work with at the endpoint."""

    request: Request
    #: What the user's code sees. Its config has the model, if one came, under "weights".
    task: TaskContext = field(default_factory=TaskContext)
    #: The user's objects, built anew for this task.
    objects: dict[str, Any] = field(default_factory=dict)
    secure_rule: SecureRule = field(default_factory=SecureRule)

    @property
    def client(self) -> Client:
        return self.objects["client"]  # type: ignore[no-any-return]

    @property
    def trainer(self) -> Trainer:
        return self.objects["trainer"]  # type: ignore[no-any-return]

    @property
    def record_privacy(self) -> DPSGD | None:
        """The trainer's, if the task has a trainer."""
        return self.trainer.record_privacy if "trainer" in self.objects else None


class Output(NamedTuple):
    """What an operation sends back: values that travel as JSON, and arrays if it has any."""

    result: dict[str, Any]
    arrays: Weights | None = None


class ReplySize(NamedTuple):
    """The bytes of arrays in a reply: what backends prepare for, and the most that is taken."""

    expected: int = 0
    limit: int = 0


@dataclass(frozen=True)
class Operation(ABC, Generic[T]):
    """One thing that an endpoint can be asked to do, and the checks that its reply must pass.

    Its fields are its arguments, and travel as JSON. `prepare` and `perform` run at the endpoint.
    `reply_size` and `accept` run on the controller.
    """

    #: Its name in requests, in tasks.csv and in a site's audit log.
    kind: ClassVar[str]
    #: What its reply gives away. A site's policy has rules for each kind, and refuses any other.
    release: ClassVar[str]
    #: Whether the model travels with the request.
    takes_model: ClassVar[bool] = False
    #: Whether it works on the data, with the user's objects that came with it, such as a trainer.
    runs_user_code: ClassVar[bool] = True
    #: If the user's code puts metrics in its result: how the names of their columns begin.
    metrics_prefix: ClassVar[str | None] = None
    #: Ends the error for a reply that is past its limit.
    size_advice: ClassVar[str] = ""

    def reply_size(self, model: Weights, extras: Weights) -> ReplySize:
        """The size of the arrays that come back. By default, none may."""
        return ReplySize()

    def prepare(self, inputs: TaskInputs) -> None:
        """Set the task and its config up. A site's policy sees the outcome before `perform`."""

    @abstractmethod
    def perform(self, inputs: TaskInputs) -> Output:
        """Do the work. Raising `WeightsError` rejects the task, and anything else is an error."""

    @abstractmethod
    def accept(self, result: dict[str, Any], arrays: Weights, model: Weights) -> T:
        """The value of a reply, which is not to be trusted. Raises `WeightsError` to reject it."""

    def previews(self, config: Config) -> Sequence[Operation[Any]]:
        """The operations that this one tries out. If a site would refuse one, it refuses this."""
        return ()

    @property
    def sends_extras(self) -> bool:
        """Whether it is known beforehand that a strategy's arrays come back beside the model."""
        return False

    @property
    def plans_steps(self) -> bool:
        """Whether flox chose `local_steps`, so that a site may raise a number that is too low."""
        return False

"""Getting a run's models to its endpoints in the fewest bytes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from flox.client.operations.evaluate import Evaluate
from flox.client.operations.train import Train
from flox.compression.compressor import Compressor
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import Member
from flox.core.messages import Delivery
from flox.core.seeds import derive_seed
from flox.core.weights import Array, Weights, as_section, section, size_in_bytes
from flox.runs.checkpoints import Checkpoint
from flox.strategies.server_step import RESIDUAL

#: An endpoint whose cache keeps missing gets whole models for 0, 1, 3 ... 63 rounds.
_MOST_DOUBLINGS = 6


@dataclass
class _Holder:
    """What the controller believes of one endpoint's cache."""

    member: Member
    #: The round of the model that it has.
    round: int | None = None
    #: Whether it was told to keep a model, and has not given it up since.
    has_files: bool = False
    misses_in_a_row: int = 0
    #: Its cache is not relied on for the models of earlier rounds.
    trusted_from: int = 0


class ModelSupply:
    """Makes a run's `RoundModel`s, and gives each task only what its endpoint lacks of one.

    What it believes of the caches decides which bytes travel, and never a result. By default it
    serves no run, and every task gets the whole model.
    """

    def __init__(
        self,
        compressor: Compressor | None = None,
        *,
        seed: int = 0,
        last_round: int = 0,
        trains_twice: bool = False,
    ) -> None:
        self.compressor = compressor
        self._seed = seed
        self._last_round = last_round
        #: Whether an endpoint may train from one model several times in a row.
        self._trains_twice = trains_twice
        self._holders: dict[str, _Holder] = {}
        #: The latest changes, by the round that made each. Together they are less than a model.
        self._changes: dict[int, Array] = {}
        self._scored: RoundModel | None = None

    def compressed(self, before: Checkpoint, done: Checkpoint) -> Checkpoint:
        """The checkpoint after a step, with the model that the endpoints will decode."""
        if (compressor := self.compressor) is None:
            return done
        seed = derive_seed(self._seed, done.round, "rounding")
        residual = section(before.strategy_state, RESIDUAL)
        self._changes[done.round], weights, residual = compressor.encode_step(
            before.weights, done.weights, seed, residual
        )
        while sum(change.size for change in self._changes.values()) > size_in_bytes(weights):
            del self._changes[min(self._changes)]
        state = done.strategy_state | as_section(RESIDUAL, residual)
        return replace(done, weights=weights, strategy_state=state)

    @contextmanager
    def for_scoring(self, at: Checkpoint) -> Iterator[RoundModel]:
        """The checkpoint's model. If a round follows, it stays open for that one's training."""
        self._close_scored()
        model = RoundModel(at.round, at.weights)
        if at.round < self._last_round:
            self._scored = model
            yield model
        else:
            with closing(model):
                yield model

    def for_training(self, before: Checkpoint, extras: Weights) -> RoundModel:
        """The model of the round after `before`. The caller closes it."""
        if self._scored and self._scored.weights is not before.weights:
            self._close_scored()
        encoded = extras
        if self.compressor:
            seed = derive_seed(self._seed, before.round, "extras")
            encoded, extras = self.compressor.encode_extras(before.weights, extras, seed)
        scored, self._scored = self._scored, None
        if scored and not extras:
            return scored
        return RoundModel(before.round, before.weights, extras, encoded, plain=scored)

    def prepare(self, attempt: Attempt) -> None:
        """Change a task that carries the whole model into one that carries what is needed."""
        member, model = _place_of(attempt), attempt.model
        if self.compressor:
            self._ask_for_compression(attempt, self.compressor)
        keep = self._will_need_model(attempt)
        if (holder := self._holders.get(member.name)) is None:
            if not keep:
                return
            holder = self._holders[member.name] = _Holder(member)
        held = holder.round if self._can_build_on(holder, model) else None
        sent = model.broadcast if held is None else model.since(held, self._changes)
        # Another share of the endpoint may be about to read it.
        attempt.keeps_model = keep = keep or (held is not None and attempt.member.shares > 1)
        attempt.bytes_saved = model.broadcast.size - sent.size
        if member.backend.shares_model and not self.compressor:
            attempt.bytes_offset = -attempt.bytes_saved  # What a link would carry.
        elif keep or holder.has_files:
            holder.has_files = True
            delivery = Delivery(
                round=model.made_in,
                digest=model.digest,
                is_whole=held is None,
                holder=member.name,
                keep=keep,
            )
            task = attempt.task
            attempt.task = replace(
                task, model=sent, request=replace(task.request, delivery=delivery)
            )

    def note(self, attempt: Attempt) -> None:
        """Learn from a task that its endpoint has carried out."""
        holder = self._holders.get(_place_of(attempt).name)
        if holder is None or attempt.task.model is None:
            return
        made_in, delivery = attempt.model.made_in, attempt.task.request.delivery
        if attempt.has_missed and holder.trusted_from <= made_in:
            holder.trusted_from = made_in + 2 ** min(holder.misses_in_a_row, _MOST_DOUBLINGS)
            holder.misses_in_a_row += 1
        elif delivery and not delivery["is_whole"]:
            holder.misses_in_a_row = 0
        if attempt.keeps_model:
            holder.round = max(holder.round or 0, made_in)
        else:
            holder.round, holder.has_files = None, False

    @contextmanager
    def serving(self, run_id: str) -> Iterator[None]:
        """However the block ends, have the models removed that endpoints still keep."""
        try:
            yield
        finally:
            self._close_scored()
            self._changes.clear()
            members = [holder.member for holder in self._holders.values() if holder.has_files]
            for backend, state_dir in {(m.backend, m.endpoint.state_dir) for m in members}:
                backend.drop_models(state_dir, run_id)

    def _ask_for_compression(self, attempt: Attempt, compressor: Compressor) -> None:
        task, model, seed = attempt.task, attempt.model, None
        if attempt.operation.release == Train.release and task.update_size:
            seed = derive_seed(attempt.configs[0]["seed"], "rounding")
            attempt.compressor = compressor
            size = compressor.expected_update_bytes(model.weights, model.extras)
            task = replace(task, update_size=size + model.header_bytes)
        terms = compressor.to_json(model.weights) | {"seed": seed}
        attempt.task = replace(task, request=replace(task.request, compression=terms))

    def _will_need_model(self, attempt: Attempt) -> bool:
        """Whether a later task of the endpoint will work on this model, or build on it."""
        rounds_left = self._last_round - attempt.model.made_in
        if attempt.keys[0].kind == Evaluate.kind:  # As asked, whether masked or in a group.
            return rounds_left > 0
        is_followed = rounds_left > 1 or any(config.get("evaluate") for config in attempt.configs)
        return self._trains_twice or (self.compressor is not None and is_followed)

    def _can_build_on(self, holder: _Holder, model: RoundModel) -> bool:
        if holder.round is None or model.made_in < max(holder.round, holder.trusted_from):
            return False
        return holder.round == model.made_in or holder.round + 1 in self._changes

    def _close_scored(self) -> None:
        if self._scored:
            self._scored.close()
            self._scored = None


def _place_of(attempt: Attempt) -> Member:
    """Whose cache the task reads. A member that travels alone may have the group's too."""
    member, group = attempt.member, attempt.member.group
    return group if group and group.endpoint.state_dir == member.endpoint.state_dir else member

"""Calling a `ClientApp` with the messages of Flower's FedAvg, and reading its replies."""

from __future__ import annotations

import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from flox.client.operations.results import MAX_RESULT_ENTRIES
from flox.core.arguments import check_kind
from flox.core.config import Config
from flox.core.errors import FloxError, SettingsError, WeightsError, suggest
from flox.core.trainer import Evaluation, Update
from flox.core.weights import Weights
from flox.trainers.flower.configs import flattened, overriding_keys, scalar_config
from flox.trainers.flower.contexts import load_context, save_context
from flox.trainers.flower.conversion import (
    as_record,
    evaluation_of,
    named_weights,
    update_of,
    weights_like,
)

#: Flower cuts a reply's lifetime to what is left of this, in seconds. flox has its own deadlines.
_LIFETIME = 10**9
#: How the names of the records begin in the messages of an app that was made from a `client_fn`.
_OLDER_RECORDS = {"train": "fit", "evaluate": "evaluate", "get_parameters": "getparameters"}


@dataclass(frozen=True)
class MessageLayout:
    """The keys and configs of an app's messages, named as in Flower's `FedAvg` and `start`."""

    arrayrecord_key: str = "arrays"
    configrecord_key: str = "config"
    weighted_by_key: str = "num-examples"
    #: None stands for the run config, from which most servers take theirs.
    train_config: Config | None = None
    evaluate_config: Config | None = None

    @classmethod
    def from_dict(cls, given: Config) -> MessageLayout:
        known = [field.name for field in fields(cls)]
        for key, value in given.items():
            if key not in known:
                raise SettingsError(f"messages has the key {key!r}. {suggest(key, known)}")
            kind, wanted = (dict, "a dict") if key.endswith("_config") else (str, "a text")
            check_kind(f"messages: {key}", value, kind, wanted, optional=kind is dict)
        return cls(**given)


def has_client_fn(app: Any) -> bool:
    return app._call is not None


def can_evaluate(app: Any) -> bool:
    return has_client_fn(app) or any(name.startswith("evaluate.") for name in app._registered_funcs)


def message_type(app: Any, kind: str) -> str:
    """The type of message that reaches the app's function for `kind`, whatever its action."""
    found = [name for name in app._registered_funcs if name.startswith(f"{kind}.")]
    if has_client_fn(app) or f"{kind}.default" in found:
        return kind
    if len(found) != 1:
        among = f" to choose among {', '.join(found)}" if found else ""
        raise SettingsError(f"the ClientApp has no function under @app.{kind}(){among}")
    return str(found[0])


@dataclass(frozen=True)
class AppCaller:
    """Calls a `ClientApp` for one task, through its lifespan and its mods."""

    app: Any
    layout: MessageLayout
    run_config: Config
    config: Config

    def train(self, weights: Weights) -> Update:
        reply = self._call("train", weights)
        trained = weights_like(weights, _arrays_in(reply), "the ClientApp")
        return update_of(trained, *self._rows_and_metrics(reply))

    def evaluate(self, weights: Weights) -> Evaluation:
        return evaluation_of(*self._rows_and_metrics(self._call("evaluate", weights)))

    def own_weights(self) -> Weights:
        """What the client of a `client_fn` has before training. Other apps have nothing."""
        if not has_client_fn(self.app):
            return {}
        arrays = _arrays_in(self._call("get_parameters", {}))
        return named_weights([a.numpy() for a in arrays.values() if a.data], "get_parameters")

    def _call(self, kind: str, weights: Weights) -> Any:
        """The content of the app's reply."""
        from flwr.app import ConfigRecord, Message, Metadata, RecordDict

        keys = [self.layout.arrayrecord_key, self.layout.configrecord_key]
        if has_client_fn(self.app):
            keys = [f"{_OLDER_RECORDS[kind]}ins.{name}" for name in ("parameters", "config")]
        config, node = (
            ConfigRecord(self._message_config(kind)),
            self.config.get("endpoint_index", 0),
        )
        content = RecordDict({keys[0]: as_record(weights), keys[1]: config})
        metadata = Metadata(
            run_id=0,
            message_id="",
            src_node_id=0,
            dst_node_id=node,
            reply_to_message_id="",
            group_id=str(self.config.get("round", "")),
            created_at=time.time(),
            ttl=_LIFETIME,
            message_type=message_type(self.app, kind),
        )
        run_config = _AppConfig(self.run_config | flattened(overriding_keys(self.config)))
        context = load_context(node, _AppConfig(scalar_config(self.config)), run_config)
        try:
            reply = self.app(Message(content=content, metadata=metadata), context)
        except KeyError as error:
            _explain(error, content, config, context)
            raise
        if not isinstance(reply, Message):
            raise FloxError(f"the ClientApp must return a Message, not {type(reply).__name__}")
        if reply.has_error():
            raise FloxError(f"the ClientApp replied error {reply.error.code}: {reply.error.reason}")
        status = reply.content.get(f"{_OLDER_RECORDS[kind]}res.status", {})
        if status.get("code") and kind != "get_parameters":
            raise FloxError(f"the client replied status {status['code']}: {status['message']}")
        save_context(context)
        return reply.content

    def _message_config(self, kind: str) -> Config:
        own = getattr(self.layout, f"{kind}_config", None)
        given = overriding_keys(self.config)
        # A record holds lists of one type, though the config of a `NumPyClient` holds none.
        lists = {key: v for key, v in given.items() if _is_plain_list(v)}
        return {
            **(scalar_config(self.run_config) if own is None else own),
            **flattened(given),
            **({} if has_client_fn(self.app) else lists),
            **scalar_config({"round": self.config.get("round")}),
        }

    def _rows_and_metrics(self, content: Any) -> tuple[int, Config]:
        records, key = list(content.metric_records.values()), self.layout.weighted_by_key
        if has_client_fn(self.app):
            key = "num_examples"
            records += [r for name, r in content.config_records.items() if "res.metrics" in name]
        metrics = {name: value for record in records[::-1] for name, value in record.items()}
        rows = metrics.pop(key, None)
        if not isinstance(rows, int | float) or rows % 1:
            raise WeightsError(
                f"the ClientApp's reply needs a MetricRecord with a whole number under {key!r}. "
                'If it has another key, give FlowerTrainer messages={"weighted_by_key": ...}'
            )
        return int(rows), _with_lists_spread(metrics)


class _AppConfig(dict[str, Any]):
    """A dict that shows itself in the traceback of a missing key, as Flower's records do."""

    def __missing__(self, key: str) -> Any:
        raise KeyError(key)


def _explain(error: KeyError, content: Any, config: Any, context: Any) -> None:
    """If the app missed a key in what flox gave it, raise an error that says what to pass."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    holder, key = frame.f_locals.get("self"), str(error)
    holder = getattr(holder, "recorddict", holder)  # As behind `content.array_records`.
    setting = f"Give the controller config={{{key}: ...}}"
    for given, place, advice in (
        (config, "the message's config", setting),
        (context.run_config, "run_config", f"{setting}, or add it to the app's pyproject.toml"),
        (context.node_config, "node_config", f"Give each endpoint config={{{key}: ...}}"),
        (
            content,
            f"the message, which has {' and '.join(map(repr, content))}",
            f"Give FlowerTrainer messages={{'arrayrecord_key': {key}}} if it is the model, or "
            f"messages={{'configrecord_key': {key}}} if it is the config",
        ),
    ):
        if holder is given:
            raise SettingsError(f"the ClientApp reads {key} from {place}. {advice}") from error


def _arrays_in(content: Any) -> Any:
    if len(records := list(content.array_records.values())) != 1:
        raise WeightsError(f"the ClientApp's reply must have one ArrayRecord, not {len(records)}")
    return records[0]


def _is_plain_list(value: object) -> bool:
    kinds = set(map(type, value)) if isinstance(value, list) else {None}
    return len(kinds) <= 1 and kinds <= {bool, int, float, str}


def _with_lists_spread(metrics: Mapping[str, Any]) -> Config:
    """Each number of a list as `name/0`, `name/1` and so on, while a row has room for them."""
    spread: Config = {}
    for name, value in metrics.items():
        if isinstance(value, list) and len(spread) + len(value) <= MAX_RESULT_ENTRIES // 2:
            spread |= {f"{name}/{place}": number for place, number in enumerate(value)}
        else:
            spread[name] = value
    return spread

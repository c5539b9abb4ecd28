"""The members' replies, as they travel back among the arrays of a group's reply."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flox.client.operations.results import MAX_RESULT_ENTRIES
from flox.core.errors import WeightsError
from flox.core.messages import MAX_REPLY_CHARACTERS, Reply, is_state_version
from flox.core.weights import Array

#: The names of the extras that travel beside the sum. The members' replies are among them, since
#: arrays may have any size, and every backend can move them.
REPLIES, REMAINDERS, OWN_ARRAYS = "flox_replies", "flox_remainders", "flox_own"

_decoder = json.JSONDecoder()


def pack_replies(replies: Sequence[Sequence[Reply]]) -> Array:
    """A line for each attempt of each member: the member's number, and its reply.

    Most of a good result is the same for all members. So the first line has a pattern, with the
    keys whose values differ. A result that fits it is just its state's version and those values.
    """
    good = [r.result for attempts in replies for r in attempts if r.status == "ok"]
    pattern = next((result for result in good if len(result) <= MAX_RESULT_ENTRIES), {})
    alike = [result for result in good if result.keys() == pattern.keys()]
    differing = [key for key in pattern if not _is_constant([result[key] for result in alike])]

    def text_of(reply: Reply) -> str:
        if reply.status == "ok" and reply.result.keys() == pattern.keys():
            return json.dumps([reply.state_version, *map(reply.result.get, differing)])
        return reply.encode()

    lines = [json.dumps([pattern | dict.fromkeys(differing), differing])]
    lines += (f"{n} {text_of(reply)}" for n, attempts in enumerate(replies) for reply in attempts)
    return np.frombuffer("".join(f"{line}\n" for line in lines).encode(), np.uint8)


def _is_constant(values: Sequence[object]) -> bool:
    first = values[0]
    is_plain = first is None or type(first) in (str, int, bool)
    return is_plain and all(type(value) is type(first) and value == first for value in values)


def unpack_replies(packed: Array | None, members: int, most_attempts: int) -> list[list[Reply]]:
    """The inverse of `pack_replies`. The bytes need not be trusted."""
    if packed is None:
        raise WeightsError("the members' replies are missing")
    lines = _lines(packed.tobytes().decode(errors="replace"))
    pattern, differing = _pattern_in(next(lines, ""))
    replies: dict[str, list[Reply]] = {str(number): [] for number in range(members)}
    for line in lines:
        number, _, text = line.partition(" ")
        if (earlier := replies.get(number)) is None or len(earlier) == most_attempts:
            raise WeightsError(f"it has a reply that was not asked for, from member {number!r:.20}")
        if earlier and not earlier[-1].may_be_retried:
            raise WeightsError(f"it has two results from member {number}")
        earlier.append(_filled(pattern, differing, text) if text[:1] == "[" else Reply.decode(text))
    return list(replies.values())


def _pattern_in(line: str) -> tuple[dict[str, Any], list[str]]:
    match _parsed(line):
        case [dict(pattern), list(differing)] if len(pattern) <= MAX_RESULT_ENTRIES:
            if all(type(key) is str and key in pattern for key in differing):
                return pattern, differing
    raise WeightsError("the pattern of its members' results is malformed")


def _filled(pattern: dict[str, Any], differing: list[str], text: str) -> Reply:
    match _parsed(text):
        case [version, *values] if len(values) == len(differing) and is_state_version(version):
            result = pattern.copy()
            result.update(zip(differing, values, strict=True))
            return Reply("ok", "", "", result, version)
    raise WeightsError("a member's result does not fit the pattern of the others")


def _parsed(text: str) -> object:
    try:
        return _decoder.raw_decode(text)[0] if len(text) <= 2 * MAX_REPLY_CHARACTERS else None
    except (ValueError, RecursionError):
        return None


def _lines(text: str) -> Iterator[str]:
    """One at a time, so that a text of nothing but line breaks costs no memory."""
    start = 0
    while (end := text.find("\n", start)) >= 0:
        yield text[start:end]
        start = end + 1

"""YAML's syntax as a tree of nodes, within limits that hold however aliases multiply it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import yaml

from flox.core.yaml.entry import PlacedError

# An alias counts as all that it stands for.
MAX_VALUES = 500_000
MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 100

# PyYAML's own parser explains a mistake better than libyaml, and takes `{layers:[2, 3]}`.
# It is twenty times as slow, so it reads only what a person could have typed.
_MOST_TYPED_CHARACTERS = 1 << 16
_FAST_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(slots=True)
class Node:
    """A mapping, list or scalar as it stands in the file, before it is given a meaning."""

    kind: Literal["scalar", "list", "mapping"]
    tag: str | None
    #: From 0.
    line: int
    #: Where it starts and ends in the text. Of a list or a mapping, only the start is known.
    start: int
    end: int
    text: str = ""
    quoted: bool = False
    #: Whether it is in brackets or braces.
    flow: bool = False
    #: A mapping's keys and values alternate.
    children: list[Node] = field(default_factory=list)


def compose(text: str, origin: Callable[[int], str]) -> Node | None:
    """The one document in `text`, if any. `origin` names a line for a message."""
    yaml.reader.Reader(text)  # It refuses control characters, and says where they are.
    loader = yaml.BaseLoader if len(text) <= _MOST_TYPED_CHARACTERS else _FAST_LOADER
    documents = _Composer(yaml.parse(text, loader), origin).documents()
    first, second = next(documents, None), next(documents, None)
    if second is not None:
        raise PlacedError(f"{origin(second.line)}: a second document starts here; remove the `---`")
    return first


def past_the_limits(values: int, characters: int, depth: int = 0) -> str | None:
    """The limit that this much breaks, in words."""
    if values > MAX_VALUES:
        return f"the limit of {MAX_VALUES:,} values"
    if characters > MAX_CHARACTERS:
        return f"the limit of {MAX_CHARACTERS:,} characters"
    return f"the limit of {MAX_DEPTH} levels of nesting" if depth > MAX_DEPTH else None


@dataclass(frozen=True, slots=True)
class _Anchored:
    node: Node
    values: int
    characters: int
    levels: int


class _Composer:
    """Builds nodes and counts them as it goes, which PyYAML cannot, so that a refusal is quick."""

    def __init__(self, events: Iterator[Any], origin: Callable[[int], str]) -> None:
        self._events = events
        self._origin = origin
        #: None while the anchor's own value is being read.
        self._anchors: dict[str, _Anchored | None] = {}
        self._values = self._characters = 0

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node, _ = self._node(event, depth=0)
                if node.kind != "scalar" or node.text:
                    yield node

    def _node(self, event: Any, depth: int, *, is_key: bool = False) -> tuple[Node, int]:
        """The node that starts with `event`, and how many levels it has below it."""
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.anchor in self._anchors:
            raise self._error(event, f"the anchor &{event.anchor:.60} is defined twice")
        if event.anchor is not None:
            self._anchors[event.anchor] = None
        values, characters, levels = self._values, self._characters, 0
        start = event.start_mark
        node = Node("scalar", event.tag, start.line, start.index, event.end_mark.index)
        if isinstance(event, yaml.ScalarEvent):
            node.text, node.quoted = event.value, bool(event.style)
        self._count(event, 0 if is_key else 1, len(node.text), depth)

        if isinstance(event, yaml.CollectionStartEvent):
            node.kind = "mapping" if isinstance(event, yaml.MappingStartEvent) else "list"
            node.flow = bool(event.flow_style)
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                is_key = node.kind == "mapping" and len(node.children) % 2 == 0
                child, below = self._node(inner, depth + 1, is_key=is_key)
                node.children.append(child)
                levels = max(levels, below + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = _Anchored(
                node, self._values - values, self._characters - characters, levels
            )
        return node, levels

    def _alias(self, event: Any, depth: int) -> tuple[Node, int]:
        if event.anchor not in self._anchors:
            raise self._error(
                event,
                f"*{event.anchor:.60} is an alias, but no anchor above has that name. "
                "Put text that starts with * in quotes",
            )
        if (anchored := self._anchors[event.anchor]) is None:
            raise self._error(event, f"&{event.anchor:.60} refers to itself")
        self._count(event, max(1, anchored.values), anchored.characters, depth + anchored.levels)
        return anchored.node, anchored.levels

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        if limit := past_the_limits(self._values, self._characters, depth):
            raise self._error(event, f"with any aliases written out, this is past {limit}")

    def _error(self, event: Any, message: str) -> PlacedError:
        return PlacedError(f"{self._origin(event.start_mark.line)}: {message}")

"""A value as a tree of digests, which shows where two values differ."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

#: The keys that lead from a node to one below it.
Place: TypeAlias = tuple[str, ...]

MOST_CHILDREN = 1_000


class Node(NamedTuple):
    digest: str
    children: Mapping[str, Node] | None = None
    #: Whether each key has a meaning of its own, as an attribute has and an entry of a log has not.
    has_named_keys: bool = False
    is_code: bool = False
    #: Whether it holds something that only this process has, such as a lock or a connection.
    is_live: bool = False


def digest_of(*parts: object) -> str:
    """`parts` must have the same `repr` in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def leaf(*parts: object) -> Node:
    return Node(digest_of(*parts))


def branch(children: Mapping[str, Node], *, has_named_keys: bool = True) -> Node:
    digest = digest_of([(key, child.digest) for key, child in children.items()])
    is_kept = has_named_keys or len(children) <= MOST_CHILDREN
    is_live = any(child.is_live for child in children.values())
    return Node(digest, children if is_kept else None, has_named_keys, is_live=is_live)


def differing(
    before: Node | None, after: Node | None, place: Place = ()
) -> Iterator[tuple[Place, bool]]:
    """The deepest places that differ, each with whether it is code that was replaced."""
    if before and after and before.digest == after.digest:
        return
    old, new = before and before.children, after and after.children
    if before and old and new and (before.has_named_keys or old.keys() == new.keys()):
        for key in {**old, **new}:
            yield from differing(old.get(key), new.get(key), (*place, key))
    else:
        yield place, bool(before and after and before.is_code)


def without(node: Node, places: Collection[Place]) -> Node:
    if not places or node.children is None:
        return node
    below = defaultdict(list)
    for key, *rest in filter(None, places):
        below[key].append(tuple(rest))
    kept = {k: without(c, below[k]) for k, c in node.children.items() if () not in below[k]}
    return branch(kept)

"""A value as a tree of digests, which shows where two values differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from flox.transfer.code.bytecode import digest_of

#: The keys that lead from a node to one below it.
Place: TypeAlias = tuple[str, ...]

MOST_CHILDREN = 1_000


class DigestNode(NamedTuple):
    """The digest of a value, with the nodes of its parts where those are kept."""

    digest: str
    children: Mapping[str, DigestNode] | None = None
    #: Whether each key has a meaning of its own, as an attribute has and an entry of a log has not.
    has_named_keys: bool = False
    is_code: bool = False
    #: Whether it holds something that only this process has, such as a lock or a connection.
    is_process_local: bool = False


def leaf(*parts: object) -> DigestNode:
    return DigestNode(digest_of(*parts))


def branch(children: Mapping[str, DigestNode], *, has_named_keys: bool = True) -> DigestNode:
    digest = digest_of([(key, child.digest) for key, child in children.items()])
    is_kept = has_named_keys or len(children) <= MOST_CHILDREN
    local = any(child.is_process_local for child in children.values())
    return DigestNode(digest, children if is_kept else None, has_named_keys, is_process_local=local)


def merged(nodes: list[DigestNode]) -> DigestNode:
    return nodes[0] if len(nodes) == 1 else branch({str(i): node for i, node in enumerate(nodes)})


def differing(
    before: DigestNode | None, after: DigestNode | None, place: Place = ()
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


def without(node: DigestNode, places: Collection[Place]) -> DigestNode:
    if not places or node.children is None:
        return node
    below = defaultdict(list)
    for key, *rest in filter(None, places):
        below[key].append(tuple(rest))
    kept = {k: without(c, below[k]) for k, c in node.children.items() if () not in below[k]}
    return branch(kept)

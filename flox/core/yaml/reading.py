"""YAML as people type and save it, read into entries.

PyYAML parses. Scalars are typed here, because its YAML 1.1 rules make `1e-3` a string,
`1:00:00` a number and `010` eight. What YAML reads otherwise than it was probably meant, such
as a repeated key or `[1,000]`, is refused.
"""

from __future__ import annotations

import codecs
import math
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from flox.core.yaml.entry import Entry, PlacedError
from flox.core.yaml.nodes import Node, compose

MAX_FILE_BYTES = 2 * 2**20
MAX_KEY_CHARACTERS = 1000
_SHOWN_OF_A_KEY_PATH = 200

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
# `0,01` and `1,000`. Unlike `0,1` or `64,128`, these cannot be meant as several numbers.
_NUMBER_WITH_COMMA = re.compile(r"[-+]?(?:0|[1-9][0-9.]*)(?:,[0-9]{3})*,0[0-9][-+0-9.,eE]*")
# `num_samples: 1.000`, where the point may group thousands.
_COUNT_WITH_POINT = re.compile(
    r"(.*_)?(samples|steps|epochs|rounds|count|endpoints?|(batch|buffer)_size): "
    r"[1-9][0-9]{0,2}\.000"
)
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{2}0")
#: On its own, `[50,100]` is more likely the sizes of two layers.
_FEW_THOUSANDS = re.compile(r"[1-9],[0-9]{2}0")
_SWITCHES = ("yes", "no", "on", "off")
_WORDS: dict[str, Any] = {
    **dict.fromkeys(["", "~", "null"]),
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **{f"{sign}.inf": float(f"{sign}inf") for sign in ("", "+", "-")},
    ".nan": float("nan"),
}
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|map|seq)")


def read_yaml_file(path: Path) -> Entry:
    return read_yaml(read_yaml_text(path), str(path))


def read_yaml_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PlacedError(f"{path} cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise PlacedError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return _decoded(content, path)


def read_yaml(text: str, source: str, *, numbered: bool = True) -> Entry:
    reader = _Reader(text, source, numbered)
    try:
        document = compose(text, reader.origin)
        return reader.entry(document, "") if document else Entry(None, source)
    except yaml.MarkedYAMLError as error:
        raise PlacedError(_explained(error, text, reader)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise PlacedError(f"{source}, line {line}: not text: {error.reason}") from None


class _Reader:
    def __init__(self, text: str, source: str, numbered: bool) -> None:
        self._text = text
        self._source = source
        self._numbered = numbered
        self._origins: dict[int, str] = {}

    def origin(self, line: int) -> str:
        if not self._numbered:
            return self._source
        return self._origins.setdefault(line, f"{self._source}, line {line + 1}")

    def entry(self, node: Node, key_path: str, key: Node | None = None) -> Entry:
        key_path = key_path[:_SHOWN_OF_A_KEY_PATH]
        entry = Entry(None, self.origin((key or node).line), key_path)
        if node.tag is not None and not _STANDARD_TAG.fullmatch(node.tag):
            raise entry.error(f"the tag {node.tag!r:.80} is not supported")
        if node.kind == "mapping":
            entry.value = self._mapping(node, entry)
        elif node.kind == "list":
            entry.value = [self.entry(n, f"{key_path}[{i}]") for i, n in enumerate(node.children)]
            if node.flow:
                self._check_commas(node.children, entry.value)
            _mind_keywords_among_words(entry.value)
        elif node.quoted if node.tag is None else node.tag.endswith(":str"):
            entry.value = entry.typed = node.text
        else:
            entry.value, entry.typed = _scalar(node.text), node.text
            entry.doubt = _doubt(entry.value, node.text, key.text if key else "")
        return entry

    def _mapping(self, node: Node, parent: Entry) -> dict[str, Entry]:
        own: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        before = None
        for key, value in zip(node.children[::2], node.children[1::2], strict=True):
            if key.kind != "scalar":
                raise parent.error("a key must be a word; put a value that starts with { in quotes")
            if len(key.text) > MAX_KEY_CHARACTERS:
                raise parent.error(f"a key is past the limit of {MAX_KEY_CHARACTERS:,} characters")
            if key.text == "<<" and not key.quoted:
                self._merge(value, merged, parent)
                continue
            name = key.text.strip()
            entry = self.entry(value, f"{parent.key_path}.{name}".removeprefix("."), key)
            if not (node.flow or key.quoted) and key.text[:1].isspace():
                raise entry.error("the line is indented with a no-break space; type plain ones")
            if name in own:
                raise entry.error(f"the key {name!r} is repeated (first: {own[name].origin})")
            if entry.value is None and re.fullmatch(r"\w+[:=]\S+", name):
                word, rest = re.split("[:=]", name, maxsplit=1)
                raise entry.error(f"write `{word}: {rest}`, with a colon and a space")
            if node.flow and self._lacks_colon(key, value):
                place = Entry(None, entry.origin, parent.key_path)
                raise place.error(_stray_item(key, before))
            own[name], before = entry, value
        return merged | own

    def _merge(self, value: Node, merged: dict[str, Entry], parent: Entry) -> None:
        """Apply `<<` keys. Within one the first mapping wins, but between two, readers disagree."""
        found: dict[str, Entry] = {}
        for source in value.children if value.kind == "list" else [value]:
            for name, entry in self.entry(source, parent.key_path).mapping().items():
                found.setdefault(name, entry)
        for name, entry in found.items():
            first = merged.setdefault(name, entry)
            if first is not entry and first.plain() != entry.plain():
                raise parent.error(
                    f"`<<` is repeated, and gives {name!r} two values. "
                    "Write `<<: [*first, *second]`, where the first wins"
                )

    def _lacks_colon(self, key: Node, value: Node) -> bool:
        is_absent = value.kind == "scalar" and value.start == value.end >= key.end
        return is_absent and self._text.find(":", key.end, value.start) < 0

    def _check_commas(self, nodes: list[Node], items: list[Entry]) -> None:
        """Check for a number or a tuple in brackets that a comma has split into several items."""
        touch = [
            b.start == a.end + 1 and _is_number(a) and _is_number(b) and b.text[0].isdigit()
            for a, b in pairwise(nodes)
        ]
        # As in `[0,5, 0,25]`.
        in_pairs = len(nodes) >= 4 and len(nodes) % 2 == 0
        in_pairs = in_pairs and all(touch[::2]) and not any(touch[1::2])
        # As in `[1,500]` or `[800, 12,500]`, but not `[784,100,10]`.
        around = [False, *touch, False]
        thousands = _THOUSANDS if len(nodes) > 2 else _FEW_THOUSANDS
        for i, ((a, b), item) in enumerate(zip(pairwise(nodes), items, strict=False)):
            if a.text.startswith("(") and ")" not in a.text and not a.quoted:
                raise item.error("YAML has no tuples. Write [1, 2] for (1, 2)")
            joined = f"{a.text},{b.text}" if touch[i] else ""
            if (
                _NUMBER_WITH_COMMA.fullmatch(joined)
                or (in_pairs and _is_decimal_comma(joined))
                or (thousands.fullmatch(joined) and not (around[i] or around[i + 2]))
            ):
                raise item.error(
                    f"{joined} would be read as two numbers. Write one number without a comma, "
                    "as in 1000 or 0.01, or put a space after the comma"
                )


def _scalar(text: str) -> Any:
    if len(text) >= 100:
        return text
    if text.lower() in _WORDS or text == "None":
        return _WORDS.get(text.lower())
    if _FLOAT.fullmatch(text):
        return int(text) if _INTEGER.fullmatch(text) else float(text)
    return text


def _is_number(node: Node) -> bool:
    return not node.quoted and len(node.text) < 100 and bool(_FLOAT.fullmatch(node.text))


def _is_decimal_comma(text: str) -> bool:
    return bool(text) and "." not in text


def _doubt(value: Any, typed: str, key: str) -> str:
    if isinstance(value, float) and _COUNT_WITH_POINT.fullmatch(f"{key}: {typed}"):
        return f"{typed} could mean {value:g} or {value:g}000. Write it without the point"
    if isinstance(value, str) and len(typed) < 100 and _NUMBER_WITH_COMMA.fullmatch(typed):
        return f"{typed} has a comma. Write a number as 1000 or 0.01, and put text in quotes"
    if isinstance(value, float) and re.search("[1-9].*[eE]", typed) and abs(value) in (0, math.inf):
        return f"{typed} is out of the range of numbers. Put text in quotes"
    return ""


def _mind_keywords_among_words(items: list[Entry]) -> None:
    """Handle keywords in a list of words: in `[se, no, dk]`, YAML's false is probably Norway."""
    nones = [item for item in items if item.value is None and item.typed == "None"]
    switches = [i for i in items if isinstance(i.value, bool) and i.typed.lower() in _SWITCHES]
    words = sum(isinstance(item.value, str) for item in items)
    if words and words + len(switches) + len(nones) == len(items):
        for item in nones:
            item.value = item.typed
        for item in switches:
            item.doubt = (
                f"among words, {item.typed} could be a word or a boolean. "
                f"Write '{item.typed}' in quotes, or {str(item.value).lower()}"
            )


def _stray_item(key: Node, before: Node | None) -> str:
    """The error for the `000` of `{rows: 1,000}`, which YAML takes for a key without a value."""
    message = f"{key.text!r:.60} stands alone, with no colon and no value"
    if before is None or before.kind != "scalar":
        return f"{message}. Write `key: value`"
    if _is_number(before) and _is_number(key):
        return (
            f"{before.text},{key.text} has a comma, which inside braces ends the value. "
            "Write a number as 1000 or 0.01, and a list in [brackets]"
        )
    return (
        f"{message}. Inside braces a comma ends a value, so put a list in [brackets], "
        "and text with a comma in quotes"
    )


def _decoded(content: bytes, path: Path) -> str:
    # Windows PowerShell writes UTF-16.
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise PlacedError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def _explained(error: yaml.MarkedYAMLError, text: str, reader: _Reader) -> str:
    mark = error.problem_mark or error.context_mark
    assert mark is not None
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    message = f"{reader.origin(mark.line)}: not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != mark.line:
        message += f", {error.context} from line {error.context_mark.line + 1}"
    if "\t" in line:
        return f"{message}. Use spaces, not tabs"
    for number, earlier in enumerate(text.splitlines()[: mark.line + 1], 1):
        if "\xa0" in earlier.partition("#")[0]:
            return f"{message}. Line {number} has a no-break space; type a plain one"
    if "{index" in line:
        return f"{message}. Inside braces, put a value with {{index}} in quotes"
    return message

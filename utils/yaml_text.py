"""From YAML as people type it to mappings, lists and text, within limits that keep that quick."""

import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from .errors import MatineeError, brief
from .words import Bare

log = logging.getLogger(__name__)

MOST_DEPTH = 64
MOST_PARTS = 20_000  # keys, values and brackets in what a person wrote
MOST_REPEATED = 100_000  # characters that all aliases together may stand for
_TAGS = {f"tag:yaml.org,2002:{x}": x for x in ("str", "int", "float", "bool", "null", "seq", "map")}
# Tabs around values, and the no-break spaces of text that was copied from a web page.
_ODD_SPACE = re.compile(r"(?m)^[ \xa0]+|(?<=[:,-])[\t\xa0]+|(?<![ \t\xa0])[ \t\xa0]+(?=#|\r?$)")
_OPENING_QUOTES, _CLOSING_QUOTES = "\u201c\u201e\u2018\u201a\xab", "\u201d\u201c\u2019\u2018\xbb"
_NEEDS_SPACE = "Write `key: value`, with a colon and a space."
# What a line that the parser stumbled near may look like, and the cure.
_SLIPS = {
    r" *\t": "Indent with spaces, or with tabs, but not with both.",
    r"[\s-]*[\w-]+(:\S|\s*=)": _NEEDS_SPACE,
    r'.*".*\\': "Between double quotes a backslash is special. Use single quotes.",
}


def parse(text: str, source: str, last_wins: bool = False) -> Any:
    """Unquoted text is `Bare`. A key with two values is refused, unless `last_wins`."""
    text = re.sub(r"(?m)^```\w*\r?$", "", text)  # copied along from a web page
    if not re.search(r"(?m)^ +[^\s#]", text):  # tabs are in doubt only beside spaces
        text = re.sub(r"(?m)^\t+", lambda found: found[0].expandtabs(2), text)
    text = _ODD_SPACE.sub(lambda found: " " * len(found[0]), text)
    builder = _Builder(limited_events(text, source), source, last_wins)
    documents = [x for x in builder.documents() if x != ""]
    if len(documents) > 1:
        raise MatineeError(f"{source} holds several documents. Remove the --- between them.")
    return documents[0] if documents else None


def limited_events(text: str, source: str) -> Iterator[Any]:
    """The parser's events, as far as the content stays shallow and small with aliases followed."""
    anchors: dict[str, tuple[int, int]] = {}  # the size and the depth of each
    unfinished: list[list[Any]] = [[None, 0, 0]]  # an anchor, with the size and the depth so far
    repeated = 0
    try:
        for event in YAML(typ="safe", pure=True).parse(text):
            anchor, size, depth = getattr(event, "anchor", None), 0, 0
            if isinstance(event, events.CollectionStartEvent):
                anchors.pop(anchor or "", None)
                unfinished.append([anchor, 1, 0])
                anchor = None
            elif isinstance(event, events.CollectionEndEvent):
                anchor, size, depth = unfinished.pop()
                depth += 1
            elif isinstance(event, events.ScalarEvent):
                size = 1 + len(event.value)
            elif isinstance(event, events.AliasEvent):
                if anchor not in anchors:
                    reason = f"the alias {brief(anchor)} lies within its own anchor, or has none"
                    raise _invalid(source, event, f"{reason}. Put text with a * in quotes.")
                size, depth = anchors[anchor]
                repeated += size
            if anchor:
                anchors[anchor] = size, depth
            unfinished[-1][1:] = unfinished[-1][1] + size, max(unfinished[-1][2], depth)
            if len(unfinished) - 1 + depth > MOST_DEPTH:
                raise MatineeError(f"{source} is nested more than {MOST_DEPTH} levels deep.")
            if repeated > MOST_REPEATED:
                raise MatineeError(
                    f"The aliases in {source} stand for more than {MOST_REPEATED:,} characters."
                )
            yield event
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise explained(error, text, source) from None


def explained(error: Exception, text: str, source: str) -> MatineeError:
    """The parser's error, with its line, and with the cause if that is a common slip."""
    problem = str(getattr(error, "problem", None) or error).partition("\n")[0][:200]
    if not (mark := getattr(error, "problem_mark", None)):
        return MatineeError(f"{source} is not valid YAML: {problem}.")
    lines = text.split("\n")
    begun = (getattr(error, "context_mark", None) or mark).line
    before = [n for n, line in enumerate(lines[: mark.line]) if line.partition("#")[0].strip()]
    for number in (mark.line, begun, *before[-1:]):
        for pattern, cure in _SLIPS.items():
            if number < len(lines) and re.match(pattern, lines[number][:200]):
                return MatineeError(f"{source} is not valid YAML in line {number + 1}. {cure}")
    return MatineeError(f"{source} is not valid YAML in line {mark.line + 1}: {problem}.")


class _Builder:
    def __init__(self, stream: Iterator[Any], source: str, last_wins: bool) -> None:
        # A slip is best explained by the parser, which may notice it only some lines later.
        parts = list(itertools.islice(stream, MOST_PARTS + 1))
        if len(parts) > MOST_PARTS:
            raise MatineeError(f"{source} has more than {MOST_PARTS:,} keys, values and brackets.")
        self._stream, self._source, self._last_wins = iter(parts), source, last_wins
        self._anchors: dict[str, Any] = {}

    def documents(self) -> list[Any]:
        return [self._node(x) for x in self._stream if isinstance(x, events.NodeEvent)]

    def _node(self, event: Any) -> Any:
        if isinstance(event, events.AliasEvent):
            return self._anchors[event.anchor]
        if event.tag and event.tag not in _TAGS:
            raise _invalid(self._source, event, f"the tag {brief(event.tag)} is not read.")
        inside = itertools.takewhile(
            lambda x: not isinstance(x, events.CollectionEndEvent), self._stream
        )
        node: Any
        if isinstance(event, events.ScalarEvent):
            node = self._scalar(event)
        elif isinstance(event, events.SequenceStartEvent):
            node = [self._node(item) for item in inside]
        else:
            node = self._mapping(inside)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _scalar(self, event: Any) -> str:
        text, tag = event.value, _TAGS.get(event.tag)
        if tag == "float" and text.isdecimal():
            return Bare(f"{text}.0")
        if tag == "str" or (event.style and not tag):
            return text
        if not text or text[0] not in _OPENING_QUOTES:
            return Bare(text)
        if len(text) < 2 or text[-1] not in _CLOSING_QUOTES:
            raise _invalid(self._source, event, "a curly quote is not closed. Use straight ones.")
        return text[1:-1]

    def _mapping(self, inside: Iterator[Any]) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for event in inside:
            key, value = self._node(event), self._node(below := next(inside))
            if not isinstance(key, str):
                raise _invalid(self._source, event, "a key should be a name or a number.")
            self._check_spaces(key, value, event, below)
            if isinstance(key, Bare) and key == "<<":
                parents = value if isinstance(value, list) else [value]
                if not all(isinstance(parent, dict) for parent in parents):
                    raise _invalid(self._source, event, "only mappings can be merged with <<.")
                inherited |= {k: x for parent in reversed(parents) for k, x in parent.items()}
                continue
            if own.get(key, value) != value:
                where = f"{self._source}, line {event.start_mark.line + 1}"
                if not self._last_wins:
                    raise MatineeError(f"{where} has the duplicate key {brief(key)}. Keep one.")
                log.warning("%s gives %s again, so its first value is ignored.", where, brief(key))
            own[key] = value
        return inherited | own

    def _check_spaces(self, key: str, value: Any, event: Any, below: Any) -> None:
        """Without its space, `a:1` is valid YAML too: it is text, or a key without a value."""
        is_blank = isinstance(value, Bare) and not value
        if is_blank and isinstance(key, Bare) and re.match(r"[\w-]+[:=]\S", key):
            raise _invalid(self._source, event, f"{brief(key)} has no value. {_NEEDS_SPACE}")
        is_below = below.start_mark.line > event.start_mark.line and isinstance(value, Bare)
        if is_below and re.match(r"(?i)[\w-]+(:| ?= ?)([-.\d]|(true|false|yes|no)\b)", value):
            raise _invalid(self._source, below, f"{brief(value)} is no key. {_NEEDS_SPACE}")


def _invalid(source: str, event: Any, reason: str) -> MatineeError:
    return MatineeError(f"{source} is not valid YAML in line {event.start_mark.line + 1}: {reason}")

"""YAML as text, lists and mappings that know their lines.

YAML's own guesses at types are not used, since they make `no` false, `1:30` ninety and `0123` eighty-three.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import yaml

from vlplat.protocol.errors import VlplatError

MOST_CHARACTERS = 4_000_000
_MOST_EVENTS = 200_000
_DEEPEST = 8
_ODD_COLON = re.compile(r" *[\w-]+(\uff1a|:(?![ \r]|$))")  # full-width, or with no plain space after it


@dataclass(frozen=True)
class YamlNode:
    value: "str | list[YamlNode] | dict[str, YamlNode]"
    line: int  # of its key, where it has one
    is_plain: bool = False  # text with no quotes


def mistake(line: int, message: str) -> VlplatError:
    return VlplatError(f"Line {line}: {message}", 400, "invalid_file", "text")


def too_large() -> VlplatError:
    message = (
        f"The file is too large: the limit is {MOST_CHARACTERS:,} characters. Check that it is the right one."
    )
    return VlplatError(message, 413, "invalid_file", "text")


def read_nodes(text: str) -> YamlNode | None:
    """None for a file with nothing in it but comments."""
    if len(text) > MOST_CHARACTERS:
        raise too_large()
    try:
        events = islice(yaml.parse(text, yaml.BaseLoader), _MOST_EVENTS)
        root = None
        for event in events:
            if isinstance(event, yaml.StreamEndEvent):
                return root
            if isinstance(event, yaml.DocumentStartEvent):
                node = _node(next(events), events, 0)
                if node.value == "":  # a `---` with nothing after it
                    continue
                if root:
                    raise mistake(_line(event), "A second document begins here. Put all the models in one.")
                root = node
    except StopIteration:
        pass  # reported below
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise mistake(line, f"It has the control character U+{error.character:04X}. Remove it.") from None
    except yaml.MarkedYAMLError as error:
        raise _not_yaml(error, text) from None
    raise VlplatError(
        "The file has too many keys and values. Check that it is the right one.", 413, "invalid_file", "text"
    )


def _node(event: yaml.Event, events: Iterator[yaml.Event], depth: int, line: int | None = None) -> YamlNode:
    line = line or _line(event)
    if event.anchor is not None:
        raise mistake(
            _line(event),
            "Anchors and aliases are not supported. Write the value out, in quotes if it begins with & or *.",
        )
    if event.tag is not None:
        raise mistake(_line(event), "Tags are not supported. Put a value that begins with ! in quotes.")
    if isinstance(event, yaml.ScalarEvent):
        return YamlNode(event.value, line, event.style is None)
    if depth > _DEEPEST:
        raise mistake(line, "It is nested too deeply. Check the brackets and the indentation.")
    items, fields = list[YamlNode](), dict[str, YamlNode]()
    while not isinstance(inner := next(events), yaml.CollectionEndEvent):
        node = _node(inner, events, depth + 1)
        if isinstance(event, yaml.SequenceStartEvent):
            items.append(node)
        else:
            key = _key(node, fields)
            fields[key] = _node(next(events), events, depth + 1, node.line)
    return YamlNode(items if isinstance(event, yaml.SequenceStartEvent) else fields, line)


def _key(node: YamlNode, earlier: dict[str, YamlNode]) -> str:
    if not isinstance(key := node.value, str):
        raise mistake(
            node.line, "A key must be text. Put a value that begins with a bracket or a brace in quotes."
        )
    if node.is_plain and key == "<<":
        raise mistake(node.line, "Merge keys are not supported. Write the options out.")
    if node.is_plain and key[:1].isspace():
        raise mistake(
            node.line, f"It is indented with the character U+{ord(key[0]):04X}. Indent with ordinary spaces."
        )
    if key in earlier:
        raise mistake(node.line, f"{key[:80]!r} is on line {earlier[key].line} too. Leave one out.")
    return key


def _line(event: yaml.Event) -> int:
    return int(event.start_mark.line) + 1


def _not_yaml(error: yaml.MarkedYAMLError, text: str) -> VlplatError:
    mark = error.problem_mark
    if text[mark.index : mark.index + 1] == "\t":
        return mistake(mark.line + 1, "It has a tab, which YAML does not allow there. Use spaces.")
    near = list(enumerate(text.split("\n")[: mark.line + 1], 1))[-2:]  # such a key runs on into the next line
    if odd := [number for number, line in near if _ODD_COLON.match(line)]:
        return mistake(odd[0], "A key needs an ordinary colon and an ordinary space after it.")
    # An open quote, an open bracket or a key with no colon shows only later.
    began_earlier = error.context_mark and "block" not in error.context
    line = (error.context_mark if began_earlier else mark).line + 1
    advice = "Check the indentation, and put a value that has a colon or a bracket in quotes."
    return mistake(line, f"This is not valid YAML ({error.problem}). {advice}")

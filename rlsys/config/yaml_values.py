"""Reads YAML with the schema at hand, so that a value is what its author typed.

YAML 1.1 guesses a type from the spelling: `1.10` is 1.1, `010` is 8, `1:30` is 90 and `no` is false. Here PyYAML parses
without guessing, each unquoted scalar takes its type from its key, and OmegaConf's loader builds the values.
"""

import math
import re
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, reduce
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml
from omegaconf._yaml import get_yaml_loader

from rlsys.config.options import field_name_of

_UNQUOTED = "?"  # the tag of a scalar whose type is still open
_TAG = "tag:yaml.org,2002:"
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEAN = re.compile("true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_DECIMAL = re.compile(r"[-+]?(?P<whole>[0-9]+(?:_[0-9]+)*)?(?P<rest>(?:\.[0-9_]*)?(?:[eE][-+]?[0-9]+)?)")
# Where no schema asks for a number, 007 and 2024_01_05 are names.
_ORDINARY_DIGITS = re.compile("0|[1-9][0-9]*|[1-9][0-9]{0,2}(?:_[0-9]{3})+")


class _Composer(yaml.SafeLoader):
    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> str:
        is_unquoted = kind is yaml.ScalarNode and implicit[0]
        return _UNQUOTED if is_unquoted else super().resolve(kind, value, implicit)


def parse_document(text: str, schema: Any) -> Any:
    """Returns the plain values of a YAML document whose top is the dataclass `schema`. Raises yaml.YAMLError."""
    node = yaml.compose(text, _Composer)
    return None if node is None else _construct(node, schema)


def parse_override(key: str, text: str, schema: Any) -> Any:
    """Returns the value of the override `key=text`. Raises yaml.YAMLError.

    The shell has already split and unquoted the text, so it is one value, with any `#`, `: ` and spaces. It is YAML
    only where it is a list, a mapping, or wholly within quotes.
    """
    expected = type_of(key, schema)
    allowed = _allowed_types(expected)
    takes_collection = any(is_dataclass(option) or get_origin(option) in (list, dict) for option in allowed)
    opens_collection = text.lstrip().startswith(("[", "{"))
    takes_collection &= str not in allowed  # a path is one value, also where a list of sources could stand
    if takes_collection and not opens_collection and " #" in text:
        raise yaml.YAMLError("YAML would drop ' #' and what follows as a comment")
    if takes_collection or (opens_collection and str not in allowed):
        return parse_document(text, expected)
    node = _quoted_or_bracketed(text)
    if node is None:
        keeps_spaces = allowed in ([str], [Any])
        node = yaml.ScalarNode(_UNQUOTED, text if keeps_spaces else text.strip())
    return _construct(node, expected)


def type_of(key: str, schema: Any) -> Any:
    """Returns the type of a key such as `rewards[0].name`; `Any` where the schema has none."""
    return reduce(_child_type, re.findall(r"[^.\[\]]+", key), schema)


def _quoted_or_bracketed(text: str) -> yaml.Node | None:
    """Returns the node if all of the text is one quoted string, list or mapping. `[old] runs` is none of them."""
    if text.startswith(("'", '"', "[", "{")):
        with suppress(yaml.YAMLError):
            node = yaml.compose(text, _Composer)
            is_block = isinstance(node, yaml.MappingNode) and not node.flow_style
            if node is not None and node.end_mark.index == len(text) and not is_block:
                return node
    return None


def _construct(node: yaml.Node, expected: Any) -> Any:
    # OmegaConf's loader refuses duplicate keys, and aliases that loop or expand without bounds.
    return get_yaml_loader()("").construct_document(_with_tags(node, expected, {}))


def _with_tags(node: yaml.Node, expected: Any, copies: dict[tuple[yaml.Node, Any], yaml.Node]) -> yaml.Node:
    """Returns a copy in which each scalar has a tag. A copy, as one anchor may serve keys of different types."""
    if isinstance(node, yaml.ScalarNode):
        if node.tag != _UNQUOTED:
            return node
        tag, value = _resolve(node.value, _allowed_types(expected))
        return yaml.ScalarNode(_TAG + tag, value, node.start_mark, node.end_mark)
    if (node, expected) in copies:
        return copies[node, expected]
    copy = type(node)(node.tag, [], node.start_mark, node.end_mark)
    copies[node, expected] = copy
    if isinstance(node, yaml.SequenceNode):
        copy.value = [_with_tags(item, _child_type(expected, "0"), copies) for item in node.value]
        return copy
    for key, value in node.value:
        if key.tag == _UNQUOTED and key.value == "<<":
            typed_key: yaml.Node = yaml.ScalarNode(_TAG + "merge", key.value, key.start_mark, key.end_mark)
            value_type = list[expected] if isinstance(value, yaml.SequenceNode) else expected
        else:
            typed_key = _with_tags(key, Any if expected is Any else str, copies)
            value_type = _child_type(expected, key.value) if isinstance(key, yaml.ScalarNode) else Any
        copy.value.append((typed_key, _with_tags(value, value_type, copies)))
    return copy


def _resolve(text: str, allowed: list[Any]) -> tuple[str, str]:
    """Returns the YAML type of an unquoted scalar that may have one of these types, and its spelling for that type."""
    is_free = Any in allowed
    if text in _NULLS:
        return "null", text
    if _BOOLEAN.fullmatch(text) and (is_free or bool in allowed):
        return "bool", text
    # A switch also takes 0 and 1.
    if is_free or any(kind in allowed for kind in (int, float, bool)):
        return _number(text, allowed) or ("str", text)
    return "str", text


def _number(text: str, allowed: list[Any]) -> tuple[str, str] | None:
    is_free = Any in allowed
    if _NOT_FINITE.fullmatch(text):
        return "float", text
    if not is_free and re.fullmatch("[-+]?0(?:x[0-9a-fA-F]+|b[01]+)", text):
        return "int", text
    match = _DECIMAL.fullmatch(text)
    if not match or not (match["whole"] or re.match(r"\.[0-9]", match["rest"])):
        return None
    digits = text.replace("_", "")
    # A commit such as 12e4567 is too large for a float.
    if not math.isfinite(float(digits)) or (is_free and not _ORDINARY_DIGITS.fullmatch(match["whole"] or "0")):
        return None
    if not match["rest"]:
        return "int", str(int(digits))
    if int in allowed and float not in allowed and float(digits).is_integer():
        return "int", str(int(float(digits)))
    return "float", digits


@cache
def _child_type(expected: Any, name: str) -> Any:
    """Returns the type of a section's key, a mapping's value or a list's item; `Any` where the schema has none."""
    for option in _allowed_types(expected):
        if is_dataclass(option):
            return get_type_hints(option).get(field_name_of(name), Any)
        if get_origin(option) in (list, dict):
            return get_args(option)[-1]
    return Any


def _allowed_types(expected: Any) -> list[Any]:
    """Returns the types that a union or a `Literal` allows, apart from None."""
    if get_origin(expected) in (Union, UnionType):
        return [option for member in get_args(expected) if member is not NoneType for option in _allowed_types(member)]
    if get_origin(expected) is Literal:
        return list(dict.fromkeys(type(value) for value in get_args(expected)))
    return [expected]

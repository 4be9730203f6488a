"""Reading the tool calls in a reply, in the syntax of each family of models."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils.chat_parsing import parse_response

from rlsys.utils.text import well_formed

Schemas = Sequence[Mapping[str, Any]]  # of the tools, as chat templates take them
Parsed = tuple[str, list[tuple[str, Any]]]  # the text beside the calls, and each call's name and arguments

_PYTHON_CALLS = r"(?s)(?:<\|tool_call_start\|>|<function_calls>)(.*?)(?:<\|tool_call_end\|>|</function_calls>|\Z)"
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class CallSyntax:
    """How one family of models writes its tool calls."""

    name: str  # completes "a call is written as ...", which the policy reads after a malformed call
    start: str  # a text that matches this pattern, but yields no call, is malformed
    parse: Callable[[str, Schemas], Parsed]

    def read(self, text: str, schemas: Schemas) -> tuple[str, list[dict[str, Any]]]:
        """Returns the text beside the calls, and the calls as a message holds them. Raises ValueError if malformed.

        `text` is what follows the thinking, with its special tokens. The schemas give arguments their types.
        """
        try:
            content, parsed = self.parse(text, schemas)
            calls = [
                {"name": name, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments or {}}
                for name, arguments in parsed
            ]
            calls = json.loads(well_formed(json.dumps(calls, ensure_ascii=False)))
        except (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError) as error:
            raise ValueError(f"a call is written as {self.name}") from error
        unreadable = not calls and re.search(self.start, text)
        if unreadable or not all(isinstance(call["arguments"], dict) for call in calls):
            raise ValueError(f"a call is written as {self.name}")
        return content.strip(), [{"type": "function", "function": call} for call in calls]


def syntax_of_response_template(template: Mapping[str, Any]) -> CallSyntax:
    """Returns the syntax of a `response_template`, which some tokenizers have. Its `start` never matches."""
    return CallSyntax("the description of the tools shows", "(?!)", partial(_parse_with_template, template))


def _parse_with_template(template: Mapping[str, Any], text: str, schemas: Schemas) -> Parsed:
    message = parse_response(text, dict(template), prefix="", tools=list(schemas))
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return message.get("content") or "", [(function["name"], function.get("arguments")) for function in functions]


def _delimited(opening: str, closing: str, body_format: str, **options: Any) -> Callable[[str, Schemas], Parsed]:
    """Returns transformers' parser for calls between two patterns, of which the first has the group `name`.

    `body_format` names transformers' parser for the arguments between them, and that parser gets the `options`.
    """
    calls = {
        "open_pattern": opening,
        "close_pattern": closing,
        "repeats": True,
        "content": body_format,
        "content_args": options,
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    text = {"repeats": True, "join": "", "content_args": {"strip": False}}
    return partial(
        _parse_with_template, {"start_anchor_pattern": "^", "fields": {"tool_calls": calls, "content": text}}
    )


def _parse_json(text: str, schemas: Schemas) -> Parsed:
    """Finds JSON objects with a name and arguments anywhere in the text, which a response template cannot do."""
    decoder = json.JSONDecoder(strict=False)
    calls: list[tuple[str, Any]] = []
    content = text
    end = 0
    for start in (match.start() for match in re.finditer(r'\{\s*"', text)):
        try:
            call, stop = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        has_arguments = bool({"arguments", "parameters"} & call.keys())
        is_tool = any(call.get("name") == schema["function"]["name"] for schema in schemas)
        if (
            start >= end
            and isinstance(call.get("name"), str)
            and (has_arguments or (is_tool and call.keys() <= {"name", "args"}))
        ):
            if not calls:
                content = re.sub(r"(<[^<>]*>|\[TOOL_CALLS\]|```\w*)?[\s\[]*\Z", "", text[:start])
            calls.append((call["name"], call.get("arguments", call.get("parameters", call.get("args")))))
            end = stop
    return content, calls


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id])


def _parse_python(text: str, schemas: Schemas) -> Parsed:
    """Reads `name(key=value)`, alone or in a list. The values are literals, and nothing is run."""
    calls = []
    for block in re.findall(_PYTHON_CALLS, text):
        for statement in ast.parse(block.strip()).body:
            value = getattr(statement, "value", None)
            for call in value.elts if isinstance(value, ast.List) else [value]:
                if not isinstance(call, ast.Call) or call.args:
                    raise ValueError("not a call with keyword arguments")
                arguments = {
                    keyword.arg: ast.literal_eval(_JsonConstants().visit(keyword.value)) for keyword in call.keywords
                }
                calls.append((ast.unparse(call.func), arguments))
    return re.sub(_PYTHON_CALLS, "", text), calls


# `CallReader` takes the first that parses a call written by the chat template. If that writes none, it tries them all.
SYNTAXES = (
    # Qwen 2.5 and 3, Hermes, Llama 3, and Mistral up to version 3
    CallSyntax(
        "JSON with a name and arguments",
        r'<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|\A\s*\{\s*"name":\s*"[^"]*",\s*"parameters"',
        _parse_json,
    ),
    # Qwen3-Coder, Qwen3.5 and Nemotron
    CallSyntax(
        "<function=NAME><parameter=KEY>VALUE</parameter></function>",
        "<tool_call>|<function=",
        _delimited(
            r"(<tool_call>\s*)?<function=(?P<name>[^>\n]+)>",
            r"</function>(\s*</tool_call>)?",
            "xml-inline",
            tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
    ),
    # GLM
    CallSyntax(
        "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
        "<tool_call>",
        _delimited(
            r"<tool_call>\s*(?P<name>[\w.-]+)",
            "</tool_call>",
            "xml-inline",
            tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    ),
    # gpt-oss, which names the tool before or after the channel
    CallSyntax(
        "a message to=functions.NAME that holds JSON",
        r"to=functions\.",
        _delimited(
            r"(<\|start\|>assistant)?(<\|channel\|>\w+)? ?to=functions\.(?P<name>[\w.-]+).*?<\|message\|>",
            r"<\|call\|>|<\|end\|>",
            "json",
        ),
    ),
    # Gemma 4
    CallSyntax(
        "call:NAME{KEY:VALUE}",
        r"<\|tool_call>",
        _delimited(
            r"<\|tool_call>call:(?P<name>[\w.-]+)",
            r"<tool_call\|>",
            "json",
            unquoted_keys=True,
            string_delims=[['<|"|>', '<|"|>']],
        ),
    ),
    # Mistral
    CallSyntax(
        "[TOOL_CALLS]NAME[ARGS] and then JSON",
        r"\[TOOL_CALLS\]",
        _delimited(r"\[TOOL_CALLS\](?P<name>[\w.-]+)(\[CALL_ID\]\w*)?\[ARGS\]", r"(?=\[TOOL_CALLS\])", "json"),
    ),
    # DeepSeek 4 and MiniMax, each with a prefix of its own in the tags
    CallSyntax(
        '<invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>',
        r"<[^<>]*invoke name=",
        _delimited(
            r'(<[^<>/]*calls?>\s*)?<[^<>/]*invoke name="(?P<name>[^"]+)">',
            r"</[^<>]*invoke>(\s*</[^<>]*calls?>)?",
            "xml-inline",
            tag_pattern=r'<[^<>/]*parameter name="(?P<key>[^"]+)"[^<>]*>(?P<value>.*?)</[^<>]*parameter>',
        ),
    ),
    # LFM2 and Olmo 3
    CallSyntax("NAME(KEY=VALUE)", _PYTHON_CALLS, _parse_python),
)

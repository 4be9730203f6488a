"""Which values of a config are secrets, and the config without them.

They can stand in free mappings, such as a reward's `args`, and in a reward's URL. There, whatever comes from the
environment is one, and so is a literal that its key or its place in a URL gives away.
"""

import base64
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from rlsys.config.options import key_of, leaves
from rlsys.config.schema import Config, EnvironmentReference
from rlsys.errors import InputError, RunError
from rlsys.utils.functions import is_url
from rlsys.utils.redaction import known_secrets, redact, set_secrets

FORWARDED = "RLSYS_FORWARD_ENV"  # names the variables that the driver hands to its workers
ENVIRONMENT_VARIABLE = re.compile(r"""(?<!\\)\$\{\s*oc\.env\s*:\s*['"]?(\w+)""")

# Shorter texts occur by chance in replies and tool results, which the filter would garble.
_SHORTEST_FILTERED = 8
_SHORTEST_CREDENTIAL = 4
_CREDENTIAL_WORDS = {
    "apikey",
    "secret",
    "password",
    "passwd",
    "passphrase",
    "credential",
    "credentials",
    "authorization",
}
_CREDENTIAL_ENDINGS = {
    "key",
    "keys",
    "token",
    "pass",
    "pw",
    "auth",
    "bearer",
    "cookie",
    "pat",
    "sig",
    "signature",
    "dsn",
}
# `answer_key` names a column, and `eos_token` a token of the vocabulary.
_ORDINARY = {"answer", "label", "prompt", "input", "output", "image", "sort", "primary", "data", "column", "field"}
_ORDINARY |= {"reward", "score", "text", "metric", "question", "solution", "target", "result", "response", "truth"}
_ORDINARY |= {"bos", "eos", "pad", "unk", "sep", "cls", "mask", "begin", "start", "end", "stop", "think", "special"}
_ORDINARY |= {"yes", "no", "good", "bad", "positive", "negative", "step", "per", "must", "json"}
_MEDIA_TYPE = re.compile(r"(application|text)/[\w.+-]+(; ?charset=[\w-]+)?")
_USER_INFO = re.compile(r"://([^/\s]+)@")  # some services take their token as the user
_IN_CONNECTION_STRING = re.compile(
    r"""(?i)(?:password|pwd|secret|api_?key|accountkey|token)=('[^']*'|"[^"]*"|[^;\s]+)"""
)
_QUERY_VALUE = re.compile(r"[?&;]([\w.-]+)=([^&#;\s]+)")


@dataclass(frozen=True)
class Secret:
    """One value of a config that is a secret, or holds some."""

    place: str  # such as `rewards[0].args.api_key`
    value: Any
    reference: str  # what a saved config has in its place
    variables: dict[str, str]  # the environment with which the reference gives the value
    is_credential: bool  # by its name; other values from the environment may be settings


def secrets_of(config: Config) -> list[Secret]:
    """Returns every value of the config that is a secret, or holds one."""
    return [secret for key, value in free_values(config) for secret in _secrets_in(value, key, config)]


def find_secrets(config: Config) -> dict[str, str]:
    """Returns the environment variables, with their values, that a saved copy of this config needs."""
    return {name: value for secret in secrets_of(config) for name, value in secret.variables.items()}


def public_config(config: Config) -> dict[str, Any]:
    """Returns the settings as plain values, each secret as its reference to the environment."""
    return with_secrets_as(config, lambda secret: secret.reference)


def with_secrets_as(
    config: Config, stand_in: Callable[[Secret], Any], other: Callable[[Any], Any] = lambda value: value
) -> dict[str, Any]:
    """Returns the settings as plain values: `stand_in` of each secret, and `other` of each other number or text."""
    secrets = {secret.place: secret for secret in secrets_of(config)}

    def plain(value: Any, place: str) -> Any:
        if place in secrets:
            return stand_in(secrets[place])
        if isinstance(value, dict):
            return {key: plain(item, f"{place}.{key}".removeprefix(".")) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item, f"{place}[{index}]") for index, item in enumerate(value)]
        return other(value)

    return plain(asdict(config, dict_factory=lambda fields: {key_of(name): value for name, value in fields}), "")


def free_values(config: Config) -> Iterator[tuple[str, Any]]:
    """Yields the key and the value of each setting that may hold a secret."""
    for key, spec, value in leaves(config):
        is_address = (spec.name == "fn" and is_url(value or "")) or (key == "run.mirror" and "://" in (value or ""))
        if spec.type == dict[str, Any] or is_address:
            yield key, value


def texts_to_hide(config: Config) -> set[str]:
    """Returns what the filter hides in a job: its secrets, their parts, and the credentials in the environment."""
    texts = credentials_in_environment()
    for secret in secrets_of(config):
        for value in secret.variables.values():
            is_hidden = len(value.strip()) >= _SHORTEST_CREDENTIAL if secret.is_credential else not _is_ordinary(value)
            if is_hidden:
                texts.add(value)
            if secret.is_credential:
                texts |= {word for word in value.split()[1:] if len(word) >= _SHORTEST_FILTERED}
        texts |= credentials_in_urls(str(secret.value))
    return texts


def credentials_in_environment() -> set[str]:
    """Returns the values of the environment variables whose names mark them as credentials."""
    return {
        value for name, value in os.environ.items() if _is_credential(name, value) and len(value) >= _SHORTEST_FILTERED
    }


def credentials_in_urls(text: str) -> set[str]:
    """Returns the credentials in any URL within a text, also as HTTP's basic authentication sends them."""
    credentials = {text[start:end] for start, end in _credential_spans(text)}
    for user_info in _USER_INFO.findall(text):
        user, _, password = user_info.partition(":")
        credentials |= {password, "" if _is_ordinary(user) else user, base64.b64encode(user_info.encode()).decode()}
    return {secret for secret in credentials if len(secret) >= _SHORTEST_CREDENTIAL}


@contextmanager
def hiding_secrets(texts: Iterable[str] = ()) -> Iterator[None]:
    """Adds these texts to the redaction filter within the block, and redacts any error that leaves it."""
    outer = known_secrets()
    set_secrets(outer.union(texts))
    try:
        yield
    except Exception as error:
        if (message := redact(str(error))) != str(error):
            raise (InputError if isinstance(error, InputError) else RunError)(message) from None
        if any(redact(str(cause)) != str(cause) for cause in _chain(error)):
            raise error from None  # a traceback would show them
        raise
    finally:
        set_secrets(outer)


def escaped(value: Any) -> Any:
    """Returns a value with each literal `${` escaped, so that OmegaConf does not read it as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _secrets_in(value: Any, place: str, config: Config, name: str = "", is_header: bool = False) -> Iterator[Secret]:
    """Yields the secrets within a value. `name` is the nearest key above it."""
    reference = config.origin.references.get(place)
    if reference and reference.value == value:
        names = (name, *reference.variables)
        is_credential = is_header or any(_is_credential(candidate, str(value)) for candidate in names)
        yield Secret(place, value, reference.text, reference.variables, is_credential)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, f"{place}.{key}", config, str(key), is_header or "header" in name.lower())
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _secrets_in(item, f"{place}[{index}]", config, name, is_header or name.lower() == "headers")
    elif type(value) in (str, int):
        secret = _literal_secret(value, place, name, is_header, config.origin.references.values())
        if secret:
            yield secret


def _literal_secret(
    value: str | int, place: str, name: str, is_header: bool, references: Iterable[EnvironmentReference]
) -> Secret | None:
    text = str(value)
    new_variable = "RLSYS_SECRET_" + re.sub(r"\W+", "_", place).strip("_").upper()
    # A Python program may have read a value from the environment itself, or copied one from another key.
    candidates = {variable: content for variable, content in os.environ.items() if _is_credential(variable, content)}
    candidates |= {variable: content for reference in references for variable, content in reference.variables.items()}
    spans = {
        (text.index(content), text.index(content) + len(content)): variable
        for variable, content in sorted(candidates.items())
        if len(content) >= _SHORTEST_FILTERED and content in text
    }
    if not spans and ((is_header and not _MEDIA_TYPE.fullmatch(text)) or _is_credential(name, value)) and text:
        spans = {(0, len(text)): new_variable}
    for number, span in enumerate(_credential_spans(text), 1):
        spans.setdefault(span, new_variable if number == 1 else f"{new_variable}_{number}")
    reference = ""
    variables = {}
    end = 0
    for (start, stop), variable in sorted(spans.items(), key=lambda item: (item[0][0], -item[0][1])):
        if start >= end:
            reference += escaped(text[end:start]) + f"${{oc.env:{variable}}}"
            variables[variable] = text[start:stop]
            end = stop
    reference += escaped(text[end:])
    if isinstance(value, int):
        reference = f"${{oc.decode:{reference}}}"
    return Secret(place, value, reference, variables, True) if variables else None


def _is_ordinary(value: str) -> bool:
    """Whether a setting from the environment is short, a word or a path, and so may well occur in a tool's result."""
    is_path = os.path.isabs(value) and os.path.exists(value)  # noqa: PTH110, PTH117 (they never raise)
    return len(value.strip()) < _SHORTEST_FILTERED or is_path or bool(re.fullmatch("[A-Za-z_]{1,12}", value))


def _credential_spans(text: str) -> list[tuple[int, int]]:
    if "://" not in text:
        return [match.span(1) for match in _IN_CONNECTION_STRING.finditer(text)]
    in_query = (
        match.span(2) for match in _QUERY_VALUE.finditer(text) if _is_credential(match[1], match[2], in_url=True)
    )
    return [*(match.span(1) for match in _USER_INFO.finditer(text)), *in_query]


def _is_credential(name: str, value: str | int, *, in_url: bool = False) -> bool:
    """Whether a key or a variable of this name, such as `openaiKey` or `API_KEY_2`, holds one."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if isinstance(value, int):
        return bool({"password", "passwd", "secret", "pin"} & set(words[-1:]))
    if _CREDENTIAL_WORDS.intersection(words) or "apikey" in "".join(words):
        return words[-1] not in ("file", "path", "env", "name")
    if not words or words[-1] not in _CREDENTIAL_ENDINGS or re.fullmatch(r"<.*>|\[.*\]", value):
        return in_url and words in (["code"], ["pwd"])
    if len(words) == 1 and not in_url:
        return not re.fullmatch("[a-z_]{1,16}", value)  # as in `key: answer`
    return _ORDINARY.isdisjoint(words[-2:-1])


def _chain(error: BaseException) -> Iterator[BaseException]:
    while earlier := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        yield earlier
        error = earlier

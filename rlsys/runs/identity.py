"""What makes a run the same run: all that decides its weights and logs, and nothing else.

An identity is a flat mapping that run.json stores. It has the settings that may not change, a fingerprint
`{"content": ...}` for each model and data set, and the RECORDED keys.
"""

import hashlib
import json
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlsys.config.loading import default_config
from rlsys.config.options import leaves, value_at
from rlsys.config.paths import function_specs
from rlsys.config.schema import Config
from rlsys.config.secrets import secrets_of, with_secrets_as
from rlsys.errors import InputError
from rlsys.kinds import kind_classes
from rlsys.runs.migration import READER_KEYS, hidden_alike, with_later_keys
from rlsys.utils.functions import file_of, is_url, local_imports, split_spec
from rlsys.utils.given_objects import PREFIX, function_digest
from rlsys.utils.redaction import HIDDEN

Identity = Mapping[str, Any]

# Not compared as they stand: the first start, the hub's commits, the reader's version, whether evaluation is on the
# training rows, a digest of each row, digests of the inputs that may be edited and of credentials, and the `Parent`.
RECORDED = ("started", "revisions", "reader", "eval_is_trained", "rows", "mendable", "credentials", "parent")
DIGEST_DIGITS = 8  # of each row
_MOST_MENDED = 0.05  # of a set's rows; with more it is another set

_HOW_A_JUDGE_IS_REACHED = ("base_url", "api_key", "concurrency", "retries")
_FUNCTION_KEYS = ("fn", "agent", "advantage", "surrogate", "tools")


@dataclass(frozen=True)
class Parent:
    """The run that `run.from` names, and the place at which the new run takes over."""

    run: str  # its folder at that time
    id: str
    step: int
    drawn: int  # the prompts that lie behind, in the new run's order
    first_version: int  # no batch is generated with older weights
    owed: Sequence[int] = ()  # the positions in that order of its first prompts, where a streaming parent left gaps

    def position(self, count: int) -> int:
        """Returns the position in the order of the data of the prompt that the new run draws after `count` others."""
        return self.owed[count] if 0 <= count < len(self.owed) else self.drawn + count

    @classmethod
    def of(cls, identity: Identity) -> Self | None:
        """Returns the parent of the run with this identity, or None if it started from `model.path`."""
        return cls(**identity["parent"]) if identity.get("parent") else None


def run_identity(config: Config, contents: Mapping[str, str | None]) -> dict[str, Any]:
    """Returns the settings that may not change, and `contents`: the fingerprints of model and data, by config key."""
    identity: dict[str, Any] = {"rewards": len(config.rewards)}
    public = with_secrets_as(config, lambda _: HIDDEN)
    for key, option, value in leaves(config):
        if option.name in _FUNCTION_KEYS and value:
            value = list(map(_without_location, value)) if isinstance(value, list) else _without_location(value)
        elif option.type == dict[str, Any]:
            value = value_at(public, key)
        if not option.metadata["may_change"]:
            identity[key] = value
    for index, reward in enumerate(config.rewards):
        if reward.fn == "judge":
            key = f"rewards[{index}].args"
            identity[key] = {
                name: value for name, value in identity[key].items() if name not in _HOW_A_JUDGE_IS_REACHED
            }
    if config.optimizer.decay != "constant":
        identity["run.steps"] = config.run.steps
    identity |= {key: {"content": fingerprint} for key, fingerprint in contents.items()}
    return json.loads(json.dumps(identity))


def settings_as_given(config: Config) -> dict[str, Any]:
    """Returns the part of a job's identity that is settled without its model, its data or its parent."""
    filled_in = ("run.from_step", "lora.experts", *(key for kind in kind_classes().values() for key in kind.settings))
    identity = run_identity(config, {})
    if config.model.kind == "auto":
        del identity["model.kind"]
    return {key: value for key, value in identity.items() if value is not None or not key.startswith(filled_in)}


def mendable_inputs(config: Config, salt: str) -> dict[str, dict[str, str]]:
    """Returns an identity's keys `mendable` and `credentials`: digests of the inputs that a resume lets change."""
    mendable = {f"the code of {_without_location(spec)}": _code_digest(spec) for spec in function_specs(config)}
    credentials: dict[str, str] = {}
    for secret in secrets_of(config):
        kept_in = credentials if secret.is_credential else mendable
        kept_in[f"the value of {secret.place}"] = _secret_digest(str(secret.value), salt)
    for index, reward in enumerate(config.rewards):
        url = str(reward.args.get("base_url")) if reward.fn == "judge" else reward.fn
        if is_url(url):
            address = url.partition("?")[0].rpartition("@")[2].rpartition("://")[2]
            mendable.pop(f"the value of rewards[{index}].fn", None)
            mendable[f"the server of rewards[{index}]"] = _secret_digest(address, salt)
    if config.eval.pass_at:
        mendable["what eval/pass@k counts"] = f"{config.eval.pass_of} >= {config.eval.pass_reward}"
    return {"mendable": mendable, "credentials": credentials}


def meaning(identity: Identity) -> dict[str, Any]:
    """Returns the keys of an identity that say what a checkpoint's tensors and token ids stand for."""
    prefixes = ("model.kind", "lora.", *(key for kind in kind_classes().values() for key in kind.meaning_keys))
    return {key: value for key, value in identity.items() if key.startswith(prefixes)}


def starting_model_part(identity: Identity) -> dict[str, Any]:
    """Returns the keys of an identity that identify the starting model."""
    return {key: value for key, value in identity.items() if key.startswith("model.path")}


def differences(stored: Identity, current: Identity) -> list[str]:
    """Returns a message for each reason why `current` cannot resume the `stored` run; none if that is empty."""
    if not stored:
        return []
    by_rows = bool(stored.get("rows") and current.get("rows"))
    # A key that the stored run lacks came with a later release, so the run had its default.
    stored = run_identity(default_config(stored.get("algorithm.name", "grpo")), {}) | with_later_keys(stored)
    reasons = []
    for key, value in current.items():
        if key not in stored or key in (*RECORDED, "data.eval") or (by_rows and key in READER_KEYS):
            continue
        before = hidden_alike(stored[key], value)
        if before == hidden_alike(value, before):
            continue
        if isinstance(value, dict) and value.keys() == {"content"}:
            reasons.append(f"{key} has other content")
        else:
            reasons.append(f"{key} was {json.dumps(before)} and is now {json.dumps(value)}")
    return (_compare_rows(stored, current)[0] if by_rows else []) + reasons


def require_same_run(run_dir: Path, stored: Identity, current: Identity) -> None:
    """Raises InputError, with all the `differences`, unless `current` can resume the run that is `stored` there."""
    if changed := differences(stored, current):
        raise InputError(
            f"run.dir: {run_dir} holds a run that this config would not continue: {'; '.join(changed)}. Undo the "
            f"change, or choose another run.dir. With run.from={run_dir}, a new run goes on from this one's checkpoint"
        )


def accepted_edits(stored: Identity, current: Identity) -> list[str]:
    """Returns a message for each edit that a resume accepts: of rows, code or a setting from the environment."""
    edits = _compare_rows(stored, current)[1] if stored.get("rows") and current.get("rows") else []
    if has_other_evaluation(stored, current):
        edits.append("data.eval is another set, so later scores are not comparable with earlier ones")
    return edits + _changed(stored, current, "mendable")


def has_other_episodes(stored: Identity, current: Identity, config: Config) -> bool:
    """Returns whether the job in `config` would play its episodes otherwise than the `stored` run did."""
    specs = [spec for spec in (config.env.agent, config.env.fn, *config.env.tools) if spec]
    of_env = ("the value of env.", *(f"the code of {_without_location(spec)} " for spec in specs))
    return (
        bool(differences(stored, current))
        or stored.get("parent") != current.get("parent")
        or stored.get("rows", {}).get("data.train") != current.get("rows", {}).get("data.train")
        or any(change.startswith(of_env) for change in _changed(stored, current, "mendable"))
    )


def has_other_evaluation(stored: Identity, current: Identity) -> bool:
    """Returns whether `data.eval` has been replaced, added or removed, as against mended."""
    if stored.get("rows") and current.get("rows"):
        return _compare_set(stored, current, "data.eval").is_another
    return stored.get("data.eval", current.get("data.eval")) != current.get("data.eval")


def rotated(stored: Identity, current: Identity) -> list[str]:
    """Returns a message for each credential whose value has changed."""
    return _changed(stored, current, "credentials")


def _changed(stored: Identity, current: Identity, key: str) -> list[str]:
    before = stored.get("mendable", {}) | stored.get("credentials", {})
    return [
        f"{name} has changed" for name, digest in current.get(key, {}).items() if before.get(name, digest) != digest
    ]


@dataclass(frozen=True)
class _SetChange:
    """How the rows of `data.train` or `data.eval` differ from the stored ones."""

    extent: str = ""  # in words; empty if the rows are the same
    is_another: bool = False  # more than a mended set
    has_other_tokens: bool = False  # in rows that are the same


def _compare_rows(stored: Identity, current: Identity) -> tuple[list[str], list[str]]:
    """Returns messages for the changes to the data that a resume refuses, and for those that it accepts."""
    held_out = _compare_set(stored, current, "data.eval")
    # Training rows that are held out are not used, so their number may change with the held-out set.
    train = _compare_set(stored, current, "data.train", same_use=not held_out.is_another)
    refused = [f"data.train has other content ({train.extent})"] if train.is_another else []
    if train.has_other_tokens or held_out.has_other_tokens:
        refused.append("the tokenised data has other content")
    changes = {"data.train": train, "data.eval": held_out}
    mended = {key: change.extent for key, change in changes.items() if change.extent and not change.is_another}
    return refused, [f"{key} has changed ({extent})" for key, extent in mended.items()]


def _compare_set(stored: Identity, current: Identity, key: str, *, same_use: bool = True) -> _SetChange:
    before = stored["rows"].get(key, {"size": 0, "used": 0})
    now = current["rows"].get(key, {"size": 0, "used": 0})
    if before == now:
        return _SetChange()
    if before.get("sources") != now.get("sources"):
        spelled = (", ".join(rows.get("sources", ["one path"])) for rows in (before, now))
        return _SetChange("it had {}, and now has {}".format(*spelled), is_another=True)
    use = f"{before['used']:,} rows were used, and now {now['used']:,}" if before["used"] != now["used"] else ""
    if before["size"] != now["size"] or (use and same_use):
        return _SetChange(use or f"it had {before['size']:,} rows, and now has {now['size']:,}", is_another=True)
    changed = _differing(before["digests"], now["digests"])
    compared = len(now["digests"]) // DIGEST_DIGITS
    count = f"{len(changed):,} of {compared:,} rows{' compared' if compared < now['size'] else ''} differ"
    if len(changed) > math.ceil(_MOST_MENDED * compared) or len(changed) > compared / 4:
        return _SetChange(count, is_another=True)
    is_edited = changed or before["files"] != now["files"]
    other_tokens = _differing(before["tokens"], now["tokens"]) - changed
    return _SetChange(
        count if is_edited else use and f"as held-out rows are left out, {use}", has_other_tokens=bool(other_tokens)
    )


def _differing(first: str, second: str) -> set[int]:
    """Returns the offsets at which two strings of concatenated digests differ."""
    starts = range(0, min(len(first), len(second)), DIGEST_DIGITS)
    return {start for start in starts if first[start : start + DIGEST_DIGITS] != second[start : start + DIGEST_DIGITS]}


def _without_location(spec: str) -> str:
    """Returns a function's spec without its folder or URL, since a project may move, and so may a server."""
    if is_url(spec):
        return "a server"
    file = file_of(spec)
    return f"{file.name}:{split_spec(spec)[1]}" if file else spec


def _code_digest(spec: str) -> str:
    """Returns a digest of a function's file and the local modules that it imports, or of a loaded module's file."""
    if spec.startswith(PREFIX):
        return function_digest(spec)
    if file := file_of(spec):
        files = local_imports(file) if file.is_file() else []
    else:
        origin = getattr(sys.modules.get(split_spec(spec)[0]), "__file__", None)
        files = [Path(origin)] if origin else []
    return hashlib.sha256(b"".join(sorted(file.read_bytes() for file in files))).hexdigest()[:16]


def _secret_digest(value: str, salt: str) -> str:
    """Returns a slow hash of two bytes: enough to notice a change, and too little to confirm a guess."""
    return hashlib.pbkdf2_hmac("sha256", value.encode(errors="surrogateescape"), salt.encode(), 100_000, 2).hex()

"""Writes docs/config.md from the schema: `make docs`."""

import json
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Literal, get_args, get_origin

from rlsys import load_config
from rlsys.config.algorithm import OPTIONS_BY_CHOICE, PRESETS
from rlsys.config.cluster import ROLES, RoleConfig
from rlsys.config.data import SourceConfig
from rlsys.config.options import REQUIRED, leaves
from rlsys.config.schema import Config, ModelConfig, RewardConfig
from rlsys.kinds.interleaved.config import INTERLEAVED
from rlsys.kinds.world.config import WORLD

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """\
# Config

<!-- Generated from rlsys/config by `make docs`. -->

A config is a YAML file, or the name of a shipped recipe. `key=value` arguments override it, in order:

```sh
rlsys train job.yaml run.seed=1 algorithm.name=rec rewards.0.weight=0.5 'rollout.stop=["</answer>"]'
```

- Only `model.path`, `data.train` and `rewards` are required. Supervised training, distillation, and jobs with
  `env.agent` or `env.fn` need no rewards.
- Paths in a file are relative to that file. `run.dir`, and paths on the command line, are relative to the current
  folder.
- A key that takes text gets it as typed, such as `1.10` or `no`, and for a number `010` is ten. In free mappings such
  as `args`, ordinary numbers, `true`, `no` and `null` have their YAML meaning, and `007` and `1:30` are text.
- An override is one value, with any `#` or spaces in it. It is read as YAML only where it is a list or a mapping, or
  wholly within quotes. A mapping is merged into the one that is there, but `{}` empties it, as in `run.mlflow={}`.
- A value may refer to another, as in `${rollout.max_new_tokens}`; write `\\${` for the literal text.
- Keys marked **R** may change when a run [resumes](runs.md#resuming).
- A default is what a job gets that leaves the key out. Where it depends on the [preset](objectives.md#presets), the
  role or the model, each case is listed.
"""
# Loading moves these into the job's `rewards`, so they are no field of a source.
SOURCE_REWARDS = "| `rewards` | `[]` |  | Rewards that take the place of the job's, for this source's prompts. |\n"


def shown(value):
    return "required" if value == REQUIRED else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def by_case(usual, cases):
    """Words the `usual` value, and those of `cases`, a value by name, that differ from it."""
    names = {shown(usual): []}
    for name, value in cases.items():
        names.setdefault(shown(value), []).append(f"`{name}`")
    commonest = max(names, key=lambda value: len(names[value]))
    if 2 * len(names[commonest]) <= len(cases) or not names[shown(usual)]:
        commonest = shown(usual)
    listed = [f"{value} for {', '.join(names[value])}" for value in names if value != commonest]
    return "; ".join([commonest, *listed] if commonest == shown(usual) else [*listed, f"else {commonest}"])


@cache
def loaded(**algorithm):
    """The config of a job that sets only what is required, and these `algorithm` keys."""
    required = {"model": {"path": "model"}, "data": {"train": "train.jsonl"}, "rewards": [{"fn": "exact_match"}]}
    teacher = {"reference": {"model": "teacher"}} if algorithm.get("name") == "distill" else {}
    config = load_config(required | {"algorithm": algorithm | teacher})
    config.algorithm.reference.model = None  # which that preset requires, and does not give
    return config


def part_that_reads(key):
    """Such as {"advantage": "gae"}; empty for a key that is no option of one part."""
    name = key.removeprefix("algorithm.")
    return {part: choice for (part, choice), options in OPTIONS_BY_CHOICE.items() if name in options}


def effective_default(key, declared):
    """Words what a job gets for `key`, which loading and planning may fill in where the schema has `declared`."""
    section, _, name = key.partition(".")
    if (section == "algorithm" and name != "name") or key == "rollout.tie_retries":
        part, read = part_that_reads(key), attrgetter(key)
        presets = {preset: loaded(name=preset) for preset in PRESETS}
        cases = {
            preset: read(config) for preset, config in presets.items() if part.items() <= vars(config.algorithm).items()
        }
        return by_case(read(loaded(**part)), cases)
    if name.startswith("ROLE."):
        return by_case(declared, {role: attrgetter(key.replace("ROLE", role))(loaded()) for role in ROLES})
    if key == "eval.beams":
        world = Config(model=ModelConfig(kind="world"))
        return f"{shown(loaded().eval_beams)}; {shown(world.eval_beams)} for a world model"
    for saved in (WORLD, INTERLEAVED):
        if section == saved.name and saved.defaults.get(name) is not None:
            return f"the model's, else {shown(saved.defaults[name])}"
    return shown(declared)


def row(key, spec, value):
    doc = spec.metadata["doc"]
    for part, choice in part_that_reads(key).items():
        doc += f" Only with `{part}: {choice}`."
    literals = [kind for kind in (spec.type, *get_args(spec.type)) if get_origin(kind) is Literal]
    valid = [f"`{choice}`" for literal in literals for choice in get_args(literal)]
    if bool in get_args(spec.type):
        valid += ["`true`", "`false`"]
    valid += [f"{name.replace('_', ' ')} {bound}" for name, bound in spec.metadata["bounds"].items()]
    mark = " **R**" if spec.metadata["may_change"] else ""
    return f"| `{key.partition('.')[2]}`{mark} | {effective_default(key, value)} | {', '.join(valid)} | {doc} |\n"


def page():
    sections, shared = {}, vars(RoleConfig())
    for key, spec, value in leaves(Config(rewards=[RewardConfig()])):
        # The roles have the same keys, so one stands for all.
        if (
            key.startswith(("cluster.reference.", "cluster.reward", "cluster.environment.", "cluster.learner."))
            and spec.name in shared
        ):
            continue
        key = key.replace("cluster.rollout.", "cluster.ROLE.")
        sections.setdefault(key.partition(".")[0].replace("[0]", " (a list)"), []).append(row(key, spec, value))
        if key == "data.short_episodes":
            sections["a source (in a list under data.train or data.eval)"] = [
                row(f"source.{key}", spec, value) for key, spec, value in leaves(SourceConfig())
            ] + [SOURCE_REWARDS]
    head = "| key | default | valid | meaning |\n|---|---|---|---|\n"
    tables = "".join(f"\n## {name}\n\n{head}{''.join(rows)}" for name, rows in sections.items())
    return f"{INTRODUCTION}{tables}\nROLE is one of {', '.join(f'`{role}`' for role in ROLES)}.\n"


if __name__ == "__main__":
    PAGE.write_text(page())

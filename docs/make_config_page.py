"""Writes docs/config.md from the schema: `make docs`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from rlsys.config.algorithm import OWNED
from rlsys.config.options import REQUIRED, leaves
from rlsys.config.schema import Config, RewardConfig, RoleConfig

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """\
# Config

<!-- Generated from rlsys/config by `make docs`. -->

A config is a YAML file, or the name of a shipped recipe. `key=value` arguments override it, in order:

```sh
rlsys train job.yaml run.seed=1 algorithm.name=rec rewards.0.weight=0.5 'rollout.stop=["</answer>"]'
```

- Only `model.path`, `data.train` and `rewards` are required; supervised training needs no rewards.
- Paths in a file are relative to that file. `run.dir`, and paths on the command line, are relative to the current
  folder.
- A key that takes text gets it as typed, such as `1.10` or `no`, and for a number `010` is ten. In free mappings such as
  `args`, ordinary numbers, `true`, `no` and `null` have their YAML meaning, and `007` and `1:30` are text.
- An override is one value, with any `#` or spaces in it. It is read as YAML only where it is a list or a mapping, or
  wholly within quotes.
- A value may refer to another, as in `${rollout.max_new_tokens}`; write `\\${` for the literal text.
- Keys marked **R** may change when a run [resumes](runs.md#resuming).
- `algorithm` defaults are those of the default preset's parts; [presets](objectives.md#presets) change some. `grpo`
  and `ppo` set `reference.beta` to 0.04.
"""


def row(key, spec, value):
    doc = spec.metadata["doc"]
    for (part, choice), options in OWNED.items():
        if key.startswith("algorithm.") and spec.name in options:
            value, doc = options[spec.name], f"{doc} Only with `{part}: {choice}`."
    literals = [kind for kind in (spec.type, *get_args(spec.type)) if get_origin(kind) is Literal]
    valid = [f"`{choice}`" for literal in literals for choice in get_args(literal)]
    valid += [f"{name.replace('_', ' ')} {bound}" for name, bound in spec.metadata["bounds"].items()]
    default = "required" if value == REQUIRED else f"`{value if isinstance(value, str) else json.dumps(value)}`"
    mark = " **R**" if spec.metadata["may_change"] else ""
    return f"| `{key.partition('.')[2]}`{mark} | {default} | {', '.join(valid)} | {doc} |\n"


def page():
    sections, shared = {}, vars(RoleConfig())
    for key, spec, value in leaves(Config(rewards=[RewardConfig()])):
        # The roles have the same keys, so one stands for all.
        if key.startswith(("cluster.reference.", "cluster.reward", "cluster.learner.")) and spec.name in shared:
            continue
        key = key.replace("cluster.rollout.", "cluster.ROLE.")
        sections.setdefault(key.partition(".")[0].replace("[0]", " (a list)"), []).append(row(key, spec, value))
    head = "| key | default | valid | meaning |\n|---|---|---|---|\n"
    tables = "".join(f"\n## {name}\n\n{head}{''.join(rows)}" for name, rows in sections.items())
    return f"{INTRODUCTION}{tables}\nROLE is `rollout`, `reference`, `reward`, `reward_model` or `learner`.\n"


if __name__ == "__main__":
    PAGE.write_text(page())

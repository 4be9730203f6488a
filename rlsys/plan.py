"""Everything that can be checked and worked out before Ray starts."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from rlsys.config import Config
from rlsys.data.prompts import load_prompts, prompts_fingerprint, tokens_fingerprint
from rlsys.learner.algorithm import Algorithm
from rlsys.model_files import locate_model, model_fingerprint, parameter_counts
from rlsys.policies.tokenizer import Tokenizer
from rlsys.rewards.function import load_rewards
from rlsys.runs.folder import RunFolder
from rlsys.runs.identity import run_identity
from rlsys.trajectory import Prompt


@dataclass(frozen=True)
class Plan:
    config: Config
    train: list[Prompt]
    held_out: list[Prompt]
    parameters: int
    identity: dict[str, Any]

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles that training starts."""
        reference = ("reference",) if self.config.algorithm.reference.beta else ()
        return ("learner", "rollout", *reference, "reward")


def make_plan(config: Config) -> Plan:
    """Raises InputError for a bad model, data file or function."""
    rewards = load_rewards(config.rewards)
    Algorithm(config).rehearse()
    folder = locate_model(config.model.path)
    # A resumed run keeps the time of its first start, so that its prompts stay the same.
    record = RunFolder(config.run.dir).record()
    started = record["identity"]["started"] if record else datetime.now().isoformat(timespec="seconds")
    parameters, tokenizer = parameter_counts(folder).total(), Tokenizer(folder, datetime.fromisoformat(started))
    splits = {split: load_prompts(split, config, tokenizer) for split in ("train", "eval")}
    for split, prompts in splits.items():
        for reward in rewards if prompts else ():
            reward.check(prompts, f"data.{split}: {getattr(config.data, split)}")
    contents = {f"data.{split}": prompts_fingerprint(prompts) for split, prompts in splits.items()}
    contents["model.path"] = model_fingerprint(folder)
    contents["the tokenised data"] = tokens_fingerprint(splits["train"] + splits["eval"], tokenizer)
    identity = run_identity(config, contents) | {"started": started}
    return Plan(config, splits["train"], splits["eval"], parameters, identity)

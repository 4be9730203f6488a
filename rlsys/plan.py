"""Everything that can be checked and worked out before any worker starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np

from rlsys.arrays import release_memory
from rlsys.config import Config
from rlsys.config.checks import check_kind
from rlsys.data.prompts import load_texts
from rlsys.data.scenes import load_scenes
from rlsys.learner.algorithm import Algorithm
from rlsys.model_files import locate_model, model_fingerprint, parameter_counts
from rlsys.policies.loading import empty_policy
from rlsys.policies.model_config import model_kind
from rlsys.rewards.function import load_rewards
from rlsys.rewards.measures import check_measures
from rlsys.rewards.trial import made_up
from rlsys.rollout.dialogues import check_environment
from rlsys.runs.folder import RunFolder
from rlsys.runs.identity import run_identity
from rlsys.trajectory import Prompt
from rlsys.vision.lpips import load_lpips


@dataclass(frozen=True)
class Plan:
    config: Config  # with all that follows from the model and the data filled in
    train: Sequence[Prompt]
    held_out: list[Prompt]
    parameters: int
    published: int  # parameters in a version of the weights
    identity: dict[str, Any]
    background: np.ndarray | None = None  # of a world model's episodes
    notes: Mapping[str, str] = field(default_factory=dict)
    longest: int = 0  # tokens in a prompt, of those that are in memory
    async_rewards: tuple[int, ...] = ()  # by index

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles that training starts."""
        algorithm = self.config.algorithm
        generates = bool(self.held_out) or not algorithm.supervised
        needed = {"rollout": generates, "reference": algorithm.reference.beta, "reward": generates}
        needed["reward_model"] = generates and any(reward.model for reward in self.config.rewards)
        return ("learner", *(role for role in needed if needed[role]))


def make_plan(config: Config) -> Plan:
    """Raises InputError for a bad model, data file or function."""
    folder = locate_model(config.model.path)
    check_kind(config := replace(config, model=replace(config.model, kind=model_kind(config, folder))))
    rewards = load_rewards(config)
    Algorithm(config).rehearse()
    # A resumed run keeps the time of its first start, so that its prompts stay the same.
    record = RunFolder(config.run.dir).record()
    started = record["identity"]["started"] if record else datetime.now().isoformat(timespec="seconds")
    parameters = parameter_counts(folder).total()
    if config.is_world and config.data.eval:
        check_measures(config)
    data = (
        load_scenes(config, folder) if config.is_world else load_texts(config, folder, datetime.fromisoformat(started))
    )
    scored = {"train": [] if config.algorithm.supervised else data.sample, "eval": data.held_out}
    for split, prompts in scored.items():
        if prompts:
            source, offer = f"data.{split}: {getattr(config.data, split)}", made_up(config, prompts[0], data.background)
            check_environment(config, prompts[0])
            for reward in rewards:
                reward.check(offer, source)
                reward.check_answers((replace(offer, prompt=prompt) for prompt in prompts), source)
    models = {f"rewards[{at}].model": locate_model(own.model) for at, own in enumerate(config.rewards) if own.model}
    prints = {key: model_fingerprint(own) for key, own in (models | {"model.path": folder}).items()}
    identity = run_identity(data.config, {**data.fingerprints, **prints})
    published = parameters
    if config.lora.rank:
        published = sum(parameter.numel() for parameter in empty_policy(config).trained_parameters().values())
    identity |= {"started": started}
    load_lpips.cache_clear()
    release_memory()  # codecs and encoders have run on this process's card, which a worker will need
    return Plan(
        *(data.config, data.train, data.held_out, parameters, published, identity, data.background, data.notes),
        longest=max(len(prompt.tokens) for prompt in (*data.sample, *data.held_out)),
        async_rewards=tuple(index for index, reward in enumerate(rewards) if reward.is_async),
    )

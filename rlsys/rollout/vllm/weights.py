"""Putting a version of the weights into a running vLLM."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from vllm.lora.request import LoRARequest

from rlsys.config import Config
from rlsys.errors import RunError
from rlsys.policies.loading import empty_policy
from rlsys.policies.weights import Bucket, checked
from rlsys.rollout.vllm.relay import relay
from rlsys.rollout.vllm.scratch import scratch_folder

_ADVICE = "rlsys cannot train this model with vLLM, so set rollout.engine=torch"


class Weights:
    def __init__(self, llm: Any, config: Config) -> None:
        self._llm, self._shards, self._policy = llm, config.rollout.tensor_parallel, empty_policy(config)
        self._folder = tempfile.TemporaryDirectory(dir=scratch_folder())
        self.adapter: Any = None  # what a request names in order to get the newest one

    def load(self, buckets: Iterable[Bucket]) -> None:
        named = (
            {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
            for tensors in checked(self._policy.trained_parameters(), buckets)
        )
        (self._swap_adapter if self._policy.adapters else self._reload)(named)
        if not self._llm.reset_prefix_cache():
            raise RunError("vLLM did not empty its prefix cache, which holds what older weights computed")

    def _reload(self, buckets: Iterator[dict[str, Tensor]]) -> None:
        stored = self._as_stored(buckets)
        if self._shards == 1:
            missed = self._llm.collective_rpc("take_weights", args=((p for own in stored for p in own.items()),))
        else:
            with relay(stored, self._shards) as relayed:
                missed = self._llm.collective_rpc("take_weights", args=(relayed,))
        self._llm.llm_engine.reset_encoder_cache()  # the shards have emptied theirs, and the scheduler must know
        if missed[0]:
            raise RunError(f"vLLM's parameter {missed[0][0]} got no new value; {_ADVICE}")

    def _as_stored(self, buckets: Iterator[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """With the names and layout of a model's files, which vLLM reads. A tied weight goes under each name."""
        model, names = self._policy.model, defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(name)
        aliases = {own[0]: own for own in names.values()}
        for tensors in buckets:
            yield revert_weight_conversion(model, {alias: t for name, t in tensors.items() for alias in aliases[name]})

    def _swap_adapter(self, buckets: Iterator[dict[str, Tensor]]) -> None:
        """vLLM reads adapters only from files, and knows them by number and name, so each version gets new ones."""
        assert self._policy.adapters
        engine, old = self._llm.llm_engine, self.adapter
        number = old.lora_int_id + 1 if old else 1
        folder = Path(self._folder.name, str(number))
        self._policy.adapters.save(folder, {name: t.clone() for tensors in buckets for name, t in tensors.items()})
        if old:
            engine.remove_lora(old.lora_int_id)
            shutil.rmtree(old.lora_path)
        self.adapter = LoRARequest(str(number), number, str(folder))
        engine.add_lora(self.adapter)
        if unused := self._llm.collective_rpc("unused_adapters", args=(number,))[0]:
            raise RunError(f"vLLM has no layer for the adapter of {unused[0]}; {_ADVICE}")

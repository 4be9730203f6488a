"""Putting a version of the weights into a running vLLM."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from safetensors.torch import load_file, save_file
from torch import Tensor
from vllm.lora.request import LoRARequest

from rlsys.config.schema import Config, LoraConfig
from rlsys.errors import RunError
from rlsys.model.changes import Change
from rlsys.model.loading import empty_policy, read_policy
from rlsys.model.precision import compute_type
from rlsys.model.stored import StoredLayout, first_names
from rlsys.model.weights import Bucket, Delivered, checked_tensors, load_buckets
from rlsys.rollout.engines.vllm.relay import relay
from rlsys.rollout.engines.vllm.scratch import scratch_folder
from rlsys.utils.tensors import to_array, to_tensor

_PEFT_PREFIX = "base_model.model."
_ADVICE = "rlsys cannot train this model with vLLM, so set rollout.engine=torch"


def merges_adapters(config: Config) -> bool:
    """Returns whether vLLM gets whole weights in a job with LoRA, because its adapters reach experts."""
    adapters = empty_policy(config).adapters if config.lora.rank else None
    return adapters is not None and adapters.has_experts


class Weights:
    """Loads each new version of the policy into `llm`, as whole weights or as a LoRA adapter.

    An adapter that reaches experts is merged on its way, as vLLM takes those for only some models and devices. For
    that, this holds the base weights in main memory.
    """

    def __init__(self, llm: Any, config: Config) -> None:
        self._llm = llm
        self._shards = config.rollout.tensor_parallel
        self._merges = merges_adapters(config)
        self._policy = read_policy(config, compute_type(config)) if self._merges else empty_policy(config)
        self._names = first_names(empty_policy(replace(config, lora=LoraConfig())).model)
        self._layout = StoredLayout(config)
        self._trains_vision = config.model.train_vision
        self._folder = tempfile.TemporaryDirectory(dir=scratch_folder())
        self._base: dict[str, Tensor] = {}
        self.adapter: Any = None  # the newest adapter's LoRARequest, which each request must name

    def load(self, buckets: Iterable[Delivered], *, is_base: bool) -> None:
        """Loads one version's `buckets`, and empties the prefix cache. Raises RunError if vLLM misses a part.

        vLLM fuses, shards and packs its weights, so changes cannot be made there. A version that `is_base` for some is
        therefore held in main memory.
        """
        whole = [self._apply_to_base(bucket) for bucket in buckets] if is_base else cast(Iterable[Bucket], buckets)
        named = (
            {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
            for tensors in checked_tensors(self._policy.trained_parameters(), whole)
        )
        if self._merges:
            assert self._policy.adapters
            load_buckets(self._policy.trained_parameters(), whole)
            self._reload({name: weight} for name, weight in self._policy.adapters.merged_weights())
        elif self._policy.adapters:
            self._swap_adapter(named)
        else:
            self._reload(named)
        if not self._llm.reset_prefix_cache():
            raise RunError("vLLM did not empty its prefix cache, which holds what older weights computed")

    def _apply_to_base(self, bucket: Delivered) -> Bucket:
        """Brings the held version of a bucket's tensors up to date, and returns them."""
        for name, part in bucket.items():
            if isinstance(part, Change):
                part.apply(self._base[name], name)
            else:
                self._base[name] = to_tensor(part).clone()
        return {name: to_array(self._base[name]) for name in bucket}

    def _reload(self, buckets: Iterator[dict[str, Tensor]]) -> None:
        """Replaces all weights. vLLM builds each layer anew, so the untrained tensors come from the model's files."""
        names = self._names  # a tied weight goes under each of its names
        stored = self._layout.as_stored(
            {name: tensors[first] for name, first in names.items() if first in tensors} for tensors in buckets
        )
        untrained = self._layout.untrained_tensors(names)
        with ExitStack() as stack:
            trained: Iterable[tuple[str, Tensor]]
            if self._shards == 1:
                trained = (named for tensors in stored for named in tensors.items())
            else:
                trained = stack.enter_context(relay(stored, self._shards))
            missed = self._llm.collective_rpc("take_weights", args=(trained, untrained, self._trains_vision))
        self._llm.llm_engine.reset_encoder_cache()  # the shards have emptied theirs, and the scheduler must know
        if missed[0]:
            raise RunError(f"vLLM's parameter {missed[0][0]} got no new value; {_ADVICE}")

    def _swap_adapter(self, buckets: Iterator[dict[str, Tensor]]) -> None:
        """Replaces the adapter. vLLM reads one only from files, and needs a new number and name for each version."""
        assert self._policy.adapters
        engine = self._llm.llm_engine
        old = self.adapter
        number = old.lora_int_id + 1 if old else 1
        folder = Path(self._folder.name, str(number))
        weights = {name: tensor.clone() for tensors in buckets for name, tensor in tensors.items()}
        self._policy.adapters.save(folder, weights)
        self._rename_adapter(folder / "adapter_model.safetensors")
        if old:
            engine.remove_lora(old.lora_int_id)
            shutil.rmtree(old.lora_path)
        self.adapter = LoRARequest(str(number), number, str(folder))
        engine.add_lora(self.adapter)
        if unused := self._llm.collective_rpc("unused_adapters", args=(number,))[0]:
            raise RunError(f"vLLM has no layer for the adapter of {unused[0]}; {_ADVICE}")

    def _rename_adapter(self, file: Path) -> None:
        """Names the layers in an adapter's file as the model's files do, since vLLM looks them up by those names."""
        renamed = {
            _PEFT_PREFIX + self._layout.stored_name(name.removeprefix(_PEFT_PREFIX)): tensor
            for name, tensor in load_file(file).items()
        }
        file.unlink()  # the tensors are mapped from it, so it must not be overwritten
        save_file(renamed, file)

"""From a config to a running `vllm.LLM`."""

from collections.abc import Mapping
from typing import Any

import torch
import vllm
from vllm.platforms import current_platform

from rlsys.config.schema import Config
from rlsys.errors import InputError, RunError
from rlsys.model.model_config import whole_config
from rlsys.model.precision import compute_type
from rlsys.rollout.engines.vllm.scratch import scratch_as_temporary_folder
from rlsys.rollout.engines.vllm.weights import merges_adapters

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM has kernels for
# The share that vLLM takes of the memory that is free for it.
_MEMORY = 0.9
_MEMORY_COLOCATED = 0.8  # sleeping roles keep a little more on the GPU once they have worked
_CPU_CACHE_BYTES = 2 << 30


def objection(config: Config) -> str | None:
    """Returns why the installed vLLM cannot run the model, or None if it can."""
    if not torch.cuda.is_available() and not current_platform.is_cpu():
        return "the installed vLLM needs a GPU, and this worker has none"
    names = whole_config(config.model.folder()).architectures or []
    if not set(names) & set(vllm.ModelRegistry.get_supported_archs()):
        return f"vLLM {vllm.__version__} does not know the architecture {', '.join(names) or 'of this model'}"
    return None


def start(config: Config, kind_arguments: Mapping[str, Any], share: float, *, sleeps: bool) -> Any:
    """Returns a `vllm.LLM` that uses up to `share` of each GPU, and can free it again if it `sleeps`."""
    rollout = config.rollout
    arguments: dict[str, Any] = {
        "model": str(config.model.folder()),
        "dtype": compute_type(config),
        "tensor_parallel_size": rollout.tensor_parallel,
        "distributed_executor_backend": "mp" if rollout.tensor_parallel > 1 else "uni",
        "worker_extension_cls": "rlsys.rollout.engines.vllm.shard.Shard",
        "logprobs_mode": "raw_logprobs",
        "generation_config": "vllm",  # not the model's own sampling settings and end tokens
        "enable_prefix_caching": True,
        "enable_sleep_mode": sleeps,
        "max_num_seqs": max(rollout.max_sequences, config.sequences(evaluation=False)),
        "skip_tokenizer_init": not rollout.stop,
        "language_model_only": True,  # a multimodal checkpoint that is trained as text needs no tower
        "use_tqdm_on_load": False,
    }
    arguments |= kind_arguments
    if config.lora.rank and not merges_adapters(config):
        max_rank = min(rank for rank in _LORA_RANKS if rank >= config.lora.rank)
        arguments |= {"enable_lora": True, "max_lora_rank": max_rank}
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        arguments["gpu_memory_utilization"] = min(share, free / total) * (_MEMORY_COLOCATED if sleeps else _MEMORY)
    else:
        arguments |= {"kv_cache_memory_bytes": _CPU_CACHE_BYTES, "block_size": 32, "enforce_eager": True}
        # The CPU's own kernel for this is wrong for a query that comes split by head, as LFM2's does.
        arguments["compilation_config"] = {"custom_ops": ["-rotary_embedding"]}
    try:
        with scratch_as_temporary_folder():  # vLLM never removes its sockets and its rendezvous file
            return vllm.LLM(**arguments | rollout.vllm)
    except (ValueError, TypeError, RuntimeError, AssertionError) as error:
        cause = f"vLLM did not start (rollout.engine=torch does without it): {type(error).__name__}: {error}"
        if isinstance(error, ValueError | TypeError):
            raise InputError(f"rollout.vllm: {cause}") from error
        raise RunError(cause) from error

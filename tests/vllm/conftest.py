import os

# Even in eager mode vLLM compiles small helpers, at half a minute each; and it would pin each shard to a NUMA node.
os.environ.update(TORCH_COMPILE_DISABLE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")

import pytest

WIDE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 64}
VLLM = ("rollout.engine=vllm", "rollout.vllm.kv_cache_memory_bytes=20000000")


@pytest.fixture
def configure_vllm(configure, model):
    """vLLM has no kernel for heads under 32."""

    def config(*overrides, architecture="llama", **changes):
        return configure(f"model.path={model(architecture, **WIDE | changes)}", *VLLM, *overrides)

    return config


@pytest.fixture(autouse=True, scope="session")
def engines_stay():
    """A vLLM that is freed destroys the process group, which the learner in this process needs."""
    from rlsys.rollout.engines.vllm import engine

    start, kept = engine.start, []
    engine.start = lambda *args, **options: kept.append(start(*args, **options)) or kept[-1]
    yield
    for llm in kept:
        if llm.llm_engine.vllm_config.parallel_config.tensor_parallel_size > 1:  # only these have processes to end
            llm.llm_engine.engine_core.shutdown()

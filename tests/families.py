"""The model families that the manual lists, for their tests. `make docs` writes the manual's table from it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    name: str
    architecture: str  # of `tiny.FAMILIES`, or for a model that is trained with images of `seeing.write_model`
    layers: str
    vllm: str | None  # the precision in which vLLM's CPU build runs it, or None if that cannot
    has_experts: bool = False
    with_images: tuple[str, ...] = ()  # architectures of `seeing.write_model`


FAMILIES = [
    Family("Qwen3.5", "qwen3_5", "linear attention", "bf16", with_images=("qwen3_5",)),
    Family("Qwen3.5 MoE", "qwen3_5_moe", "linear attention, experts", "bf16", has_experts=True),
    Family("Gemma 3", "gemma3_text", "sliding windows", "fp32", with_images=("gemma3",)),
    Family("Gemma 4", "gemma4_text", "windows, shared keys", "fp32", with_images=("gemma4", "gemma4_small")),
    Family("gpt-oss", "gpt_oss", "sinks, windows, experts", "fp32", has_experts=True),
    Family("Qwen3 MoE", "qwen3_moe", "experts", "fp32", has_experts=True),
    Family("GLM MoE", "glm4_moe", "experts", "fp32", has_experts=True),
    Family("DeepSeek V3", "deepseek_v3", "latent attention, experts", "fp32", has_experts=True),
    Family("LFM2", "lfm2", "convolutions", "fp32"),
]

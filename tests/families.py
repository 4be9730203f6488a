"""The model families that the manual lists, for their tests. `make docs` writes the manual's table from it."""

import re
from dataclasses import dataclass
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/limits.md"
_MARK = "<!-- Generated from tests/families.py by `make docs`. -->\n"


@dataclass(frozen=True)
class Family:
    name: str
    layers: str
    text: str | None  # its architecture in `tiny.FAMILIES`, if it is tested as a language model
    vllm: str = "fp32"  # the precision in which vLLM's CPU build runs it
    has_experts: bool = False
    with_images: tuple[str, ...] = ()  # its architectures in `seeing.write_model`
    needs_torchvision: bool = False  # for images; only vLLM's environment has it


FAMILIES = [
    Family("Qwen3.5", "linear attention", "qwen3_5", "bf16", with_images=("qwen3_5",)),
    Family("Qwen3.5 MoE", "linear attention, experts", "qwen3_5_moe", "bf16", has_experts=True),
    Family("Gemma 3", "sliding windows", "gemma3_text", with_images=("gemma3",)),
    Family(
        "Gemma 4",
        "windows, shared keys, an embedding for each layer",
        "gemma4_text",
        with_images=("gemma4", "gemma4_small"),
        needs_torchvision=True,
    ),
    Family("gpt-oss", "sinks, windows, experts", "gpt_oss", has_experts=True),
    Family("Qwen3 MoE", "experts", "qwen3_moe", has_experts=True),
    Family("GLM MoE", "experts", "glm4_moe", has_experts=True),
    Family("DeepSeek V3", "latent attention, experts", "deepseek_v3", has_experts=True),
    Family("LFM2", "convolutions", "lfm2"),
    Family("Qwen3-VL", "positions on three axes, features for several layers", None, with_images=("qwen3_vl",)),
]
AS_TEXT = [family for family in FAMILIES if family.text]


def with_images(*, torchvision):
    return [name for family in FAMILIES if family.needs_torchvision == torchvision for name in family.with_images]


def page():
    """Returns the manual's page with the table of today."""
    rows = ["| family | has | trained on | LoRA on experts | vLLM loads it and takes new weights |", "|---" * 5 + "|"]
    for family in FAMILIES:
        inputs = ", ".join(["text"] * bool(family.text) + ["images"] * bool(family.with_images))
        vllm = f"with {'text' if family.text else 'images'}, in {family.vllm}"
        rows.append(f"| {family.name} | {family.layers} | {inputs} | {'yes' * family.has_experts} | {vllm} |")
    return re.sub(rf"(?<={_MARK})(\n(\|.*\n)+)?", "\n" + "".join(f"{row}\n" for row in rows), PAGE.read_text(), count=1)


if __name__ == "__main__":
    PAGE.write_text(page())

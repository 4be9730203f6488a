"""Prepares the distillation example: `python -m rlsys.examples.halving FOLDER`.

It writes `student/`, which is SmolLM2 with every other layer, and the quickstart's rows with the whole model's reply as
their `completion`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import rlsys
from rlsys.utils.files import new_folder

_REPLY_TOKENS = 8
_ROWS_AT_ONCE = 48


def keep_half(model: Any) -> None:
    """Removes every other layer of a Llama in place. The first and the last stay."""
    layers = model.model.layers
    kept = [layers[index] for index in (*range(0, len(layers) - 2, 2), len(layers) - 1)]
    for index, layer in enumerate(kept):
        layer.self_attn.layer_idx = index
    model.model.layers = torch.nn.ModuleList(kept)
    model.config.num_hidden_layers = len(kept)


def with_replies(rows: list[dict[str, Any]], model: Any, tokenizer: Any) -> list[dict[str, Any]]:
    """Returns the rows, each with the model's greedy reply to its prompt."""
    completed = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        prompts = [row["prompt"] for row in some]
        inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=_REPLY_TOKENS, do_sample=False)
        replies = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        completed += [row | {"completion": reply} for row, reply in zip(some, replies, strict=True)]
    return completed


def main(destination: Path) -> None:
    """Writes the example's inputs into a new folder."""
    quickstart = rlsys.load_config("quickstart")
    model = transformers.AutoModelForCausalLM.from_pretrained(quickstart.model.folder(), dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(quickstart.model.folder(), padding_side="left")
    system = {"role": "system", "content": quickstart.data.system_prompt}
    with new_folder(destination) as folder:
        for which in ("train", "eval"):
            rows = map(json.loads, Path(getattr(quickstart.data, which)).read_text().splitlines())
            completed = with_replies([row | {"prompt": [system, *row["prompt"]]} for row in rows], model, tokenizer)
            (folder / f"{which}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in completed))
        keep_half(model)
        model.save_pretrained(folder / "student")
        tokenizer.save_pretrained(folder / "student")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

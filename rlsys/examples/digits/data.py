"""Data and the starting model of the examples on handwritten digits.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI,
CC BY 4.0), with its labels.
"""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rlsys.utils.files import new_folder
from rlsys.utils.imports import import_extra

_QUESTION = "Which handwritten digit is this? Answer with the digit only."
_TRAINED = 120  # images for the vision-language model, each of which costs seconds on a CPU
_HELD_OUT = 100
_PROMPTS_AN_IMAGE = 2


def prepare(destination: Path) -> None:
    """Writes the images, the data files and a small untrained language model into a new folder."""
    images, labels = load_digits()
    rng = np.random.default_rng(0)
    sums = [(a, b) for a in range(10) for b in range(10 - a)]
    with new_folder(destination) as folder:
        (folder / "images").mkdir()
        files = [f"images/{index:04}.png" for index in range(len(images))]
        for image, file in zip(images, files, strict=True):
            Image.fromarray((255 * (1 - image)).round().astype(np.uint8).reshape(8, 8)).save(folder / file)

        prompts = {(a, b): {"prompt": f"draw {a} + {b}", "answer": str(a + b)} for a, b in sums}
        # RL never sees one sum for each digit, apart from 0, which has only one.
        held_out = [prompts.pop((digit // 2, digit - digit // 2)) for digit in range(1, 10)]
        _write(folder / "draw.jsonl", prompts.values())
        _write(folder / "draw-held-out.jsonl", held_out)
        demonstrations = [
            {"prompt": f"draw {a} + {label - a}", "completion": f"{label}<image>", "completion_images": [file]}
            for file, label in zip(files, labels.tolist(), strict=True)
            for a in rng.integers(label + 1, size=_PROMPTS_AN_IMAGE).tolist()
        ]
        _write(folder / "drawn.jsonl", demonstrations)
        _write_language_model(folder / "base")

        question = [{"role": "user", "content": _QUESTION}]
        rows = [
            {"prompt": question, "image": files[index], "answer": str(labels[index])}
            for index in rng.permutation(len(files))
        ]
        _write(folder / "read.jsonl", rows[:_TRAINED])
        _write(folder / "read-held-out.jsonl", rows[-_HELD_OUT:])


@cache
def load_digits() -> tuple[np.ndarray, np.ndarray]:
    """Returns the images as ink from 0 to 1, [images, 64], and their labels."""
    images, labels = import_extra("sklearn.datasets", "digits").load_digits(return_X_y=True)
    return images / 16, labels


def _write(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_language_model(folder: Path) -> None:
    """Saves a Llama of two layers with random weights, which knows only the words of the prompts."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ["</s>", "<unk>", "draw", "+", *"0123456789"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), pre_tokenizers.Digits(True)])
    tokenizer.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", unk_token="<unk>"
    ).save_pretrained(folder)
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(words), bos_token_id=None, eos_token_id=0, **sizes)
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)

"""Data and rewards of the examples on handwritten digits: `python -m rlsys.examples.digits NEW_FOLDER`.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI,
CC BY 4.0), with its labels.
"""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rlsys.errors import InputError
from rlsys.extras import import_extra
from rlsys.files import new_folder

_QUESTION = "Which handwritten digit is this? Answer with the digit only."
_SEEN, _HELD_OUT = 120, 100  # images for the vision-language model, each of which costs seconds on a CPU
_PROMPTS_AN_IMAGE = 2

Drawn = Sequence[np.ndarray]  # for each completion, [images, 8, 8, 3]


def reads_digit(completions: Sequence[Any], answer: Sequence[str]) -> list[float]:
    """1 where the reply's only number is the answer."""
    return [float(re.findall(r"\d+", c[-1]["content"]) == [own]) for c, own in zip(completions, answer, strict=True)]


def classifier(completions: Sequence[str], drawn_images: Drawn, answer: Sequence[str]) -> list[float]:
    """A logistic regression's probability that the picture shows the answer; 0 unless that is written before it."""
    pictures, valid = _pictures(completions, drawn_images, answer)
    return (_fitted("reward").predict_proba(pictures)[:, int(answer[0])] * valid).tolist()


def judged(completions: Sequence[str], drawn_images: Drawn, answer: Sequence[str]) -> list[float]:
    """The same as right or wrong, by nearest neighbours among the half of the digits that `classifier` never saw."""
    pictures, valid = _pictures(completions, drawn_images, answer)
    return ((_fitted("judge").predict(pictures) == int(answer[0])) * valid).tolist()


def variety(drawn_images: Drawn) -> list[float | None]:
    """The mean absolute difference between the pictures of a group, for each of its members."""
    pictures = [own[0] for own in drawn_images if len(own)]
    distances = [np.abs(one - other).mean() for one, other in combinations(pictures, 2)]
    return [float(np.mean(distances)) if distances else None] * len(drawn_images)


def prepare(destination: Path) -> None:
    images, labels = _digits()
    rng, sums = np.random.default_rng(0), [(a, b) for a in range(10) for b in range(10 - a)]
    with new_folder(destination) as folder:
        (folder / "images").mkdir()
        files = [f"images/{index:04}.png" for index in range(len(images))]
        for image, file in zip(images, files, strict=True):
            Image.fromarray((255 * (1 - image)).round().astype(np.uint8).reshape(8, 8)).save(folder / file)

        asked = [{"prompt": f"draw {a} + {b}", "answer": str(a + b)} for a, b in sums]
        # The first ten ask for each digit once, and are those that an evaluation draws.
        _write(folder / "draw.jsonl", asked)
        shown = [
            {"prompt": f"draw {a} + {label - a}", "completion": f"{label}<image>", "completion_images": [file]}
            for file, label in zip(files, labels.tolist(), strict=True)
            for a in rng.integers(label + 1, size=_PROMPTS_AN_IMAGE).tolist()
        ]
        _write(folder / "drawn.jsonl", shown)
        _write_language_model(folder / "base")

        question = [{"role": "user", "content": _QUESTION}]
        rows = [{"prompt": question, "image": files[i], "answer": str(labels[i])} for i in rng.permutation(len(files))]
        _write(folder / "read.jsonl", rows[:_SEEN])
        _write(folder / "read-held-out.jsonl", rows[-_HELD_OUT:])


@cache
def _digits() -> tuple[np.ndarray, np.ndarray]:
    """Ink from 0 to 1, [images, 64], and the labels."""
    images, labels = import_extra("sklearn.datasets", "digits").load_digits(return_X_y=True)
    return images / 16, labels


@cache
def _fitted(role: str) -> Any:
    images, labels = _digits()
    if role == "reward":
        return (
            import_extra("sklearn.linear_model", "digits")
            .LogisticRegression(max_iter=1000)
            .fit(images[::2], labels[::2])
        )
    return import_extra("sklearn.neighbors", "digits").KNeighborsClassifier(3).fit(images[1::2], labels[1::2])


def _pictures(completions: Sequence[str], drawn: Drawn, answer: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    ink = [1 - own[0].mean(-1).ravel() if len(own) else np.zeros(64) for own in drawn]
    written = [
        text == f"{own}<image>" and len(images) == 1
        for text, own, images in zip(completions, answer, drawn, strict=True)
    ]
    return np.array(ink), np.array(written, float)


def _write(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_language_model(folder: Path) -> None:
    """A Llama of two layers with random weights, which knows only the words of the prompts."""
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


if __name__ == "__main__":
    try:
        prepare(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
    except InputError as error:
        sys.exit(f"error: {error}")

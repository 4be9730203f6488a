"""Makes the student of the distillation example: `python -m rlsys.examples.halving SMOLLM2_FOLDER NEW_FOLDER`."""

import sys
from pathlib import Path

import torch
import transformers

from rlsys.utils.files import new_folder

# What is left of SmolLM2-135M-Instruct when layers are removed greedily, by the KL to the whole model on six of the
# quickstart's training prompts. That KL is then 3.5 a token, against 10.4 with every other layer.
KEPT_LAYERS = (0, 1, 2, 7, 8, 9, 11, 15, 18, 19, 20, 23, 24, 28, 29)


def write_half(whole: Path, destination: Path) -> None:
    """Writes the Llama of 30 layers in the folder `whole`, with only its KEPT_LAYERS, into a new folder."""
    model = transformers.AutoModelForCausalLM.from_pretrained(whole, dtype=torch.float32)
    model.model.layers = torch.nn.ModuleList(model.model.layers[index] for index in KEPT_LAYERS)
    model.config.num_hidden_layers = len(KEPT_LAYERS)
    with new_folder(destination) as folder:
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(whole).save_pretrained(folder)


if __name__ == "__main__":
    write_half(Path(sys.argv[1]), Path(sys.argv[2]))

"""A user's codec and bit layers, and tiny interleaved models."""

import json

import torch
from safetensors.torch import save_file

BEGIN, END = "g", "h"


class Pixels:
    """A bit is a pixel, and a step a row of them."""

    def __init__(self, steps, bits):
        self.steps, self.bits = steps, bits

    def encode(self, images):
        return images.mean(1) > 0.5

    def decode(self, bits):
        return bits[:, None].expand(-1, 3, -1, -1).float()


def codec(steps=2, bits=3, fault=None):
    made = Pixels(steps, bits)
    if fault == "signs":
        made.encode = lambda images: (images.mean(1) - 0.5).sign()
    if fault == "flat":
        made.decode = lambda bits: bits.float()
    return made


def layers(width, bits, inner=5, outputs=2):
    parts = {"embedding": torch.nn.Linear(bits, width, bias=False), "head": torch.nn.Linear(inner, outputs * bits)}
    return torch.nn.ModuleDict(parts | {"trunk": torch.nn.Sequential(torch.nn.Linear(width, inner), torch.nn.Tanh())})


def ink(drawn_images):
    """The share of a trajectory's pixels that are white."""
    return [float(own.mean()) if len(own) else 0.0 for own in drawn_images]


def add_bits(folder, steps=2, bits=3, width=32):
    """Random layers, since a new head would give every bit even odds whatever it saw."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"embedding.weight": (width, bits), "head.weight": (2 * bits, width), "head.bias": (2 * bits,)}
    save_file(
        {k: torch.randn(s, generator=generator) / s[-1] ** 0.5 for k, s in shapes.items()}, folder / "bits.safetensors"
    )
    saved = {"format_version": 1, "steps": steps, "bits": bits, "begin_token": BEGIN, "end_token": END}
    (folder / "interleaved.json").write_text(json.dumps(saved))
    return folder

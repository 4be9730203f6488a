"""A policy: a stock Hugging Face backbone, with a head for each kind of step."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from rlsys.errors import InputError
from rlsys.model.head import Head
from rlsys.model.lora import Adapters
from rlsys.model.tokenizer import Tokenizer
from rlsys.model.tree.attention import CAUSAL, Attention, Pattern
from rlsys.model.tree.blockwise_attention import TreeAttention
from rlsys.model.tree.cpu_attention import CpuTreeAttention
from rlsys.model.tree.fused_attention import FusedTreeAttention
from rlsys.model.tree.kept_prefix import Link, LinkMemory
from rlsys.model.tree.packing import PackedBatch
from rlsys.model.tree.prefix_tree import PrefixTree
from rlsys.model.tree.recurrent_layers import recurrent_mixers
from rlsys.model.tree.tree_pattern import TreePattern
from rlsys.trajectory import TEXT, Picture, Trajectory

_GENERATION = "generation_config.json"


class Policy(nn.Module):
    """A text policy; other kinds extend it.

    Make one with `load_policy`, which proves that the head and the prefix tree give the model's own numbers.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        # Never in training mode: dropout would give the learner other log-probabilities than the sampler's.
        self.model = model.eval()
        self.factors = {TEXT: 1}
        # Why sequences run apart, or None where the model attends on the prefix tree.
        self.separate_because: str | None = "it has not been checked"
        self.contents: Mapping[int, Any] = {}
        self.adapters: Adapters | None = None
        # Why no kernel is compiled, and why the layers are not; None where they are.
        self.uncompiled_because: str | None = "it has not been checked"
        self.eager_layers_because: str | None = "they have not been checked"
        self.uses_flex_attention = False
        self.two_way_images = CAUSAL
        self._classes: int | None = None  # of a head that is cut short

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def shares_prefixes(self) -> bool:
        return self.separate_because is None

    @property
    def compiles(self) -> bool:
        return self.uncompiled_because is None

    @property
    def width(self) -> int:
        """The size of a hidden state."""
        return self.model.get_output_embeddings().in_features

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether it has layers that carry a state through the prefix tree."""
        return bool(recurrent_mixers(self))

    @property
    def token_kind(self) -> str:
        """The kind of step that the model's own head predicts, which is the first of `factors`."""
        return next(iter(self.factors))

    @property
    def text_model(self) -> Any:
        """The language model without its head."""
        return self.model.base_model

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """Returns by name the parameters that are optimised, published and checkpointed."""
        return {name: weight for name, weight in self.named_parameters() if self.adapters is None or ".lora_" in name}

    def move(self, device: torch.device) -> None:
        """Moves all weights to `device`, also those that a subclass keeps outside its parameters."""
        self.to(device)

    @contextmanager
    def holding(self, contents: Mapping[int, Any]) -> Iterator[None]:
        """Lets forward passes inside the block use the content ids of `contents`, such as images, given by key."""
        outer = self.contents
        self.contents = {**outer, **contents}
        try:
            yield
        finally:
            self.contents = outer

    def portable(self, picture: Picture) -> Picture:
        """Returns a picture from `holding` in the form in which it is sent to the other roles."""
        return picture

    def heads(self, temperature: float = 1.0) -> dict[str, Head]:
        """Returns the head for each kind of step."""
        return {TEXT: self.token_head(temperature)}

    def token_head(self, temperature: float = 1.0) -> Head:
        """Returns the model's language head, over its whole vocabulary."""
        config = self.model.config.get_text_config()
        projection = self.model.get_output_embeddings()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        softcap = getattr(config, "final_logit_softcapping", None)
        head = Head(projection.weight, projection.bias, 1, scale, softcap, temperature)
        return head if self._classes is None else head.first(self._classes)

    def serve_as_reference(self, classes: int) -> None:
        """Freezes it, and fits it to a policy with that many `classes`. Where the two differ, the rest is padding."""
        self.requires_grad_(False)
        own = self.model.config.get_text_config().vocab_size
        if own > classes:
            self._classes = classes
        elif own < classes:  # the policy may sample its padding
            self.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0].clamp(max=own - 1))

    def step_logits(self, kind: str, hidden: Tensor) -> Tensor:
        """Returns the logits [rows, factors, classes] of a step of `kind` at temperature 1, from last hidden states."""
        head = self.heads()[kind]
        if kind != self.token_kind:
            return head.logits(self.head_input(kind, hidden))
        # Through the layer, whose weights an engine may have packed.
        return head.finish(self.model.get_output_embeddings()(hidden)[:, : len(head.weight)])

    def head_input(self, kind: str, hidden: Tensor) -> Tensor:
        """Returns the input of the head of `kind`, given last hidden states."""
        return hidden

    def head_parameters(self) -> list[Tensor]:
        """Returns the parameters that `heads` reads without calling the module that owns them."""
        return list(self.model.get_output_embeddings().parameters())

    def pack(self, trajectories: Sequence[Trajectory], budget: int) -> PackedBatch:
        """Returns the trajectories as tables of steps, and as micro-batches of at most `budget` tokens."""
        return PackedBatch(trajectories, self.factors, budget, share=self.shares_prefixes, device=self.device)

    def forward(self, tree: PrefixTree, link: Link | None = None) -> Tensor:
        """Returns the last hidden states [nodes, width] of all nodes but those of the prefix that `link` continues."""
        with self.holding(tree.contents):
            return self._shared_pass(tree, link or Link()) if self.shares_prefixes else self._separate_pass(tree)

    def positions(self, tree: PrefixTree) -> np.ndarray:
        """Returns the position ids that the model gets: [nodes], or [axes, nodes]."""
        return tree.positions

    def shift(self, prompt: np.ndarray) -> int:
        """Returns by how much the position ids after a prompt differ from the count of its tokens."""
        return 0

    def tree_attention(self, tree: PrefixTree, nodes: np.ndarray | None = None) -> Attention:
        """Returns attention over the whole tree's keys. With `nodes` (rising), only those have queries."""
        arguments = (tree, self.device, nodes, self.two_way_images)
        if self.uses_flex_attention:
            return FusedTreeAttention(*arguments)
        if self.compiles and self.device.type == "cpu":
            return CpuTreeAttention(*arguments)
        return TreeAttention(*arguments)

    def _shared_pass(self, tree: PrefixTree, link: Link) -> Tensor:
        nodes = np.arange(link.start, len(tree))
        memory = LinkMemory(link)
        pattern = TreePattern(tree, nodes, self.tree_attention(tree, nodes), memory)
        positions = self.positions(tree)[..., nodes] + sum(prefix.shift for prefix in link.before)
        hidden = self.run(self.tensor(tree.tokens[nodes]), self.tensor(positions), pattern, tree.instructions[nodes])
        if link.kept:
            link.kept.shift = self.shift(tree.tokens)
        return memory.finish(hidden)

    def _separate_pass(self, tree: PrefixTree) -> Tensor:
        # Padding on the right needs no mask, as nothing attends forwards.
        longest = max(map(len, tree.paths))
        tokens = np.zeros((len(tree.paths), longest), np.int64)
        flat_indices = np.empty(len(tree), np.int64)  # of each node in `tokens`
        for row, path in enumerate(tree.paths):
            tokens[row, : len(path)] = tree.tokens[path]
            flat_indices[path] = row * longest + np.arange(len(path))
        instructions = tree.instructions[[path[0] for path in tree.paths]].repeat(longest)
        output = self.backbone(instructions, input_ids=self.tensor(tokens), use_cache=False)
        return output.last_hidden_state.flatten(0, 1)[self.tensor(flat_indices)]

    def run(
        self, tokens: Tensor, positions: Tensor, pattern: Pattern, instructions: np.ndarray | None = None
    ) -> Tensor:
        """Returns the last hidden states [tokens, width] of one packed pass, in which `pattern` says what sees what."""
        inputs = {"input_ids": tokens[None], "position_ids": positions[..., None, :]}
        # Without a mask, transformers would wait for the device to tell it whether the positions are packed.
        inputs["attention_mask"] = torch.ones_like(tokens[None], dtype=torch.bool)
        return self.backbone(instructions, **inputs, use_cache=False, pattern=pattern).last_hidden_state[0]

    def backbone(self, instructions: np.ndarray | None, **inputs: Any) -> Any:
        """Calls the model without its head. `instructions` has one for each token, row by row; text has none."""
        return self.model.base_model(**inputs)

    def layers(self) -> list[nn.Module]:
        """Returns the transformer layers whose activations can be checkpointed."""
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]

    def save_new(self, folder: Path, source: Path) -> None:
        """Writes a model that has just been made, as a folder for `from_pretrained`. Some files come from `source`."""
        # transformers loads generation settings that it refuses to save, so only the source's own file is kept.
        self.model.generation_config = GenerationConfig()
        self.model.save_pretrained(folder)
        (folder / _GENERATION).unlink(missing_ok=True)
        self.save_without_weights(folder, source)

    def save_without_weights(self, folder: Path, source: Path) -> None:
        """Writes all of a folder for `from_pretrained` but the model's own weights, some from its `source` folder."""
        if self.adapters:
            self.adapters.save(folder)
        else:
            self.model.config.architectures = [type(self.model).__name__]
            self.model.config.save_pretrained(folder)
        if (source / _GENERATION).is_file():
            shutil.copyfile(source / _GENERATION, folder / _GENERATION)
        self._save_companions(folder, source)

    def _save_companions(self, folder: Path, source: Path) -> None:
        Tokenizer(source).save(folder)

    def tensor(self, array: np.ndarray) -> Tensor:
        """Returns a copy of `array` as a tensor on the policy's device."""
        return torch.tensor(array, device=self.device)

    def checkpoint_activations(self) -> None:
        """Makes each layer recompute its activations in the backward pass. Raises InputError if it has none that can.

        transformers' own switch works only in training mode, which would turn dropout on.
        """
        layers = self.layers()
        if not layers:
            raise InputError(f"model.activation_checkpointing: {type(self.model).__name__} does not support it")
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

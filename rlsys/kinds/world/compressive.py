"""The architecture of RLVR-World's compressive tokenizer (arXiv 2505.13934), with its tensor names.

Frame 0 is coded finely. Each later frame is coded in few codes, by a second encoder and decoder that attend to the
features of frame 0 at the same depth. It is only ever run, and never trained.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from rlsys.kinds.pixels.stored_codec import StoredCodec
from rlsys.utils.imports import import_extra

_FRAMES_AT_ONCE = 8  # one activation of a published frame has 42 MB
_HEADS = 4
_ATTENTION_GROUPS = 32


class CompressiveCodec(StoredCodec):
    """A `VideoCodec` for frames of `height` pixels, and of five quarters of that across."""

    KIND = "compressive"

    def __init__(
        self,
        height: int,
        channels: Sequence[int],  # of each stage; all but the last halve the frame
        layers: int,  # in a stage
        latents: int,
        groups: int,  # of the norms
        context_attention: bool,  # whether frame 0's networks have self-attention in their middle
        attention_height: int,  # feature maps up to this high attend to frame 0
        patch: int,  # latent pixels, across, for each code of a later frame
        context_levels: Sequence[int],
        frame_levels: Sequence[int],
    ) -> None:
        super().__init__()
        self.settings = {
            "height": height,
            "channels": list(channels),
            "layers": layers,
            "latents": latents,
            "groups": groups,
            "context_attention": context_attention,
            "attention_height": attention_height,
            "patch": patch,
            "context_levels": list(context_levels),
            "frame_levels": list(frame_levels),
        }
        self.size = (height, height * 5 // 4)
        self.context_codes = math.prod(context_levels)
        self.frame_codes = math.prod(frame_levels)
        self._patch = patch
        self._attention_height = attention_height
        last = len(channels) - 1
        self._grid = (self.size[0] >> last, self.size[1] >> last)

        networks = import_extra("diffusers.models.autoencoders.vae", "rlvr-world")
        shape = {"block_out_channels": tuple(channels), "layers_per_block": layers, "norm_num_groups": groups}
        down = shape | {"down_block_types": ("DownEncoderBlock2D",) * len(channels), "double_z": False}
        up = shape | {"up_block_types": ("UpDecoderBlock2D",) * len(channels)}
        self.encoder = networks.Encoder(3, latents, mid_block_add_attention=context_attention, **down)
        self.decoder = networks.Decoder(latents, 3, mid_block_add_attention=context_attention, **up)
        self.cond_encoder = networks.Encoder(3, latents, **down)
        self.cond_decoder = networks.Decoder(latents, 3, **up)

        encoder_maps = [(channels[stage], height >> min(stage + 1, last)) for stage in range(last + 1)]
        decoder_maps = [(channels[last], self._grid[0])]
        decoder_maps += [(channels[last - stage], self._grid[0] << min(stage + 1, last)) for stage in range(last + 1)]
        for network, maps in ((self.cond_encoder, encoder_maps), (self.cond_decoder, decoder_maps)):
            attending = [_ContextAttention(width, rows) for width, rows in maps if rows <= attention_height]
            network.cross_att_blocks = nn.ModuleList(attending)

        self.quant_conv = nn.Conv2d(latents, len(context_levels), 1)
        self.post_quant_conv = nn.Conv2d(len(context_levels), latents, 1)
        self.quant_linear = nn.Linear(patch * patch * latents, len(frame_levels))
        self.post_quant_linear = nn.Linear(len(frame_levels), patch * patch * latents)
        self.context_quantiser = _Quantiser(context_levels)
        self.frame_quantiser = _Quantiser(frame_levels)

    def tokenize(self, video: Tensor) -> tuple[Tensor, Tensor]:
        if video.shape[-2:] != self.size:
            raise ValueError(
                f"it takes frames of {self.size[1]}x{self.size[0]}, and these are {video.shape[-1]}x{video.shape[-2]}; "
                f"import the episodes with --size {self.size[1]}x{self.size[0]}"
            )
        contexts = []
        frames = []
        for clip in video:
            latents, features = self._run(self.encoder, clip[:1])
            contexts.append(self.context_quantiser.codes(self.quant_conv(latents).flatten(2).mT))
            parts = (self._run(self.cond_encoder, part, features)[0] for part in clip[1:].split(_FRAMES_AT_ONCE))
            frames.append(self.frame_quantiser.codes(self.quant_linear(self._patches(torch.cat(list(parts))))))
        return torch.stack(contexts), torch.stack(frames)

    def detokenize(self, context: Tensor, frames: Tensor) -> Tensor:
        videos = []
        for index, codes in enumerate(frames):
            if not index or not torch.equal(context[index], context[index - 1]):  # a group has one context
                latents = self.context_quantiser.values(context[index]).mT.unflatten(2, self._grid)
                first, features = self._run(self.decoder, self.post_quant_conv(latents))
            latents = self._unpatched(self.post_quant_linear(self.frame_quantiser.values(codes)))
            later = [self._run(self.cond_decoder, part, features)[0] for part in latents.split(_FRAMES_AT_ONCE)]
            videos.append(torch.cat([first, *later]))
        return torch.stack(videos)

    def _run(self, network: Any, inputs: Tensor, context: Sequence[Tensor] = ()) -> tuple[Tensor, list[Tensor]]:
        """Returns an encoder's or decoder's output, and its small feature maps. These attend to those of `context`."""
        is_encoder = hasattr(network, "down_blocks")
        attending: Iterator[tuple[nn.Module, Tensor]] = iter(())
        if context:
            attending = zip(network.cross_att_blocks, context, strict=True)
        features = []
        hidden = network.conv_in(inputs)
        for stage in network.down_blocks if is_encoder else [network.mid_block, *network.up_blocks]:
            hidden = stage(hidden)
            if hidden.shape[-2] <= self._attention_height:
                features.append(hidden)
                if context:
                    attention, of_context = next(attending)
                    hidden = attention(hidden, of_context)
        if is_encoder:
            hidden = network.mid_block(hidden)
        return network.conv_out(silu(network.conv_norm_out(hidden))), features

    def _patches(self, latents: Tensor) -> Tensor:
        """[frames, latents, rows, columns] to [frames, patches, values], each patch by row, column and latent."""
        squares = latents.unflatten(3, (-1, self._patch)).unflatten(2, (-1, self._patch))
        return squares.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)

    def _unpatched(self, patches: Tensor) -> Tensor:
        """The inverse of `_patches`."""
        squares = patches.unflatten(2, (self._patch, self._patch, -1)).unflatten(1, (self._grid[0] // self._patch, -1))
        return squares.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


class _ContextAttention(nn.Module):
    """Each pixel of the frames' feature maps, which have `rows` rows, attends to all of frame 0's."""

    def __init__(self, channels: int, rows: int) -> None:
        super().__init__()
        pixels = rows * rows // 4 * 5
        self.att = nn.MultiheadAttention(channels, _HEADS, batch_first=True)
        self.q_norm = nn.GroupNorm(_ATTENTION_GROUPS, channels)
        self.kv_norm = nn.GroupNorm(_ATTENTION_GROUPS, channels)
        self.q_pos_emb = nn.Parameter(torch.zeros(pixels, channels))
        self.kv_pos_emb = nn.Parameter(torch.zeros(pixels, channels))

    def forward(self, frames: Tensor, context: Tensor) -> Tensor:
        queries = self.q_norm(frames).flatten(2).mT + self.q_pos_emb
        keys = self.kv_norm(context).flatten(2).mT + self.kv_pos_emb
        # The frames share their keys, so they go as one sequence of queries.
        attended, _ = self.att(queries.flatten(0, 1)[None], keys, keys, need_weights=False)
        return silu(frames + attended.view(queries.shape).mT.reshape(frames.shape))


class _Quantiser(nn.Module):
    """Finite scalar quantisation with the bounds of its paper. The first latent is the code's lowest digit."""

    levels: Tensor
    places: Tensor

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("levels", torch.tensor(levels), persistent=False)
        self.register_buffer("places", torch.tensor([1, *levels[:-1]]).cumprod(0), persistent=False)

    def codes(self, latents: Tensor) -> Tensor:
        """Returns the code of each row of `latents` [..., latents]."""
        reach = (self.levels - 1) * 1.001 / 2
        offset = (1 - self.levels % 2) / 2  # an even number of levels has one more below 0 than above
        centred = ((latents + (offset / reach).atanh()).tanh() * reach - offset).round().long()
        return ((centred + self.levels // 2) * self.places).sum(-1)

    def values(self, codes: Tensor) -> Tensor:
        """Returns the latents [..., latents], in [-1, 1], that `codes` stand for."""
        middle = self.levels // 2
        return (codes[..., None] // self.places % self.levels - middle) / middle

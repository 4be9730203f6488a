"""A user's codec with the published calls: a code is the grey level of a square of pixels."""

import torch


class Blocks:
    def __init__(self, classes, context, frame):
        self.top, self.grids = classes - 1, (context, frame)

    def tokenize(self, video):
        grey = video.mean(2)
        parts = zip((grey[:, :1], grey[:, 1:]), self.grids, strict=True)
        return tuple(
            (torch.nn.functional.adaptive_avg_pool2d(x, g) * self.top).round().long().flatten(2) for x, g in parts
        )

    def detokenize(self, context, frames):
        parts = zip((context, frames), self.grids, strict=True)
        grey = [torch.nn.functional.interpolate(x.unflatten(2, grid) / self.top, (16, 16)) for x, grid in parts]
        return torch.cat(grey, 1)[:, :, None].expand(-1, -1, 3, -1, -1)


def make(classes=7, context=(2, 2), frame=(2, 2), fault=None):
    codec = Blocks(classes, tuple(context), tuple(frame))
    tokenize, detokenize = codec.tokenize, codec.detokenize
    if fault == "peeks":
        codec.tokenize = lambda video: tokenize(video.flip(1))
    elif fault == "floats":
        codec.tokenize = lambda video: [part.float() for part in tokenize(video)]
    elif fault == "short":
        codec.detokenize = lambda *codes: detokenize(*codes)[:, 1:]
    elif fault == "small":
        codec.detokenize = lambda *codes: detokenize(*codes)[..., :8]
    elif fault == "raises":
        codec.tokenize = lambda video: 1 / 0
    return None if fault == "nothing" else codec

"""Generating text and images in one trajectory. Each candidate switches between the two on its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlsys.kinds.interleaved.codec import BitCodec
from rlsys.kinds.interleaved.transcript import ImageRule, Transcript
from rlsys.rollout.candidates import Candidate, Lineage
from rlsys.rollout.completions import Completions
from rlsys.rollout.diagnostics import differences
from rlsys.trajectory import TEXT, VISUAL, Group, Request


class InterleavedCandidate(Candidate):
    """Text and images as they grow. `max_new_tokens` counts steps of both kinds, but no forced token."""

    def __init__(self, prompt: np.ndarray, completions: Completions, rule: ImageRule) -> None:
        super().__init__(prompt)
        self._completions = completions
        self.transcript = Transcript(prompt, rule)
        self.contents = self.transcript.contents
        self.has_ended = False
        self._prepare_step()

    def take(self, choices: Sequence[int], logprobs: Sequence[float]) -> None:
        config = self._completions.config
        transcript = self.transcript
        if self.kind == VISUAL:
            transcript.draw(np.array(choices), np.array(logprobs))
        else:
            transcript.write(choices[0], logprobs[0])
            may_end = len(transcript) > config.min_new_tokens and transcript.due == TEXT
            self.has_ended = may_end and self._completions.ends(transcript.texts[-1])
        self.is_done = self.has_ended or len(transcript) == config.max_new_tokens
        if not self.is_done:
            self._prepare_step()

    def _prepare_step(self) -> None:
        transcript = self.transcript
        if transcript.due is None:
            transcript.close_image()
        self.added += transcript.inputs[len(self.prefix) + len(self.added) :]
        self.kind = transcript.due or TEXT
        self.banned = self._completions.banned(len(transcript)) if self.kind == TEXT else ()


@dataclass(frozen=True)
class InterleavedFormat:
    """The `TrajectoryFormat` of an interleaved policy."""

    completions: Completions
    rule: ImageRule
    codec: BitCodec

    def start(self, request: Request) -> InterleavedCandidate:
        return InterleavedCandidate(request.tokens, self.completions, self.rule)

    def most_added(self, request: Request) -> int:
        steps = self.completions.config.max_new_tokens
        return steps + steps // self.rule.steps  # a forced token follows each image

    def group(self, request: Request, candidates: Sequence[InterleavedCandidate], lineage: Lineage) -> Group:
        transcripts = [candidate.transcript for candidate in candidates]
        bits = [transcript.images() for transcript in transcripts]
        image_counts = [len(images) for images in bits]
        trajectories = [
            self.completions.with_text(
                transcript.segment(), request.tokens, transcript.texts, ended=candidate.has_ended
            )
            for candidate, transcript in zip(candidates, transcripts, strict=True)
        ]
        diagnostics = differences([np.array(transcript.written()) for transcript in transcripts]) | {
            "images": float(np.mean(image_counts)),
            "unfinished_images": float(np.mean([transcript.due == VISUAL for transcript in transcripts])),
        }
        pixels = np.split(self.codec.decode(np.concatenate(bits)), np.cumsum(image_counts)[:-1])
        return Group(tuple(trajectories), diagnostics, pixels)

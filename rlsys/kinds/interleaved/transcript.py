"""A trajectory of text and images as it is written down, by generation and from supervised data alike."""

from dataclasses import dataclass

import numpy as np

from rlsys.model.tree.prefix_tree import content_ids, content_key
from rlsys.trajectory import TEXT, VISUAL, Segment, Steps


@dataclass(frozen=True)
class ImageRule:
    """After the token `begin` come `steps` steps of `bits` bits, and then the token `end` is forced."""

    begin: int
    end: int
    steps: int
    bits: int


class Transcript:
    """A trajectory that grows from `prompt` one step at a time. Its length counts the steps of both kinds."""

    def __init__(self, prompt: np.ndarray, rule: ImageRule) -> None:
        self._rule = rule
        self._start = len(prompt)
        self.inputs: list[int] = prompt.tolist()
        self.contents: dict[int, np.ndarray] = {}
        self._steps: dict[str, list[tuple[int, np.ndarray, np.ndarray]]] = {TEXT: [], VISUAL: []}
        self.texts: list[list[int]] = [[]]  # the chosen tokens before, between and after whole images
        # The steps that the present image has so far. A prompt may force the begin token.
        self._drawn: int | None = 0 if self.inputs[-1] == rule.begin else None

    def __len__(self) -> int:
        return sum(map(len, self._steps.values()))

    @property
    def due(self) -> str | None:
        """Returns the kind of the next step, or None where the end token must be forced first."""
        if self._drawn is None:
            return TEXT
        return VISUAL if self._drawn < self._rule.steps else None

    def write(self, token: int, logprob: float = 0.0) -> None:
        """Adds a text token. The begin token starts an image."""
        self._record(TEXT, token, np.array([token], np.int32), np.array([logprob], np.float32))
        if token == self._rule.begin:
            self._drawn = 0
        else:
            self.texts[-1].append(token)

    def draw(self, bits: np.ndarray, logprobs: np.ndarray | None = None) -> None:
        """Adds one step of the current image, with the log-probability of each bit."""
        assert self._drawn is not None
        bits = bits.astype(np.uint8)
        key = content_key(bits.tobytes())
        self.contents[key] = bits
        self._record(VISUAL, int(content_ids(key)[0]), bits, np.zeros(len(bits)) if logprobs is None else logprobs)
        self._drawn += 1
        if self.due is None:
            self.texts.append([])

    def close_image(self) -> None:
        """Adds the forced end token, which is an input and not a step."""
        self.inputs.append(self._rule.end)
        self._drawn = None

    def written(self) -> list[int]:
        """Returns the input ids after the prompt."""
        return self.inputs[self._start :]

    def images(self) -> np.ndarray:
        """Returns the bits of the finished images, [images, steps, bits]."""
        count = len(self.texts) - 1
        rule = self._rule
        steps = [bits for _, bits, _ in self._steps[VISUAL][: count * rule.steps]]
        return np.array(steps, np.uint8).reshape(count, rule.steps, rule.bits)

    def segment(self) -> Segment:
        """Returns the prompt and all steps so far as a segment to train on."""
        steps = {}
        for kind, records in self._steps.items():
            if records:
                positions, choices, logprobs = map(np.array, zip(*records, strict=True))
                steps[kind] = Steps(positions, choices, logprobs.astype(np.float32))
        # What follows the last step predicts nothing, so it is no input.
        last = max(of_kind.positions[-1] for of_kind in steps.values())
        return Segment(np.array(self.inputs[: last + 1], np.int64), steps, contents=self.contents)

    def _record(self, kind: str, input_id: int, choices: np.ndarray, logprobs: np.ndarray) -> None:
        self._steps[kind].append((len(self.inputs) - 1, choices, logprobs))
        self.inputs.append(input_id)

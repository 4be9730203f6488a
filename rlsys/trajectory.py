"""The types that move between actors, and what the driver keeps of them.

They hold NumPy arrays, which cross the object store without a copy. Never write to one.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

# The kinds of step. Each kind has its own head, and its own statistics.
TEXT = "text"
VISUAL = "visual"

IMAGE_TAG = "<image>"  # marks the place of an image in a text

PromptId = str | int
Messages = list[dict[str, Any]]
# An episode for a person to read. Each segment has its `messages`, and in `after` the indices of the segment and the
# message from which it branches, or None. The policy's messages have `sampled_tokens`.
Conversation = Sequence[dict[str, Any]]
Pixels = Sequence[np.ndarray]  # for each trajectory its frames or images, float32 [count, height, width, 3] in [0, 1]


def message_text(message: Mapping[str, Any]) -> str:
    """Returns all that a message says as one text: its thinking, its content, and its tool calls."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or (IMAGE_TAG if part["type"] == "image" else "") for part in content)
    thinking = f"<think>{message['reasoning_content']}</think>" if message.get("reasoning_content") else ""
    calls = (call.get("function", call) for call in message.get("tool_calls") or ())
    return thinking + content + "".join(json.dumps(call, ensure_ascii=False, default=str) for call in calls)


def _chat_text(messages: Messages) -> str:
    return "\n".join(f"{message['role']}: {message_text(message)}" for message in messages)


@dataclass(frozen=True)
class Instruction:
    """A world model's text instruction. Sequences share a prefix only under equal instructions."""

    text: str
    features: np.ndarray = field(compare=False)  # [tokens, width], from the frozen encoder


@dataclass(frozen=True)
class Scene:
    """All that a world model may know of an episode, as token ids. It holds nothing of the frames to predict."""

    context: np.ndarray  # [context tokens], frame 0
    anchor: np.ndarray  # [codes a frame], frame 1
    actions: np.ndarray  # [horizon + 1, values an action]; row t leads from frame t to t + 1
    instruction: Instruction | None = None

    @property
    def horizon(self) -> int:
        return len(self.actions) - 1


@dataclass(frozen=True)
class Clip:
    """Where the real frames of a scene are."""

    file: Path
    sha256: str
    start: int
    stop: int


@dataclass(frozen=True)
class Picture:
    """An image in a prompt."""

    key: int  # of its content; the ids of its positions follow from it
    source: Path | bytes  # the file as the user gave it, not its pixels
    features: tuple[np.ndarray, np.ndarray | None] | None = None  # a frozen tower's, which take the place of the source


@dataclass(frozen=True)
class Prompt:
    """One row of data, or one clip of an episode."""

    id: PromptId
    tokens: np.ndarray  # [length]
    content: str | Messages
    columns: Mapping[str, Any]  # only rewards and environments may see these
    scene: Scene | None = None
    clip: Clip | None = None
    target: Segment | np.ndarray | None = None  # for supervised training; a scene's is codes [horizon, codes a frame]
    pictures: tuple[Picture, ...] = ()
    marked: np.ndarray | None = None  # with images: the tokens before each image's mark is expanded, for vLLM
    where: str = ""  # its file and row, for messages
    source: str | None = None  # its name, in a mixture
    answer_column: str | None = None  # as the config names it for that source
    row: int | None = None  # its index among the job's training or held-out prompts, once it is drawn

    @property
    def text(self) -> str:
        """The prompt as text for a person to read."""
        if isinstance(self.content, str):
            return self.content
        return message_text(self.content[0]) if len(self.content) == 1 else _chat_text(self.content)

    def request(self, seed: int, *, with_row: bool = False, journal_file: Path | None = None) -> Request:
        """Returns what a rollout worker needs for this prompt. `with_row` adds the columns, for an environment."""
        row = {**self.columns, "prompt": self.content} if with_row else {}
        return Request(self.id, self.tokens, seed, self.scene, self.pictures, self.marked, row, journal_file)


@dataclass(frozen=True)
class Request:
    """The part of a prompt that is sent to a rollout worker, with the seed for sampling."""

    prompt_id: PromptId
    tokens: np.ndarray  # [length]
    seed: int
    scene: Scene | None = None
    pictures: tuple[Picture, ...] = ()
    marked: np.ndarray | None = None
    row: Mapping[str, Any] = field(default_factory=dict)  # for an environment
    journal_file: Path | None = None  # which holds what has finished of its group, so that none of that is made again
    max_new_tokens: int | None = None  # an agent's limit, where that is below the job's
    stop: tuple[str, ...] = ()  # an agent's strings, beside the job's


@dataclass(frozen=True)
class Steps:
    """The decisions of one kind in a segment. A token or a video code has one factor; a step of bits has many."""

    positions: np.ndarray  # [steps], rising: the last input that each step saw
    choices: np.ndarray  # [steps, factors]
    logprobs: np.ndarray  # [steps, factors], as the sampler saw them

    def __len__(self) -> int:
        return len(self.positions)


@dataclass(frozen=True)
class Segment:
    """One causal sequence with positions from 0: a completion with its prompt, or a frame with its memory.

    Prefixes are shared wherever `tokens` are equal, so an input that is not a token (a step of bits, an image
    patch) has an id that names its content (`rlsys.model.tree.prefix_tree`).
    """

    tokens: np.ndarray  # [length], forced and chosen inputs alike
    steps: Mapping[str, Steps]  # by kind
    instruction: Instruction | None = None
    contents: Mapping[int, Picture | np.ndarray] = field(default_factory=dict)  # by key: an image, or a step's bits

    @classmethod
    def continuing(
        cls,
        prefix: np.ndarray,
        kind: str,
        chosen: np.ndarray,
        logprobs: np.ndarray,
        instruction: Instruction | None = None,
        pictures: Sequence[Picture] = (),
    ) -> Segment:
        """Returns the segment of a forced prefix and the tokens `chosen` after it.

        The last chosen token predicts nothing, so it is no input.
        """
        steps = Steps(len(prefix) - 1 + np.arange(len(chosen)), chosen[:, None].copy(), logprobs[:, None].copy())
        tokens = np.concatenate([prefix, chosen[:-1]])
        return cls(tokens, {kind: steps}, instruction, {picture.key: picture for picture in pictures})


@dataclass(frozen=True)
class Response:
    """A policy's last turn as it wrote it, with special tokens such as `<answer>`, and without its end token."""

    text: str = ""
    answer: str = ""  # the end of `text` that follows the thinking; empty while that is unfinished
    plain_answer: str = ""  # the same without special tokens
    stop: str = ""  # the stop string that ended it, which these texts include
    finished: bool = True  # False where the token limit cut it off, or it waits for a tool

    def without_stop(self) -> Response:
        """Returns the response with its stop string cut from each text."""
        text, answer, plain = (text.removesuffix(self.stop) for text in (self.text, self.answer, self.plain_answer))
        return Response(text, answer, plain, "", self.finished)


@dataclass(frozen=True)
class Trajectory:
    """One sample for a prompt: a completion, a dialogue of several turns, or a predicted video."""

    segments: tuple[Segment, ...]
    text: str = ""  # of the last turn, without special tokens
    truncated: bool = False
    turns: Messages = field(default_factory=list)  # with an environment: the policy's, and the observations
    environment_reward: float | None = 0.0
    response: Response = Response()
    transcript: str = ""  # with an environment: all that follows the prompt, without special tokens
    conversation: Conversation = ()  # with an environment
    versions: Sequence[int] = ()  # of the weights that sampled each step, segment by segment

    def count(self, kind: str | None = None) -> int:
        """Returns the number of steps of one kind, or of all kinds."""
        return sum(
            len(steps)
            for segment in self.segments
            for step_kind, steps in segment.steps.items()
            if kind in (None, step_kind)
        )

    def ids(self, kind: str = TEXT) -> list[int]:
        """Returns the token ids or codes that the policy chose in its steps of one kind, in order."""
        choices = (segment.steps[kind].choices for segment in self.segments if kind in segment.steps)
        return [token for chosen in choices for token in chosen[:, 0].tolist()]


@dataclass(frozen=True)
class Failure:
    """Why an episode, or a reward for a trajectory, came to nothing. Such a trajectory is in no statistic."""

    cause: str  # one line, which follows "the agent" or "the reward NAME"
    kind: str  # equal for failures of the same cause, whatever values their messages hold
    traceback: str = ""
    conversation: Conversation = ()  # of an episode, up to there


@dataclass(frozen=True)
class Move:
    """What an environment made of one turn."""

    reward: float
    goes_on: bool


# An agent has `given_up` if it failed after a call was refused for its size, or for the number of calls.
EarlyEnd = Literal["cut_off", "timed_out", "out_of_room", "given_up"]


@dataclass(frozen=True)
class Episode:
    """A finished episode. Its reward is settled with its group's, since that of an `early_end` depends on those."""

    trajectory: Trajectory
    turns: int
    early_end: EarlyEnd | None = None
    moves: Sequence[Move] = ()  # of a dialogue
    exact_logprobs: bool = True  # this and the rest as in `Group`
    prefilled: int = 0
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Group:
    """The trajectories of one prompt."""

    trajectories: tuple[Trajectory, ...]
    diagnostics: Mapping[str, Any] = field(default_factory=dict)  # plain numbers and lists
    pixels: Pixels | None = None  # for rewards alone
    exact_logprobs: bool = True  # from the learner's own code in float32, as against bf16 or vLLM
    prefilled: int = 0  # the tokens that the engine computed as input for it, as against finding them in its cache
    failures: tuple[Failure, ...] = ()  # of the episodes that are not among the trajectories
    notes: tuple[str, ...] = ()  # for the user, who is told each once
    receipt: str = ""  # a digest of its records in the journal, if it has any

    @property
    def version(self) -> int:
        """The oldest version of the weights that sampled any of its steps."""
        return min((min(trajectory.versions, default=0) for trajectory in self.trajectories), default=0)


# The reference model's outputs for a group. For each trajectory and kind, one row a step, segment by segment:
# log-probabilities [steps, factors], logits [steps, factors, classes] or hidden states [steps, width].
ReferenceScores = list[dict[str, np.ndarray]]


EXAMPLES = 3  # groups of a batch that the report shows
TIE = 1e-6  # rewards that differ by no more than this are equal

# Of each trained trajectory, by (slot of its group, place in the group).
Advantages = dict[tuple[int, int], float]


@dataclass(frozen=True)
class Completion:
    """What the driver keeps of a trajectory, for metrics and the log of samples."""

    text: str
    length: int  # in steps
    truncated: bool
    forced: int = 0  # the inputs that are no steps
    conversation: Conversation = ()
    steps_by_version: Mapping[int, int] = field(default_factory=dict)
    ids: np.ndarray | None = field(default=None, compare=False)  # the tokens that it chose


def completions_of(group: Group) -> list[Completion]:
    """Returns the text and the lengths of each trajectory of a group."""
    completions = []
    for trajectory in group.trajectories:
        text = _chat_text(trajectory.turns) or trajectory.text
        steps = trajectory.count()
        inputs = sum(len(segment.tokens) for segment in trajectory.segments)
        forced = max(0, inputs - steps)
        by_version = dict(Counter(trajectory.versions))
        ids = np.array(trajectory.ids(), np.int32)
        completions.append(
            Completion(text, steps, trajectory.truncated, forced, trajectory.conversation, by_version, ids)
        )
    return completions


@dataclass(frozen=True)
class Share:
    """A measure that is `count` out of `total`. Over several groups, both are summed before they are divided."""

    count: int
    total: int


Measures = Mapping[str, float | Share]  # of a held-out group, by name

T_co = TypeVar("T_co", covariant=True)


class Ref(Protocol[T_co]):
    """A reference to a value in the object store, which frees the value once no reference is left."""

    def __await__(self) -> Generator[Any, None, T_co]: ...

    def hex(self) -> str: ...


@dataclass(frozen=True)
class GroupRecord:
    """The driver's record of a group, filled in as it is scored. The trajectories stay in the object store."""

    prompt: Prompt
    ref: Ref[Group]  # without its pixels, so that reference and learner never fetch them
    completions: Sequence[Completion]
    seed: int = 0  # of its sampling, and of rewards that draw random numbers
    diagnostics: Mapping[str, Any] = field(default_factory=dict)  # the proposer's
    pixels_ref: Ref[Pixels | None] | None = None  # scoring drops it, so that the store can free them
    prefilled: int = 0  # as in `Group`
    failures: Sequence[Failure] = ()  # as in `Group`
    receipt: str = ""  # as in `Group`
    reward_failures: Mapping[str, Mapping[int, Failure]] = field(default_factory=dict)  # by reward name and member
    scores: dict[str, list[float | None]] = field(default_factory=dict)  # by reward name, as the rewards gave them
    rewards: Sequence[float | None] = ()  # their weighted sum, in which a missing score is the group's mean
    trained: Sequence[float | None] = ()  # the same among the trajectories that are trained, and None for the others
    measures: Measures = field(default_factory=dict)  # of a held-out video
    pixels: Pixels | None = None  # a copy, for the few groups that are shown
    logged: Mapping[str, list[float]] = field(default_factory=dict)  # the rewards' own metrics, as REWARD/NAME
    extras: Mapping[str, list[Any]] = field(default_factory=dict)  # and their values for each trajectory

    @property
    def attempted(self) -> int:
        """How many trajectories it would have if none had failed."""
        return len(self.completions) + len(self.failures)

    @property
    def failed_members(self) -> set[int]:
        """The trajectories for which a reward failed."""
        return {member for failures in self.reward_failures.values() for member in failures}

    @property
    def tied(self) -> bool:
        rewards = [reward for reward in self.trained if reward is not None]
        return len(rewards) < 2 or max(rewards) - min(rewards) <= TIE


@dataclass(frozen=True)
class Backlog:
    """The numbers of a streaming run's groups that have been started, and that no batch has taken yet."""

    running: int
    finished: int


@dataclass(frozen=True)
class Batch:
    """The scored groups of one batch, and the version of the weights with which the oldest of them was begun."""

    version: int
    groups: list[GroupRecord]
    references: list[Ref[ReferenceScores]] | None  # one for each group
    seconds: dict[str, float]  # by phase
    replaced: Sequence[GroupRecord] = ()  # that tied and were thrown away
    backlog: Backlog | None = None  # of a streaming run, once this batch was taken

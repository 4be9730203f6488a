"""The `data` section, with the sources of a mixture."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from rlsys.config.options import REQUIRED, option


@dataclass
class SourceConfig:
    """One entry of `data.train` or `data.eval`, where that is a list. It may also have `rewards` of its own."""

    # A source is recognised by its name and content, so most of its keys may change.
    path: str = option(REQUIRED, "A file, folder or hub data set, or `file.py:function` for rows.", may_change=True)
    name: str | None = option(None, "Its name in the metrics; by default the file's or function's.", may_change=True)
    weight: float = option(1.0, "Its share of the training prompts, whatever its size. 0 leaves it out.", at_least=0)
    args: dict[str, Any] = option(dict, "Keyword arguments for its function.", may_change=True)
    rows: int = option(100_000, "Most rows that are taken from its function.", at_least=1, may_change=True)
    subset: str | None = option(None, "In place of `data.subset`.", may_change=True)
    split: str | None = option(None, "In place of `data.train_split` or `data.eval_split`.", may_change=True)
    prompt_column: str | None = option(None, "In place of `data.prompt_column`.", may_change=True)
    answer_column: str | None = option(None, "In place of `data.answer_column`.")


@dataclass
class DataConfig:
    """`data`: where the prompts are, and how they are read and batched."""

    # Data is recognised by content, so its paths may change.
    train: str | list[SourceConfig] = option(
        REQUIRED,
        "A file, folder, hub data set or `file.py:function` of prompts, or a list of such sources; or episodes.",
        may_change=True,
    )
    eval: str | list[SourceConfig] | None = option(
        None, "Held-out data, in any form that `train` takes.", may_change=True
    )
    subset: str | None = option(None, "The subset of a hub data set or a folder, as `main`.", may_change=True)
    train_split: str | None = option(None, "The split to train on; by default `train`.", may_change=True)
    eval_split: str | None = option(None, "The held-out split, where there are several.", may_change=True)
    prompt_column: str | None = option(
        None,
        "The prompts' column; by default `prompt`, `instruction`, `input` or `messages`.",
        may_change=True,
    )
    answer_column: str | None = option(None, "The answer for the rewards; a dot leads into an object.")
    image_column: str | None = option(None, "The images' column; by default `images` or `image`.", may_change=True)
    as_chat: bool = option(False, "Make each prompt that is text a user's message, for the chat template.")
    system_prompt: str | None = option(None, "A system message for each prompt that does not begin with its own.")
    prompts_per_step: int = option(8, "Prompts in a batch.", at_least=1)
    shuffle: bool = option(True, "Take each pass over the prompts in a new order.")
    retire_after: int = option(
        0, "Stop drawing a prompt once this many of its groups in a row have tied. 0 never does.", at_least=0
    )
    max_prompt_tokens: int = option(4096, "A longer prompt is overlong, and never cut.", at_least=1, may_change=True)
    overlong: Literal["refuse", "drop"] = option(
        "refuse", "What becomes of an overlong row. Drops are counted.", may_change=True
    )
    chat_template_args: dict[str, Any] = option(dict, "Passed to the chat template, such as `enable_thinking: false`.")
    short_episodes: Literal["refuse", "drop"] = option(
        "refuse", "World models: what becomes of an episode that is too short. Drops are counted.", may_change=True
    )

    def sources(self, which: str) -> list[SourceConfig]:
        """Returns the sources of "train" or "eval". A single path is one source without a name."""
        value = getattr(self, which)
        return [SourceConfig(value)] if isinstance(value, str) else list(value or ())

    def of_source(self, which: str, source: SourceConfig) -> Self:
        """Returns the section that reads this `source` alone as "train" or "eval"."""
        own = {"subset": source.subset, f"{which}_split": source.split}
        own |= {"prompt_column": source.prompt_column, "answer_column": source.answer_column}
        changes: dict[str, Any] = {which: [source]} | {key: value for key, value in own.items() if value}
        return replace(self, **changes)

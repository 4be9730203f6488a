"""A job's rows, from one source or from several."""

import copy
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain, islice
from typing import Any

from rlsys.data.dataset import Dataset
from rlsys.data.digests import digest, prompts_fingerprint, tokens_fingerprint
from rlsys.data.order import PromptOrder
from rlsys.data.prompts import MOST_HELD, Prompts
from rlsys.data.rows import RowReader
from rlsys.model.tokenizer import Tokenizer
from rlsys.trajectory import Prompt


class Mixture(Sequence[Prompt]):
    """The prompts of some sources, end to end."""

    def __init__(self, parts: Sequence[Prompts]) -> None:
        self.parts = parts
        self.starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = range(len(self))[index]
        part = bisect_right(self.starts, row) - 1
        return self.parts[part][row - self.starts[part]]

    def check(self, rows: Sequence[int]) -> dict[str, str]:
        """Does as `Prompts.check` in each source. Returns the notes by the source's key."""
        notes = {}
        for part, start in zip(self.parts, self.starts, strict=False):
            own = (row - start for row in rows if 0 <= row - start < len(part))
            notes[part.key] = "; ".join(filter(None, (part.cut_note(), part.check(own))))
        return notes

    def fingerprint(self) -> str:
        """Returns one digest of the rows, and of the share that each source has."""
        if len(self.parts) == 1:
            return self.parts[0].fingerprint()
        return digest([[part.source.weight, part.fingerprint()] for part in self.parts])

    def row_digests(self) -> dict[str, Any]:
        """Does as `Prompts.row_digests` for all the sources as one set, and says what each named one adds to that."""
        by_part = [part.row_digests() for part in self.parts]
        joined = dict(by_part[0])
        for digests in by_part[1:]:
            joined = {key: value + digests[key] for key, value in joined.items()}
        named = ((part.source, digests["size"]) for part, digests in zip(self.parts, by_part, strict=True))
        sources = [f"{source.name} ({size:,} rows, weight {source.weight:g})" for source, size in named if source.name]
        return joined | ({"sources": sources} if sources else {})


def load_rows(reader: RowReader) -> Dataset:
    """Returns the training and held-out prompts of the reader's job."""
    config = reader.config
    held_out = _read(reader, "eval", ())
    train = _read(reader, "train", held_out.parts)
    sizes = [len(part) for part in train.parts]
    notes = {
        **{"columns" + part.key.removeprefix("data.train"): _columns_note(part) for part in train.parts},
        "chat template": next(
            filter(None, (_unused_template_note(reader.tokenizer, part) for part in train.parts)), ""
        ),
        "tool calls": reader.call_syntax,
        "mixture": _mixture_note(train),
        **train.check(list(islice(PromptOrder.of(config, sizes).all_draws(config), MOST_HELD))),
        **held_out.check(()),
    }
    evaluated = [prompt for part in held_out.parts for prompt in part.sample]
    checked = [prompt for part in train.parts for prompt in part.checked]
    eval_is_trained = any(part.is_also_evaluated for part in train.parts)
    if not eval_is_trained and not config.env.is_on:  # an environment's rows may all share one prompt
        held_out_tokens = {prompt.tokens.tobytes() for prompt in evaluated}
        if shared := sum(prompt.tokens.tobytes() in held_out_tokens for prompt in checked):
            notes["overlap"] = f"{shared:,} training rows have a held-out row's prompt, and differ in another column"
    fingerprints = reader.fingerprints(chain.from_iterable(part.first_rows() for part in train.parts))
    fingerprints |= {"data.train": train.fingerprint(), "data.eval": prompts_fingerprint(evaluated)}
    fitting = [prompt for part in train.parts for prompt in part.fitting]
    fingerprints["the tokenised data"] = tokens_fingerprint(fitting + evaluated, reader.tokenizer.end_ids)
    return Dataset(
        config,
        train,
        checked,
        evaluated,
        fingerprints,
        notes={key: note for key, note in notes.items() if note},
        rows={"data.train": train.row_digests()} | ({"data.eval": held_out.row_digests()} if held_out.parts else {}),
        eval_is_trained=eval_is_trained,
        source_sizes=sizes,
    )


def _read(reader: RowReader, which: str, held_out: Sequence[Prompts]) -> Mixture:
    """Returns the sources of "train" or "eval" that have a weight."""
    parts = []
    for source in reader.config.data.sources(which):
        if source.weight:
            own_reader = copy.copy(reader)
            own_reader.config = reader.config.for_source(which, source)
            parts.append(Prompts(which, own_reader, held_out))
    return Mixture(parts)


def _columns_note(prompts: Prompts) -> str:
    return "; ".join(f"{role}: {' or '.join(names)}" for role, names in prompts.roles.items())


def _mixture_note(train: Mixture) -> str:
    total = sum(part.source.weight for part in train.parts)
    named = (part for part in train.parts if part.source.name)
    return ", ".join(f"{part.source.weight / total:.0%} {part.source.name} ({len(part):,} rows)" for part in named)


def _unused_template_note(tokenizer: Tokenizer, source: Prompts) -> str:
    """Returns a note where a chat model gets bare text, to which it often replies nothing. Otherwise an empty text."""
    prompts = source.sample
    if not tokenizer.chat.source or not all(isinstance(prompt.content, str) for prompt in prompts):
        return ""
    if any(mark in prompt.content for prompt in prompts for mark in tokenizer.chat.turn_marks):
        return ""  # they were put through the template beforehand
    return "not used, as the prompts are plain text; a chat model usually needs data.as_chat=true"

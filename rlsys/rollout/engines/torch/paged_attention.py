"""Attention of each row's newest token to its slots in the cache, at a cost that follows the tokens that exist.

For each step, the rows' slots are cut into pages of one size, so a long row pads no other. All pages are attended to at
once, and each row's parts are then joined under one softmax. A prefix that several rows share is read once for all.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from rlsys.model.tree.attention import LayerRule
from rlsys.model.tree.prefix_tree import depth_first
from rlsys.rollout.engines.torch.prefix_cache import PADDING

_NOBODY = -1
_UNSEEN = -1e30  # finite, since a row may see nothing of a page
_PAGE_COST = 32  # of one more page, in tokens


@dataclass(frozen=True)
class Rows:
    """The slots of the rows of a batch."""

    slots: np.ndarray  # [rows, capacity], with PADDING after each row's length
    lengths: np.ndarray  # [rows]
    groups: np.ndarray  # [rows]
    stems: np.ndarray  # [rows]: how many of its first slots it reads from `SharedPages`

    def __getitem__(self, rows: np.ndarray) -> "Rows":
        return Rows(self.slots[rows], self.lengths[rows], self.groups[rows], self.stems[rows])


class SharedPages:
    """The slots that two or more rows of a group hold. It has a working copy of their keys and values, by page.

    Rows may grow, fork and leave afterwards, as long as each has the entry of `stems` that its ancestor was given.
    """

    def __init__(self, rows: Rows) -> None:
        sequences = [slots[:length] for slots, length in zip(rows.slots, rows.lengths, strict=True)]
        order, with_last = np.array(depth_first(sequences, rows.groups.tolist())).T
        stems = np.maximum(with_last, np.append(with_last[1:], 0))
        self.stems = stems[np.argsort(order)]
        # In depth-first order, each row brings the part of its stem that the row before it does not have.
        holders = order.repeat(stems - with_last)
        positions = np.concatenate([np.arange(*bounds) for bounds in zip(with_last, stems, strict=True)])
        self._groups, starts, counts = np.unique(rows.groups[holders], return_index=True, return_counts=True)
        self._page_groups, places, is_used = _cut_into_pages(starts, counts)
        self._positions = positions[places]
        self.slots = np.where(is_used, rows.slots[holders[places], self._positions], PADDING)
        self.copies: dict[nn.Module, list[Tensor]] = {}  # keys and values, [pages, key heads, page size, size]

    def is_half_unread(self, rows: Rows) -> bool:
        """Returns whether half of the groups with pages have no row left, so that new pages would be cheaper."""
        return 0 < len(self._groups) >= 2 * len(set(rows.groups[rows.stems > 0].tolist()))

    def readers(self, rows: Rows) -> np.ndarray:
        """Returns the rows that read each page, [pages, most rows], padded with -1."""
        groups = np.where(rows.stems > 0, np.searchsorted(self._groups, rows.groups), _NOBODY)
        return _members(groups, len(self._groups))[self._page_groups]

    def seen(self, rows: Rows, readers: np.ndarray, window: int | None) -> np.ndarray:
        """Returns a mask of the slots that each of the `readers` holds within the window, [pages, rows, page size]."""
        row, position = readers[:, :, None], self._positions[:, None]
        seen = (rows.slots[row, position] == self.slots[:, None]) & (position < rows.stems[row])
        return seen if window is None else seen & (position >= rows.lengths[row] - window)


class PagedAttention:
    """Attention for one decoding step of `rows`, whose slots include the newest token's."""

    def __init__(self, rows: Rows, shared: SharedPages, to_tensor: Callable[[np.ndarray], Tensor]) -> None:
        self._rows = rows
        self._shared = shared
        self._tensor = to_tensor
        self._plans: dict[tuple[int | None, int], _Plan] = {}

    def attend(self, layer: nn.Module, query: Tensor, pools: list[Tensor], rule: LayerRule) -> Tensor:
        """Returns [rows, heads, size] for `query` [heads, rows, size], from a layer's `pools` of keys and values."""
        query = query.transpose(0, 1).unflatten(1, (pools[0].shape[1], -1))
        if (key := (rule.window, query.shape[2])) not in self._plans:
            self._plans[key] = self._plan(*key, query.dtype)
        plan = self._plans[key]
        outputs, normalizers = plan.own.attend(query, [_gather(pool, plan.own_slots) for pool in pools], rule)
        if plan.shared:
            if layer not in self._shared.copies:
                self._shared.copies[layer] = [_gather(pool, self._shared_slots).contiguous() for pool in pools]
            shared_outputs, shared_normalizers = plan.shared.attend(query, self._shared.copies[layer], rule)
            outputs, normalizers = torch.cat([outputs, shared_outputs]), torch.cat([normalizers, shared_normalizers])
        scores = normalizers[plan.parts] + plan.parts_bias
        if rule.sinks is not None:
            scores = torch.cat([scores, rule.sinks.expand(len(scores), 1, -1)], 1)
        weights = scores.softmax(1)[:, : plan.parts.shape[1], :, None]
        return (outputs[plan.parts] * weights).sum(1)

    @cached_property
    def _shared_slots(self) -> Tensor:
        return self._tensor(self._shared.slots)

    def _plan(self, window: int | None, heads_each: int, dtype: torch.dtype) -> "_Plan":
        rows = self._rows
        starts = rows.stems if window is None else np.maximum(rows.stems, rows.lengths - window)
        owners, positions, is_used = _cut_into_pages(starts, rows.lengths - starts)
        own_slots = np.where(is_used, rows.slots[owners[:, None], positions], PADDING)
        own = _Pages(self._tensor(owners[:, None]), self._bias(is_used[:, None, None], dtype))
        shared = None
        if rows.stems.any():
            readers = self._shared.readers(rows)
            bias = self._bias(self._shared.seen(rows, readers, window), dtype)
            shared = _Pages(self._tensor(readers), bias.repeat_interleave(heads_each, 1)[:, None])
            owners = np.append(owners, readers)
        parts = _members(owners, len(rows.lengths))
        parts_bias = self._bias(parts[..., None] != _NOBODY, torch.float32)
        return _Plan(own, self._tensor(own_slots), shared, self._tensor(parts), parts_bias)

    def _bias(self, seen: np.ndarray, dtype: torch.dtype) -> Tensor:
        return torch.where(self._tensor(seen), 0.0, _UNSEEN).to(dtype)


@dataclass(frozen=True)
class _Pages:
    """Who reads each of some pages, and what they see of it."""

    readers: Tensor  # [pages, readers], rows
    bias: Tensor  # [pages, 1, readers x query heads of a key head, page size]

    def attend(self, query: Tensor, pair: list[Tensor], rule: LayerRule) -> tuple[Tensor, ...]:
        """Returns a part for each reader of each page: outputs [parts, heads, size] and normalizers [parts, heads].

        `query` is [rows, key heads, query heads of each, size].
        """
        results = rule.attend(query[self.readers].transpose(1, 2).flatten(2, 3), pair[0], pair[1], self.bias)
        by_reader = (result.unflatten(2, (self.readers.shape[1], -1)).transpose(1, 2) for result in results)
        return tuple(result.reshape(self.readers.numel(), -1, *result.shape[4:]) for result in by_reader)


@dataclass(frozen=True)
class _Plan:
    """A step's pages, for the layers that have one window."""

    own: _Pages
    own_slots: Tensor  # [pages, page size]
    shared: _Pages | None
    parts: Tensor  # [rows, most parts]: each row's among those of its own pages and then the shared ones
    parts_bias: Tensor  # [rows, most parts, 1]


def _gather(pool: Tensor, slots: Tensor) -> Tensor:
    """Returns the `slots` [pages, page size] of a pool, as [pages, key heads, page size, size]."""
    return pool.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)


def _cut_into_pages(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts ranges into pages of the size that wastes least.

    Returns each page's range, its numbers [pages, page size], and a mask of those that are no padding.
    """
    sizes = -(-counts.max(initial=1) // 2 ** np.arange(7))
    pages = -(-counts // sizes[:, None])
    best = (pages.sum(1) * (sizes + _PAGE_COST)).argmin()
    ranges = np.arange(len(counts)).repeat(pages[best])
    page_in_range = np.arange(len(ranges)) - np.searchsorted(ranges, ranges)
    offsets = page_in_range[:, None] * sizes[best] + np.arange(sizes[best])
    is_used = offsets < counts[ranges, None]
    return ranges, starts[ranges, None] + offsets * is_used, is_used


def _members(owners: np.ndarray, count: int) -> np.ndarray:
    """Returns for each of `count` owners the indices at which `owners` names it, [count, most], padded with -1."""
    indices = np.argsort(owners, stable=True)[np.count_nonzero(owners == _NOBODY) :]
    sorted_owners = owners[indices]
    places = np.arange(len(indices)) - np.searchsorted(sorted_owners, sorted_owners)
    members = np.full((count, places.max() + 1), _NOBODY)
    members[sorted_owners, places] = indices
    return members

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlsys.model.tree.blockwise_attention import TreeAttention
from rlsys.model.tree.packing import PackedBatch
from rlsys.model.tree.prefix_tree import PrefixTree
from rlsys.model.tree.splitting import split_separate, split_sharing
from rlsys.trajectory import TEXT, VISUAL, Segment, Steps, Trajectory
from tests import tiny

CPU = torch.device("cpu")
# Few and far-apart ids, so that prefixes are common; negative ones stand for inputs that are not tokens.
sequences = st.lists(st.lists(st.sampled_from([-7, 1, 256]), min_size=1, max_size=7).map(np.array), min_size=1)


@given(sequences)
def test_every_distinct_prefix_is_one_node(sequences):
    tree = PrefixTree.build(sequences)
    prefix_of = {}
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence.tolist()
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        prefix_of |= {node: tuple(sequence[: at + 1]) for at, node in enumerate(path)}
    assert len(set(prefix_of.values())) == len(prefix_of) == len(tree)
    for i, longer in prefix_of.items():
        for j, shorter in prefix_of.items():
            assert (j <= i < tree.ends[j]) == (longer[: len(shorter)] == shorter)


@given(sequences, st.integers(1, 20))
def test_passes_keep_to_the_budget_and_compute_each_distinct_prefix_once(sequences, budget):
    computed = []
    for planned in split_sharing(sequences, budget):
        own = [tuple(sequences[index][: planned.stop]) for index in planned.members]
        prefixes = {sequence[:length] for sequence in own for length in range(planned.start + 1, len(sequence) + 1)}
        is_unbranched = len(prefixes) == max(map(len, own)) - planned.start
        assert len(prefixes) <= max(budget - planned.start, budget // 2) or is_unbranched
        assert not planned.start or max(own, key=len)[: planned.start] in computed
        computed += prefixes
    assert sorted(computed) == sorted({tuple(own[: at + 1]) for own in sequences for at in range(len(own))})


@given(sequences, st.integers(1, 20))
def test_separate_sequences_keep_to_the_budget_with_their_padding(sequences, budget):
    passes = split_separate(sequences, budget)
    assert sorted(index for planned in passes for index in planned.members) == list(range(len(sequences)))
    for planned in passes:
        longest = max(len(sequences[index]) for index in planned.members)
        assert len(planned.members) * longest <= max(budget, longest)


@pytest.mark.parametrize(("prompt", "sizes"), [(4000, [4000, 2048]), (100, [3940, 3940, 612])])
def test_a_long_prompt_has_a_pass_of_its_own_and_a_short_one_is_repeated(prompt, sizes):
    samples = 8 if prompt == 4000 else 32
    group = [tiny.completion([0] * prompt, [first] * 257) for first in range(1, samples + 1)]
    packed = PackedBatch(group, {TEXT: 1}, 4096, share=True, device=CPU)
    assert [micro.tokens for micro in packed.micro_batches] == sizes


def test_attention_work_grows_with_the_tree_and_not_with_its_square():
    def pairs(groups):
        rng = np.random.default_rng(0)
        prompts = rng.integers(9999, size=(groups, 200))
        tree = PrefixTree.build([np.append(p, rng.integers(9999, size=30)) for p in prompts for _ in range(8)])
        return sum(block.visible.numel() for block in TreeAttention(tree, CPU).blocks(None)), len(tree)

    (few, _), (many, nodes) = pairs(4), pairs(40)
    assert many < 11 * few and many < nodes**2 / 50


def test_packing_carries_bits_and_several_segments():
    def steps(positions, factors, value):
        shape = (len(positions), factors)
        return Steps(np.array(positions), np.full(shape, value), np.full(shape, -value, np.float32))

    drawing = Segment(np.array([5, 6, -1, -2, 7]), {TEXT: steps([0, 4], 1, 3), VISUAL: steps([1, 2], 8, 1)})
    frames = tuple(Segment(np.array([5, 6, frame, 9]), {TEXT: steps([2, 3], 1, frame)}) for frame in (11, 10))
    trajectories = [Trajectory((drawing,)), Trajectory(()), Trajectory(frames)]
    packed = PackedBatch(trajectories, {TEXT: 1, VISUAL: 8}, 7, share=True, device=CPU)

    text, visual = packed.tables[TEXT], packed.tables[VISUAL]
    assert text.owners.tolist() == [0, 0, 2, 2, 2, 2] and text.places.tolist() == [0, 3, 0, 1, 2, 3]
    assert visual.places.tolist() == [1, 2] and visual.choices.shape == (2, 8)
    assert len(packed.micro_batches) == 3  # what all share, and two continuations
    for kind, inputs in ((TEXT, [5, 7, 11, 9, 10, 9]), (VISUAL, [6, -1])):
        seen = {
            row: micro.tree.tokens[micro.link.start + node]
            for micro in packed.micro_batches
            for row, node in zip(micro.rows[kind].tolist(), micro.nodes[kind].tolist(), strict=True)
        }
        assert seen == dict(enumerate(inputs))

"""Sending only the weights that have changed."""

import numpy as np
import pytest
import torch

from rlsys.errors import WrongBase
from rlsys.model.changes import ChangeTracker, checksum
from rlsys.model.weights import load_buckets
from rlsys.utils.tensors import to_array


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def bucket_of(tensors):
    return {name: to_array(tensor) for name, tensor in tensors.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_changes_lead_to_the_same_bits_version_after_version(dtype):
    torch.manual_seed(0)
    flat = torch.randn(1 + 300 * 7 + 5).to(dtype)  # as ZeRO lays them out, at any offset
    learner = {"matrix": flat[1:-5].view(300, 7), "bias": flat[-5:]}
    engine = {name: torch.zeros_like(tensor) for name, tensor in learner.items()}
    tracker = ChangeTracker()
    assert tracker.changes(bucket_of(learner)) is None
    load_buckets(engine, [bucket_of(learner)])
    for value in (0.0, -0.0, float("nan"), 2.0):
        learner["matrix"][3:6, 2] = value
        changes = tracker.changes(bucket_of(learner))
        assert [change.indices.tolist() for change in changes.values()] == [[23, 30, 37], []]
        load_buckets(engine, [changes])
        assert all(torch.equal(bits(engine[name]), bits(learner[name])) for name in learner)


def test_a_bucket_that_changed_much_goes_whole_and_is_the_next_base():
    weights = {"a": torch.zeros(100), "b": torch.zeros(100)}
    tracker = ChangeTracker()
    tracker.changes(bucket_of(weights))
    weights["a"][:2] = weights["b"][:60] = 1
    assert tracker.changes(bucket_of(weights)) is None
    weights["b"][0] = 2
    assert [change.indices.tolist() for change in tracker.changes(bucket_of(weights)).values()] == [[], [0]]


def test_changes_to_another_base_are_found_out():
    learner = {"a": torch.arange(5000.0)}
    tracker = ChangeTracker()
    tracker.changes(bucket_of(learner))
    engine = {"a": learner["a"].clone()}
    engine["a"][4000] = engine["a"][4000].nextafter(torch.tensor(0.0))
    learner["a"][7] = 0
    with pytest.raises(WrongBase, match="held another a"):
        load_buckets(engine, [tracker.changes(bucket_of(learner))])


def test_a_checksum_notices_every_bit_and_blocks_that_changed_places():
    octets = np.random.default_rng(0).integers(256, size=1100, dtype=np.uint8)
    sums = {
        checksum(torch.from_numpy(octets)),
        checksum(torch.from_numpy(np.r_[octets[512:1024], octets[:512], octets[1024:]])),
    }
    assert len(sums) == 2
    for bit in range(8 * len(octets)):
        flipped = octets.copy()
        flipped[bit // 8] ^= 1 << bit % 8
        assert checksum(torch.from_numpy(flipped)) != checksum(torch.from_numpy(octets))

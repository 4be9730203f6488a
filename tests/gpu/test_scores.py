"""The decoder's attention scores on a GPU, where torch has the product from bf16 to float32."""

import pytest

from tests.attending import TOLERANCE, decoding_error


@pytest.mark.parametrize("softcap", [None, 200.0])
def test_large_scores(tmp_path, monkeypatch, softcap):
    assert decoding_error(tmp_path, softcap, monkeypatch) < TOLERANCE

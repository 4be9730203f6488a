"""Telling an installed library from a user's folder of the same name, such as datasets/ or wandb/."""

import sys

import pytest

from rlsys import InputError
from rlsys.utils.imports import import_extra, is_installed


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder on the import path, as one beside a reward's file is."""
    (tmp_path / "some_library").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "some_library"
    sys.modules.pop("some_library", None)


def test_a_plain_folder_is_no_library(folder):
    (folder / "rows.jsonl").touch()
    assert not is_installed("some_library")
    with pytest.raises(InputError, match=r"^some_library is not installed; run: pip install 'rlsys\[some\]'"):
        import_extra("some_library", "some")


def test_a_package_is_one(folder):
    (folder / "__init__.py").write_text("version = 3")
    assert is_installed("some_library") and import_extra("some_library", "some").version == 3

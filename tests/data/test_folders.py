"""Which files of a folder are read, against `datasets` where it wrote them."""

import json
import sys

import datasets
import pytest

from rlsys.config.data import DataConfig
from rlsys.data.tables.sources import open_table


def read(path, role="train", **options):
    return [row.values for row in open_table(DataConfig(str(path), str(path), **options), role)]


def prompts(path, role="train", **options):
    return [row["prompt"] for row in read(path, role, **options)]


def write(folder, names):
    """Each file has one row, whose prompt is its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"prompt": name}) + "\n")


def numbered(count, label="q"):
    return datasets.Dataset.from_dict({"prompt": [f"{label}{n}" for n in range(count)], "answer": list(range(count))})


def worked_on(saved):
    """Leaves cache files of rows and of indices in the folder that `saved` was loaded from."""
    return saved.map(lambda row: {"answer": -row["answer"]}).shuffle(seed=1).filter(lambda row: row["answer"] % 3)


def test_a_saved_dataset_reads_as_datasets_reads_it(tmp_path, monkeypatch):
    numbered(10).save_to_disk(tmp_path / "first")
    changed = worked_on(datasets.load_from_disk(tmp_path / "first")).select([3, 0, 5, 1])
    numbered(7, "stale").save_to_disk(tmp_path / "second", num_shards=3)
    changed.save_to_disk(tmp_path / "second", num_shards=2)
    write(tmp_path / "second", ["notes.jsonl"])
    expected = {name: list(datasets.load_from_disk(tmp_path / name)) for name in ("first", "second")}
    assert list((tmp_path / "first").glob("cache-*.arrow")) and expected["second"] == list(changed)
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert {name: read(tmp_path / name) for name in expected} == expected


def test_a_saved_dataset_dict_gives_one_split(tmp_path):
    datasets.DatasetDict(validation=numbered(2, "stale")).save_to_disk(tmp_path)
    datasets.DatasetDict(train=numbered(10), test=numbered(4, "t"), extra=numbered(3, "e")).save_to_disk(tmp_path)
    worked_on(saved := datasets.load_from_disk(tmp_path))
    assert read(tmp_path) == read(tmp_path / "train") == list(saved["train"])
    assert read(tmp_path, "eval") == list(saved["test"])
    assert read(tmp_path, train_split="extra") == list(saved["extra"])


def test_the_splits_of_a_dataset_dict_are_never_shards(tmp_path):
    datasets.DatasetDict({"2023": numbered(1, "a"), "2024": numbered(1, "b")}).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match=r"has the splits 2023, 2024; choose one in data\.train_split"):
        read(tmp_path)
    assert prompts(tmp_path, train_split="2024") == ["b0"]


def test_a_damaged_saved_dataset_is_named(tmp_path):
    numbered(4).save_to_disk(tmp_path, num_shards=2)
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(ValueError, match=r"cannot read .*data-00001-of-00002\.arrow"):
        read(tmp_path)
    (tmp_path / "state.json").write_text("{}")
    with pytest.raises(ValueError, match=r"state\.json has no list _data_files"):
        read(tmp_path)


def test_a_hub_data_set_follows_its_indices(monkeypatch):
    shuffled = numbered(10).shuffle(seed=1).select([7, 2, 4])
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **options: shuffled)
    assert read("someone/sums") == list(shuffled)


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
        ["train-00000-of-00002-a09b74b3ef9c3b56.jsonl", "train-00001-of-00002-6f1e2d0c9b8a7f35.jsonl"],
        ["part-0.jsonl", "part-1.jsonl", "part-10.jsonl", "part-2.jsonl"],
        [
            "part-00000-3b241101-e2bb-4255-8caf-4136c566a962-c000.json",
            "part-00001-9f1c2d3e-0a1b-4c5d-8e9f-a1b2c3d4e5f6-c000.json",
        ],
        ["0.jsonl", "1.jsonl"],
        ["a.jsonl", "b.jsonl"],
        ["xaa.jsonl", "xab.jsonl"],
        ["rows.jsonl", "rows2.jsonl", "rows_3.jsonl"],
        ["gsm8k_train_1.jsonl", "gsm8k_train_2.jsonl"],
        ["log_2024-01-05.jsonl", "log_2024-02-01T10:30:00Z.jsonl", "log_mar_2024.jsonl"],
        ["2024-01-05/rows.jsonl", "2024-01-06/rows.jsonl"],
        ["day=1/part-0.jsonl", "day=2/part-0.jsonl"],
        ["train/0000.jsonl", "train/0001.jsonl"],
    ],
    ids=lambda names: names[0][:24],
)
def test_shards_are_merged_by_name(tmp_path, names):
    write(tmp_path, [*names, ".ipynb_checkpoints/rows-checkpoint.jsonl", "__MACOSX/rows.jsonl"])
    assert prompts(tmp_path) == names


@pytest.mark.parametrize(
    ("first", "second", "key", "choices"),
    [
        ("main/train-00000-of-00001", "socratic/train-00000-of-00001", "subset", ("main", "socratic")),
        ("data/de/train", "data/en/train", "subset", ("data/de", "data/en")),
        ("train/algebra", "train/geometry", "subset", ("algebra", "geometry")),
        ("main", "socratic", "subset", ("main", "socratic")),
        ("rows_v1", "rows_v2", "subset", ("rows_v1", "rows_v2")),
        ("wikitext-103/train", "wikitext-2/train", "subset", ("wikitext-103", "wikitext-2")),
        ("data/train_gen-00000-of-00001", "data/train_sft-00000-of-00001", "train_split", ("train_gen", "train_sft")),
        ("train_gen/0", "train_sft/0", "train_split", ("train_gen", "train_sft")),
        ("train", "train_small", "train_split", ("train", "train_small")),
        ("train_10k", "train_1k", "train_split", ("train_10k", "train_1k")),
    ],
)
def test_what_is_no_shard_is_asked_about(tmp_path, first, second, key, choices):
    write(tmp_path, names := [f"{first}.jsonl", f"{second}.jsonl"])
    with pytest.raises(ValueError, match=rf"{', '.join(choices)}; choose one in data\.{key}"):
        read(tmp_path)
    assert [prompts(tmp_path, **{key: choice}) for choice in choices] == [[name] for name in names]
    assert prompts(tmp_path, **{key: "*"}) == names


def test_a_word_chooses_a_split_only_if_it_leaves_one(tmp_path):
    write(tmp_path, ["train_sft.jsonl", "train_gen.jsonl", "test_sft.jsonl"])
    assert prompts(tmp_path, train_split="gen") == ["train_gen.jsonl"]
    assert prompts(tmp_path, "eval") == ["test_sft.jsonl"]
    with pytest.raises(ValueError, match="has the splits train_gen, train_sft;"):
        read(tmp_path, train_split="train")
    with pytest.raises(ValueError, match="no files of the split dev, only test_sft, train_gen, train_sft"):
        read(tmp_path, train_split="dev")


def test_shards_of_two_exports_are_refused(tmp_path):
    write(tmp_path, ["train-00000-of-00001.jsonl", "train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"])
    with pytest.raises(ValueError, match=r"00001\.jsonl and train-00000-of-00002\.jsonl, of two exports"):
        read(tmp_path)


CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
- config_name: hard
  data_files:
  - {split: train, path: [extra/olympiad.parquet, extra/contest.parquet]}
---
# Sums
"""


def test_a_clone_of_a_hub_repository(tmp_path):
    clone = tmp_path / "clone"
    for name in ("data/train-00000-of-00002", "data/train-00001-of-00002", "data/test-00000-of-00001"):
        numbered(2, name).to_parquet(clone / f"{name}.parquet")
    write(clone, [".git/x.json", ".gitattributes", "README.md"])
    without_card = read(clone)

    (clone / "README.md").write_text(CARD)
    write(clone, ["scripts/settings.json"])
    assert read(clone) == without_card  # the files of `hard` were not downloaded
    for name in ("olympiad", "contest"):
        numbered(2, name).to_parquet(clone / f"extra/{name}.parquet")
    with pytest.raises(ValueError, match=r"has the subsets hard, main; choose one in data\.subset"):
        read(clone)
    for subset, role, split in [("main", "train", "train"), ("main", "eval", "test"), ("hard", "train", "train")]:
        expected = datasets.load_dataset(str(clone), subset, split=split, cache_dir=tmp_path / "cache")
        assert read(clone, role, subset=subset) == list(expected)

"""The same values from every format, on files that `datasets`, pandas and Arrow wrote."""

import json
import math
from decimal import Decimal

import datasets
import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from rlsys.config.data import DataConfig
from rlsys.data.tables.sources import open_table


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, **arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}],
    }


QUESTION = {"role": "user", "content": 'It\'s "hot"\nin Zürich/Bern?'}
ROWS = [
    {
        "prompt": [QUESTION, call("weather", city="Bern"), {"role": "tool", "content": "30", "name": "weather"}],
        "completion": [call("add", x=1)],
        "tools": [tool("weather", city={"type": "string", "description": "Where"}), tool("add", x={"type": "integer"})],
        "extra_info": {"index": 0},
        "reward_model": {"ground_truth": "007"},
        "chat_template_kwargs": {"enable_thinking": False},
        "images": ["a.jpg", "b.jpg"],
    },
    {
        "prompt": [QUESTION],
        "completion": [{"role": "assistant", "content": "No."}],
        "tools": [tool("scale", default={"type": "number"})],
        "extra_info": {"index": 1},
        "reward_model": {"ground_truth": "5"},
        "chat_template_kwargs": {"enable_thinking": True},
        "images": ["c.jpg"],
    },
]


def as_json_text(rows):
    return [{name: json.dumps(value) for name, value in row.items()} for row in rows]


def as_json_items(rows):
    def cell(name, value):
        return list(map(json.dumps, value)) if name in ("prompt", "completion", "tools") else value

    return [{name: cell(name, value) for name, value in row.items()} for row in rows]


def with_json_feature(rows):
    features = {
        name: datasets.List(datasets.Json()) if isinstance(cell, list) else datasets.Json()
        for name, cell in rows[0].items()
    }
    return datasets.Dataset.from_list(rows, datasets.Features(features))


def write_jsonl(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


# Each takes rows and a path, which ends as its key does.
WRITERS = {
    "lines.jsonl": write_jsonl,
    "list.json": lambda rows, path: path.write_text(json.dumps(rows, indent=2)),
    "pandas.csv": lambda rows, path: pandas.DataFrame(rows).to_csv(path),
    "pandas.tsv": lambda rows, path: pandas.DataFrame(rows).to_csv(path, sep="\t", index=False),
    "pandas.parquet": lambda rows, path: pandas.DataFrame(rows).to_parquet(path),
    "feather.arrow": lambda rows, path: pandas.DataFrame(rows).to_feather(path),
    "datasets.csv": lambda rows, path: datasets.Dataset.from_list(rows).to_csv(path),
    "datasets": lambda rows, path: datasets.Dataset.from_list(rows).save_to_disk(path),
}
JSON_FEATURE_WRITERS = {
    "feature": lambda rows, path: with_json_feature(rows).save_to_disk(path),
    "feature.parquet": lambda rows, path: with_json_feature(rows).to_parquet(path),
    "mixed": lambda rows, path: datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk(path),
}


def read(path, **options):
    return [row.values for row in open_table(DataConfig(str(path), **options), "train")]


@pytest.fixture
def through(tmp_path):
    def written_and_read(name, rows, **options):
        (WRITERS | JSON_FEATURE_WRITERS)[name](rows, tmp_path / name)
        return read(tmp_path / name, **options)

    return written_and_read


def types_in(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return {type(value)}.union(*map(types_in, items))


@pytest.mark.parametrize("stored", [list, as_json_text, as_json_items])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(through, name, stored):
    rows = through(name, stored(ROWS))
    assert rows == ROWS and types_in(rows) == types_in(ROWS)


@pytest.mark.parametrize("name", JSON_FEATURE_WRITERS)
def test_the_json_feature_is_decoded_at_any_depth(through, name):
    rows = [ROWS[0] | {"meta": {"inner": {"a": None}}}, ROWS[1] | {"meta": {"inner": [1, "x"]}}]
    assert through(name, rows) == rows


def test_text_that_the_json_feature_stores_without_quotes(through):
    rows = [{"prompt": "a", "answer": "007"}]
    assert through("feature", rows) == rows


def test_jsonl_that_was_exported_from_arrow_loses_its_padding(tmp_path):
    datasets.Dataset.from_list(ROWS).to_json(tmp_path / "a.jsonl")
    assert read(tmp_path / "a.jsonl") == ROWS


@pytest.mark.parametrize("name", WRITERS)
def test_content_parts_and_a_null_content(through, name):
    parts = {"role": "user", "content": [{"type": "image", "image": "a.jpg"}, {"type": "text", "text": "What?"}]}
    asked = call("look", where="up")
    assert through(name, [{"prompt": [parts, asked | {"content": None}]}]) == [{"prompt": [parts, asked]}]


def test_a_null_that_is_meant_is_kept_where_it_can_be_told_from_padding(through):
    rows = [{"prompt": [call("find", after=None, by={"x": None})], "tools": [tool("find", after={"default": None})]}]
    for name in ("lines.jsonl", "pandas.csv", "feature", "feature.parquet"):
        assert through(name, rows) == rows
    assert through("pandas.parquet", as_json_text(rows)) == rows
    assert through("pandas.parquet", rows) == [{"prompt": [call("find", by={})], "tools": [tool("find", after={})]}]


def test_an_integer_that_arrow_widened_is_restored_where_its_schema_tells(through):
    rows = [
        {"prompt": [call("f", x=x)], "tools": [tool("f", x={"type": kind, "default": x, "enum": [x]})]}
        for kind, x in [("integer", 1), ("number", 2.5), ("number", 3.0)]
    ]
    assert json.dumps(through("pandas.parquet", rows)) == json.dumps(rows)


@pytest.mark.parametrize("name", ["lines.jsonl", "pandas.csv", "pandas.parquet"])
def test_text_stays_text(through, name):
    prompts = [
        "[INST] Hi [/INST]",
        "[1, 2, 3]",
        "[]",
        '[{"name": "Ann", "role": "admin"}]',
        "[{x}] is a set in a list",
        '[{"role": "user", "content": "Hi"}] What is this format?',
        "[{'role': 'user', 'content': 'Hi'}]\nTranslate it.",
    ]
    others = {"answer": '["a"]', "extra_info": "{name}", "tools": "[none]", "file_name": "[1] a.jpg"}
    rows = [{"prompt": prompt, "completion": prompt} | others for prompt in prompts]
    assert through(name, rows) == rows


@pytest.mark.parametrize("name", ["lines.jsonl", "pandas.csv", "pandas.parquet"])
def test_the_columns_that_are_decoded(through, name):
    messages = [
        {"name": "Ann", "content": "Hi", "role": "user"},
        {"role": "assistant", "tool_calls": [{"arguments": "{}"}]},
    ]
    columns = ["image", "completion_images", "image_path", "image_paths", "file_name", "img", "photo"]
    images = {column: ["a.jpg"] for column in columns}
    rows = [{"question": messages, "tools": None} | images]
    assert through(name, as_json_text(rows), prompt_column="Question", image_column="Photo") == rows
    alpaca = [{"instruction": "Sum it up.", "input": json.dumps(messages)}]
    assert through(name, alpaca) == alpaca


def test_numpy_values_as_pandas_writes_them(through):
    info = {"i": np.int64(-1), "f": np.float32(0.1), "a": np.array([1, 2]), "b": np.True_, "n": math.nan}
    [row] = through("pandas.csv", [{"prompt": "a", "extra_info": info}])
    assert math.isnan(row["extra_info"].pop("n")) and row["extra_info"] == {"i": -1, "f": 0.1, "a": [1, 2], "b": True}


@pytest.mark.parametrize("name", ["lines.jsonl", "pandas.csv", "pandas.parquet"])
@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("prompt", json.dumps(ROWS[0]["prompt"])[:-20], "its prompt starts like JSON"),
        ("prompt", '[{"name": "a", "role": "user", "content": "say "hi""}]', "its prompt starts like JSON"),
        ("prompt", '[{"role": "user", "content": "\\ud83d"}]', "holds half of a surrogate pair"),
        ("extra_info", "{index: 1}", "its extra_info starts like JSON"),
        ("extra_info", "{'a': print(1)}", "its extra_info starts like JSON"),
        ("extra_info", '{"a":' + "[" * 70 + "]" * 70 + "}", "it is nested over the limit"),
        ("extra_info", '{"a":' + "[" * 5000, "it is nested over the limit"),
        ("images", str(np.array(["a.jpg"] * 2000, object)), "its images starts like JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_cell_is_named(through, name, column, cell, cause):
    with pytest.raises(ValueError, match=f"{name}, row 1.*: {cause}"):
        through(name, [{"prompt": "a", column: cell}])


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pyarrow.array([0.1], "float32"), "0.1"),
        (pyarrow.array(np.float16([0.1])), "0.1"),
        (pyarrow.array(np.float16([4112])), "4112.0"),
        (pyarrow.array([3e10], "float32"), "30000000000.0"),
        (pyarrow.array([math.nan], "float32"), "nan"),
        (pyarrow.array([0.10000000149011612]), "0.10000000149011612"),
        (pyarrow.array([{"a": [0.1]}], pyarrow.struct({"a": pyarrow.large_list(pyarrow.float32())})), "{'a': [0.1]}"),
        (pyarrow.array([{"a": 0.1}], pyarrow.map_(pyarrow.string(), pyarrow.float32())), "{'a': 0.1}"),
        (pyarrow.array([Decimal("1.50")]), "1.50"),
        (pyarrow.array([Decimal("0.0000001")]), "0.0000001"),
        (pyarrow.array([Decimal("12345678901234567890")]), "12345678901234567890"),
    ],
)
def test_a_number_is_the_one_that_was_written(tmp_path, array, expected):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "answer": array}), tmp_path / "a.parquet")
    answer = read(tmp_path / "a.parquet")[0]["answer"]
    assert repr(answer) == expected and isinstance(answer, int | float | dict)

"""Every format, as people save it, against the rows that went in."""

import csv
import io
import json
import pickle
import tracemalloc

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import rlsys
from rlsys import InputError
from rlsys.config.data import DataConfig
from rlsys.data import prompts
from rlsys.data.order import PromptOrder
from rlsys.data.tables import table
from rlsys.data.tables.sources import open_table
from rlsys.training.plan import make_plan
from rlsys.utils.files import read_text
from tests import tiny

CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), min_size=1).filter(str.strip)
ROWS = st.lists(
    st.fixed_dictionaries({"prompt": CELLS.map("q".__add__), "answer": CELLS | st.sampled_from(["007", "1.50", "NA"])}),
    min_size=1,
    max_size=4,
)
REUSED = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(path, role="train", **options):
    return [row.values for row in open_table(DataConfig(str(path), str(path), **options), role)]


@REUSED
@given(
    ROWS,
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([["prompt", "answer"], [" Prompt", "ANSWER "]]),
    st.sampled_from([[], [["My prompts, 2026"], []]]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_spreadsheet_reads_as_typed(tmp_path, rows, delimiter, encoding, ending, header, title, quoting):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=ending, quoting=quoting)
    # Before Python 3.13, the writer quotes a carriage return only if its own line ends have one.
    assume(ending == "\r\n" or not any("\r" in cell for row in rows for cell in row.values()))
    writer.writerows([*title, header, ["", ""], *([row["prompt"], row["answer"]] for row in rows), []])
    (tmp_path / "rows.csv").write_bytes(text.getvalue().encode(encoding))
    assert read(tmp_path / "rows.csv") == rows


@REUSED
@given(ROWS, st.booleans(), st.sampled_from([None, 2]))
def test_json_and_parquet_read_alike(tmp_path, rows, escaped, indent):
    (tmp_path / "list.json").write_text(json.dumps(rows, ensure_ascii=escaped, indent=indent))
    (tmp_path / "lines.json").write_text("\n\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet", row_group_size=2)
    assert [read(tmp_path / name) for name in ("list.json", "lines.json", "rows.parquet")] == [rows] * 3


@REUSED
@given(
    st.sampled_from(["rows.csv", "rows.json", "rows.parquet"]),
    st.sampled_from([b"", b"prompt,a\n", b'[{"prompt": "a"}', b'{"prompt": ']),
    st.binary(max_size=20) | st.text('[]{}",:\n a1\\', max_size=20).map(str.encode),
)
def test_anything_else_is_refused_with_the_files_name(tmp_path, name, start, rest):
    (tmp_path / name).write_bytes(start + rest)
    try:
        assert all(isinstance(row, dict) for row in read(tmp_path / name))
    except ValueError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', r"row 2 \(line 3\): .*is a quote left open"),
        ("a.csv", "prompt,answer\n\na,1,5\n", r"row 1 \(line 3\): it has 3 cells, and the header names 2"),
        ("a.csv", "prompt,Answer,answer\n", "line 1: the column 'answer' stands twice"),
        ("a.csv", "question,answer\nwhat is stdin,input\na,b\n", "no header with the column"),
        ("a.csv", "Maths, prompt, v2\nprompt,answer,level\na,b,c\n", "line 1 or the next may be the header"),
        (
            "a.tsv",
            "question\tanswer\n",
            "no header with the column 'prompt' or 'instruction' or 'input'.*data.prompt_column",
        ),
        ("a.csv", 'prompt\n"[{""role"": oops"\n', "row 1 .*starts like JSON"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"} {', "row 2: not valid JSON .*line 2"),
        ("a.json", '{"prompt": ' + "[" * 70 + "]" * 70 + "}", "row 1: it is nested over the limit of 64"),
        ("a.json", json.dumps({"prompt": "a" * (3 << 20)}), "row 1: it has 3 MiB, over the limit of 2"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_broken_is_named(tmp_path, monkeypatch, name, text, cause):
    monkeypatch.setattr(table, "MOST_ROW_BYTES", 2 << 20)
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(tmp_path / name)


def test_numbers_and_messages_keep_their_form(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"answer": 1.50}')
    answer = pickle.loads(pickle.dumps(read(tmp_path / "a.jsonl")[0]["answer"]))
    assert (str(answer), answer) == ("1.50", 1.5)
    (tmp_path / "a.csv").write_text('id, prompt, answer\n1, "a, b", 007\n')
    assert read(tmp_path / "a.csv") == [{"id": "1", "prompt": "a, b", "answer": "007"}]
    (tmp_path / "a.csv").write_text(",prompt,answer,\n0,\"[{'role': 'user', 'content': 'a'}]\",,\n")
    assert read(tmp_path / "a.csv") == [{"prompt": [{"role": "user", "content": "a"}], "answer": None}]


@pytest.mark.parametrize(
    "prompts",
    [
        ['"Hello" she said', "b"],
        ['"never closed', "b"],
        ['"quoted"', 'say "hi"'],
        ['"opened', 'a 5" nail', 'closed"'],
        ['"Hello, world"', '"a" and "b"'],
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path, prompts, ending):
    rows = [{"prompt": prompt, "answer": "1"} for prompt in prompts]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None, lineterminator=ending)
        writer.writerows([["prompt", "answer"], *(row.values() for row in rows)])
    assert read(tmp_path / "a.tsv") == rows


@pytest.mark.parametrize(
    "prompts", [['"quoted"', "b"], ['"opened', "b", 'closed"'], ['"a ""b"" c"', '"Hello" she said']]
)
def test_a_tsv_that_reads_both_ways_is_refused_with_its_quote(tmp_path, prompts):
    (tmp_path / "a.tsv").write_text("prompt\tanswer\na\t1\n" + "".join(f"{prompt}\t1\n" for prompt in prompts))
    with pytest.raises(ValueError, match=r"""a\.tsv, line 3: cannot tell whether the quote at '"(quoted|opened|a )"""):
        read(tmp_path / "a.tsv")


@pytest.mark.parametrize("cell", ['"Hello" she said', '"quoted"', '"', "a\tb", "a\nb", "a\r\nb", "a\n\nb\n", "a, b"])
@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
def test_what_pandas_quoted_reads_as_it_was(tmp_path, name, cell):
    separator = "\t" if name == "a.tsv" else ","
    for row in ({"prompt": cell}, {"prompt": cell, "answer": "1"}, {"prompt": "a", "answer": cell}):
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC):
            pandas.DataFrame([row, row]).to_csv(tmp_path / name, sep=separator, index=False, quoting=quoting)
            assert read(tmp_path / name) == [row, row]


def test_quotes_in_two_columns_of_a_tsv_do_not_join_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tanswer\na\t"opened\nclosed"\t1\n')
    with pytest.raises(ValueError, match=r"a\.tsv, line 2: cannot tell whether the quote at '\"opened'"):
        read(tmp_path / "a.tsv")


def test_excel_quotes_commas_in_a_tsv(tmp_path):
    (tmp_path / "a.tsv").write_bytes('prompt\tanswer\r\n"Hello, world"\t1\r\n'.encode("utf-16"))
    assert read(tmp_path / "a.tsv") == [{"prompt": "Hello, world", "answer": "1"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_unicode_with_a_mark_and_any_line_ends(tmp_path, encoding, ending):
    prompt = "é\u2028\x85😀"
    texts = {"a.jsonl": f'{{"prompt": "{prompt}"}}{ending}' * 2, "a.csv": ending.join(["prompt", prompt, prompt])}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(f"\ufeff{text}".encode(encoding))
        assert read_text(tmp_path / name) == text
        assert read(tmp_path / name) == [{"prompt": prompt}] * 2


@pytest.mark.parametrize(
    ("last_line", "cause"), [("café".encode("cp1252"), "not valid Unicode text"), (b"a\0b", "NUL bytes are not text")]
)
def test_what_is_not_text_is_named_with_its_line(tmp_path, last_line, cause):
    (tmp_path / "a.csv").write_bytes(b"prompt\n" + b"a row\n" * 5000 + last_line + b"\n")
    with pytest.raises(ValueError, match=rf"a\.csv, line 5002: {cause}; save the file as UTF-8"):
        read(tmp_path / "a.csv")


def test_jsonl_takes_about_its_size_in_memory(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(f'{{"prompt": "😀{"a" * 500}"}}\r\n'.encode() * 20_000)
    tracemalloc.start()
    rows = open_table(DataConfig(str(path)), "train")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(rows) == 20_000 and peak < 1.5 * path.stat().st_size


def test_a_folder_gives_the_shards_of_one_split(tmp_path):
    for name in ("train-1", "train-0", "test-0"):
        tiny.write_rows(tmp_path / f"{name}.jsonl", [{"prompt": name}])
    assert read(tmp_path) == [{"prompt": "train-0"}, {"prompt": "train-1"}]
    assert read(tmp_path, "eval") == [{"prompt": "test-0"}]
    tiny.write_rows(tmp_path / "validation.jsonl", [{"prompt": "v"}])
    with pytest.raises(ValueError, match=r"has the splits train, validation, test; choose one in data\.eval_split"):
        read(tmp_path, "eval")
    assert read(tmp_path, "eval", eval_split="validation") == [{"prompt": "v"}]
    tiny.write_rows(tmp_path / "more.jsonl", [{"prompt": "m"}])
    with pytest.raises(ValueError, match=r"more\.jsonl; choose one in data\.train_split"):
        read(tmp_path)


def test_a_name_goes_to_the_datasets_library(settings, tmp_path, monkeypatch):
    """It takes a folder of that name here for the hub's."""
    (folder := tmp_path / "someone/sums").mkdir(parents=True)
    tiny.write_rows(folder / "train.jsonl", tiny.task_rows(5))
    tiny.write_rows(folder / "test.jsonl", tiny.task_rows(7)[5:])
    (job := tmp_path / "elsewhere/job.yaml").parent.mkdir()
    job.write_text(json.dumps(settings | {"data": {"train": "someone/sums", "eval": "someone/sums"}}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    plan = make_plan(rlsys.load_config(job, ["data.eval_split=test"]))
    assert (plan.config.data.train, len(plan.train), len(plan.held_out)) == ("someone/sums", 5, 2)
    with pytest.raises(InputError, match="nobody/nothing is no file or folder, and the hub did not supply"):
        make_plan(rlsys.load_config(job, ["data.train=nobody/nothing", "data.eval_split=test"]))


def test_overlong_rows_are_refused_or_dropped_and_counted(configure, tmp_path):
    rows = [{"prompt": "e" * length, "answer": "e"} for length in (2, 30, 3, 10**7)]
    given = (f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", "data.max_prompt_tokens=10")
    with pytest.raises(InputError, match=r"row 2: the prompt has 31 tokens.*data\.overlong=drop"):
        make_plan(configure(*given))
    plan = make_plan(configure(*given, "data.overlong=drop"))
    assert [prompt.id for prompt in plan.train] == [1, 3] and plan.notes["data.train"] == "2 overlong rows are dropped"


def test_a_large_set_stays_in_arrow_and_the_rows_that_will_be_drawn_are_checked(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "MOST_HELD", 200)
    count, order = 300_000, PromptOrder(300_000, 4, 0)
    late, texts = order.index(7, 1), ["ab"] * count
    texts[late] = "e" * 50
    pyarrow.parquet.write_table(pyarrow.table({"prompt": texts, "answer": texts}), tmp_path / "rows.parquet")
    given = (f"data.train={tmp_path}/rows.parquet", "data.max_prompt_tokens=10")
    make_plan(configure(*given, "run.steps=7"))
    with pytest.raises(InputError, match=f"row {late + 1}: the prompt has 51 tokens"):
        make_plan(configure(*given, "run.steps=8"))
    config = configure(*given, "run.steps=8", "data.overlong=drop")
    tracemalloc.start()
    plan, (_, peak) = make_plan(config), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(plan.train) == count and plan.train[late].id == late + 2 and "1 are overlong" in plan.notes["data.train"]
    assert peak < 20 * count

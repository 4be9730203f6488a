import json
import re
from collections import Counter

import pytest

from rlsys import InputError
from rlsys.data.digests import prompts_fingerprint
from rlsys.data.order import PromptOrder
from rlsys.data.prompts import Prompts
from rlsys.data.rows import RowReader
from rlsys.training.plan import make_plan
from tests import tiny

CHAT = [{"role": "user", "content": "ef"}]


@pytest.fixture
def load(configure, tmp_path):
    def prompts(content, *overrides):
        (tmp_path / "rows.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        config = configure(f"data.train={tmp_path}/rows.jsonl", *overrides)
        return Prompts("train", RowReader(config, config.kind.load_tokenizer()))

    return prompts


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def spelled(prompt):
    return "".join(tiny.TOKENS[token] for token in prompt.tokens)


def test_every_form_of_prompt_has_one_bos(load):
    rows = lines({"prompt": "ef"}, {"prompt": "<s>ef"}, {"prompt": CHAT})
    assert [spelled(prompt) for prompt in load(rows)] == ["<s>ef", "<s>ef", "<s>ef:?"]
    assert spelled(load(rows, "data.chat_template_args={cue: gh}")[2]) == "<s>ef:gh"
    assert spelled(load(lines({"prompt": [*CHAT, {"role": "assistant", "content": "g"}]}))[0]) == "<s>ef:g"


def test_ids_and_columns(load):
    first, second = load(lines({"prompt": "e", "id": "x", "answer": "007"}) + "\n" + lines({"prompt": "f", "n": 1.5}))
    assert (first.id, first.columns) == ("x", {"id": "x", "answer": "007", "n": None})
    assert (second.id, second.columns) == (2, {"id": None, "answer": None, "n": 1.5})


def test_data_is_known_by_content_however_it_was_saved(load):
    text = lines({"prompt": "e\u2028f", "answer": "é"}, {"prompt": "g", "answer": "1.50"})
    saved = [text.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")]
    saved += [text.replace("\n", "\r\n"), text.replace("\n", "\r"), f"\n{text}  \n\n", text.rstrip()]
    assert {prompts_fingerprint(load(content)) for content in saved} == {prompts_fingerprint(load(text))}
    assert prompts_fingerprint(load(text.replace("1.50", "1.5"))) != prompts_fingerprint(load(text))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "e"', "not valid JSON"),
        ('["e"]', "must be one JSON object"),
        ('{"question": "e"}', "no 'prompt' or 'instruction' or 'input' or 'messages' column; it has 'question'"),
        ('{"prompt": "e", "prompt": "f"}', "the key 'prompt' stands twice"),
        ('{"prompt": ""}', "the prompt is empty"),
        ('{"prompt": null}', "the prompt must be text or a list of messages"),
        ('{"prompt": ["e"]}', "message 1 must be an object"),
        ('{"prompt": [{"role": "user"}]}', "the content of message 1 must be text"),
        ('{"prompt": [{"role": "User", "content": "e"}]}', "the role of message 1 is 'User'"),
        ('{"prompt": "\\ud800"}', "holds half of a surrogate pair"),
        ('{"prompt": "e", "id": [1]}', "the id must be"),
        ('{"prompt": "e", "completions": 1}', "rewards get their own 'completions'"),
        (json.dumps({"prompt": "e" * 600}), "the prompt has 601 tokens, over data.max_prompt_tokens (550)"),
        (json.dumps({"prompt": "e" * 510}), "the prompt's 511 tokens and rollout.max_new_tokens (6) are over"),
        ("[" * 100_000, "it is nested over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named(load, row, cause):
    with pytest.raises(InputError, match=rf"^data\.train: .*rows\.jsonl, row 2 \(line 3\): {re.escape(cause)}"):
        load(f'{{"prompt": "e"}}\n\n{row}\n', "data.max_prompt_tokens=550")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\n", "has no rows"), (b'{"prompt": "e"}\n"\xe9"', "line 2: not valid Unicode"), (b'{"a"}\0\n', "NUL bytes")],
)
def test_a_bad_file_is_named(load, content, cause):
    with pytest.raises(InputError, match=rf"rows\.jsonl.*{cause}"):
        load(content)


def test_each_pass_takes_every_row_once_in_a_new_order():
    taken = [PromptOrder(10, 4, seed=1).index(batch, slot) for batch in range(5) for slot in range(4)]
    assert sorted(taken[:10]) == sorted(taken[10:]) == list(range(10)) and taken[:10] != taken[10:]
    assert taken[:4] != [PromptOrder(10, 4, seed=2).index(0, slot) for slot in range(4)]
    assert [PromptOrder(3, 4, 0, shuffle=False).index(1, slot) for slot in range(4)] == [1, 2, 0, 1]


def test_replacements_come_from_all_rows():
    order = PromptOrder(5, 2, seed=0)
    drawn = Counter(order.index(batch, slot, attempt) for batch in range(100) for slot in (0, 1) for attempt in (1, 2))
    assert sorted(drawn) == list(range(5)) and min(drawn.values()) > 50


def test_the_plan_says_when_a_chat_model_gets_bare_text(configure_chat):
    def note(prompt, *overrides):
        return make_plan(configure_chat({"prompt": prompt, "answer": "5"}, *overrides)).notes.get("chat template")

    assert "data.as_chat=true" in note("2 + 3?")
    assert note("2 + 3?", "data.as_chat=true") is None
    assert note("<|im_start|>user\n2 + 3?<|im_end|>\n<|im_start|>assistant\n") is None


def test_a_system_prompt_goes_before_messages_that_have_none(configure_chat):
    def tokens(prompt, *overrides):
        return make_plan(configure_chat({"prompt": prompt, "answer": "5"}, *overrides)).train[0].tokens.tolist()

    question, given = {"role": "user", "content": "2 + 3?"}, "data.system_prompt=Be brief."
    expected = tokens([{"role": "system", "content": "Be brief."}, question])
    assert tokens([question], given) == tokens("2 + 3?", given, "data.as_chat=true") == expected != tokens([question])
    with_its_own = [{"role": "system", "content": "Be kind."}, question]
    assert tokens(with_its_own, given) == tokens(with_its_own)
    with pytest.raises(InputError, match="system_prompt needs a prompt of messages"):
        tokens("2 + 3?", given)

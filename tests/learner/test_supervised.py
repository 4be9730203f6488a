import shutil

import pytest
import torch
import transformers

from rlsys import InputError
from rlsys.data.dataset import demonstration
from rlsys.model.tokenizer import Tokenizer
from rlsys.training.plan import make_plan
from tests import plain, tiny
from tests.local import LocalJob, compare_with_plain


def chosen(prompt):
    return prompt.target.steps["text"].choices[:, 0].tolist()


def completed(tokenizer, prompt, text):
    return tokenizer.decode(tokenizer.closed(prompt, tokenizer.continuation(prompt, text, {})), special=True)


@pytest.fixture
def supervised(configure, tmp_path):
    def config(rows, *overrides):
        return configure(
            f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", "algorithm.name=sft", *overrides
        )

    return config


@pytest.mark.parametrize("beta", [0, 0.5])
def test_the_update_is_the_plain_one(supervised, beta):
    compare_with_plain(supervised(tiny.supervised_rows(), f"algorithm.reference.beta={beta}"), prompts=6)


def test_the_loss_is_transformers_own_on_the_completion_and_its_end_token(supervised, model):
    chat = {"prompt": [{"role": "user", "content": "ef"}], "completion": [{"role": "assistant", "content": "g"}]}
    plan = make_plan(
        supervised([{"prompt": "c a", "completion": "ab e"}, chat, {"prompt": "d", "completion": ""}], "rewards=[]")
    )
    assert [[tiny.TOKENS[t] for t in chosen(p)] for p in plan.train] == [
        ["ab", " ", "e", "</s>"],
        ["g", "</s>"],
        ["</s>"],
    ]
    assert plan.roles == ("learner",)
    total = 0
    for prompt in plan.train:
        ids, labels = [*prompt.tokens, *chosen(prompt)], [*[-100] * len(prompt.tokens), *chosen(prompt)]
        total += plain.load(model())(torch.tensor([ids]).long(), labels=torch.tensor([labels]).long()).loss * len(
            chosen(prompt)
        )
    groups = [demonstration(prompt, plan.config, 0) for prompt in plan.train]
    assert LocalJob(plan.config).train(groups, [[0.0]] * 3)[0]["loss/total"] == pytest.approx(
        total.item() / 7, abs=1e-5
    )


def test_a_chat_completion_ends_as_the_template_ends_a_turn(model, chat_model):
    chat = [{"role": "user", "content": "hi"}]
    assert completed(Tokenizer(chat_model()), chat, "Hello.") == "Hello.<|im_end|>"
    other = Tokenizer(model())
    other.end_ids.append(tiny.TOKENS.index(":"))
    assert [completed(other, p, "e") for p in (chat, "a")] == ["e:", "e</s>"]


def test_a_completion_gets_no_space_that_its_text_lacks(model, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "\u2581", "a", "=", "4", "\u25814"]
    transformers.LlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, [("\u2581", "4")]).save_pretrained(
        tmp_path
    )
    shutil.copy(model() / "config.json", tmp_path)
    assert [Tokenizer(tmp_path).continuation("a=", text, {}) for text in ("4", " 4")] == [[6], [7]]


@pytest.mark.parametrize(
    ("row", "override", "message"),
    [
        ({}, "run.seed=0", "row 1: supervised training needs .* a 'completion'.*has none"),
        ({"completion": 7}, "run.seed=0", "row 1: .* not 7"),
        ({"completion": [{"role": "user", "content": "a"}]}, "run.seed=0", "as text or assistant's turns, not .*user"),
        ({"completion": "e" * 600}, "run.seed=0", r"its completion \(601\) are over the model's 512"),
        ({"completion": "e"}, "sync.offset=1", "sync.offset: has no meaning in supervised"),
        ({"completion": "e"}, "rollout.temperature=0.6", "rollout.temperature: has no meaning"),
        ({"completion": "e"}, "rollout.proposer=beam", "rollout.proposer: has no meaning"),
        ({"completion": "e"}, "algorithm.importance_cap=2", "algorithm.importance_cap: .* given steps have none"),
    ],
)
def test_refusals(supervised, row, override, message):
    with pytest.raises(InputError, match=message):
        make_plan(supervised([{"prompt": "a"} | row], override))

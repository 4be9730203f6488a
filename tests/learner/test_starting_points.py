"""Supervised training on whole conversations, and a job that goes on with a peft adapter."""

import json

import numpy as np
import pandas
import peft
import pytest
import torch
import transformers
from trl.chat_template_utils import qwen2_5_training_chat_template

from rlsys import InputError
from rlsys.learner.export import export_model
from rlsys.training.plan import make_plan
from tests import plain, tiny
from tests.local import LocalJob, random_rewards, save

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is 1 + 2?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "It is 3."},
    {"role": "user", "content": "Thanks."},
    {"role": "assistant", "content": "Welcome."},
]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_the_assistants_turns_are_the_tokens_that_transformers_masks(configure_chat, chat_model, tmp_path, suffix):
    template = qwen2_5_training_chat_template
    rows = [{"messages": [*MESSAGES, {"role": "user", "content": "Unanswered."}], "prompt": "What is 1 + 2?"}]
    config = configure_chat(rows, "algorithm.name=sft", "rewards=[]")
    config.data.chat_template_args = {"chat_template": template}
    if suffix != "jsonl":
        frame = pandas.DataFrame(rows if suffix == "parquet" else [{"Messages": json.dumps(rows[0]["messages"])}])
        getattr(frame, f"to_{suffix}")(file := tmp_path / f"rows.{suffix}", index=False)
        config.data.train = str(file)
    target = make_plan(config).train[0].target
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model())
    theirs = tokenizer.apply_chat_template(MESSAGES, chat_template=template, return_assistant_tokens_mask=True)
    ids, steps = theirs["input_ids"][:-1], target.steps["text"]  # without the line end after the last turn
    assert [*target.tokens, steps.choices[-1, 0]] == ids and steps.choices[:, 0].tolist() == [
        ids[at + 1] for at in steps.positions
    ]
    # The template also marks the line end after each turn, which a policy never writes.
    marked = [at for at in np.flatnonzero(theirs["assistant_masks"]) if theirs["input_ids"][at - 1] != ids[-1]]
    assert (steps.positions + 1).tolist() == marked


@pytest.mark.parametrize(
    ("messages", "override", "message"),
    [
        (MESSAGES[:2], "algorithm.name=sft", "row 1: the messages hold no turn of the assistant's"),
        ([*MESSAGES[:5], {"role": "User", "content": "a"}, MESSAGES[6]], "algorithm.name=sft", "role of message 6"),
        (MESSAGES, "algorithm.name=grpo", "end with the assistant's reply. algorithm.name=sft trains on that"),
    ],
)
def test_a_conversation_that_cannot_be_trained_is_refused(configure_chat, messages, override, message):
    with pytest.raises(InputError, match=message):
        make_plan(configure_chat({"messages": messages, "answer": "3"}, override))


def write_adapter(base, folder, **settings):
    torch.manual_seed(1)
    settings = {
        "r": 3,
        "lora_alpha": 5,
        "target_modules": ["q_proj", "down_proj"],
        "init_lora_weights": False,
    } | settings
    peft.get_peft_model(plain.load(base), peft.LoraConfig(**settings)).save_pretrained(folder)
    return folder


def logprobs(model, segment):
    steps = segment.steps["text"]
    logits = model(torch.tensor(segment.tokens[None]).long()).logits[0, steps.positions]
    return logits.log_softmax(-1).gather(-1, torch.tensor(steps.choices).long()).detach().numpy()


@pytest.mark.parametrize(
    ("options", "override"),
    [
        ({}, "run.seed=1"),
        (
            {"use_rslora": True, "layers_to_transform": [1]},
            "cluster={learner: {zero_stage: 3}, reference: {on_learners: true}}",
        ),
    ],
)
def test_a_job_samples_from_an_adapter_stays_near_it_and_gives_one_for_the_same_base(
    configure, model, tmp_path, options, override
):
    adapter = write_adapter(model(), tmp_path / "adapter", **options)
    config = make_plan(configure(f"model.path={adapter}", override)).config
    assert (config.model.path, config.lora.rank, config.lora.start) == (str(model()), 3, str(adapter))
    job = LocalJob(config)
    for folder in (adapter, tmp_path / "exported"):
        job.sync()
        groups = job.rollout.generate(tiny.requests(2))
        segment = groups[0].trajectories[0].segments[0]
        theirs = peft.PeftModel.from_pretrained(plain.load(model()), folder)
        np.testing.assert_allclose(segment.steps["text"].logprobs, logprobs(theirs, segment), atol=1e-4)
        assert np.abs(logprobs(theirs, segment) - logprobs(plain.load(model()), segment)).max() > 0.01
        divergence = job.train(groups, random_rewards(groups, 0))[0]["reference/divergence"]
        assert (divergence < 1e-7) == (folder == adapter)
        save(job.learner, tmp_path)
        export_model(config, tmp_path, tmp_path / "exported")


def test_an_adapter_that_cannot_go_on_is_refused(configure, model, tmp_path):
    with pytest.raises(InputError, match=r"more than plain LoRA \(use_dora\)"):
        configure(f"model.path={write_adapter(model(), tmp_path / 'dora', use_dora=True)}")
    adapter = write_adapter(model(), tmp_path / "adapter")
    with pytest.raises(InputError, match=r"lora.rank: the adapter in .* has 3"):
        configure(f"model.path={adapter}", "lora.rank=8")
    with pytest.raises(InputError, match=r"lora.start: has rank 3 and alpha"):
        make_plan(configure(f"lora={{start: {adapter}, rank: 3, alpha: 1000}}"))
    with pytest.raises(InputError, match=r"lora.start: .* does not fit the model"):
        make_plan(configure(f"model.path={model(hidden_size=16)}", f"lora.start={adapter}"))

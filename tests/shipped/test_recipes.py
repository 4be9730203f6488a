"""The recipe and the generated files that ship with the project."""

import json
import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file

import rlsys
from rlsys.cluster.placement import Node, check_store, place
from rlsys.cluster.schedule import store_bytes
from rlsys.config.cluster import ROLES
from rlsys.examples import gsm8k
from rlsys.examples.agent import make_data as agent_data
from rlsys.examples.halving import KEPT_LAYERS, write_half
from rlsys.examples.quickstart import make_data
from rlsys.examples.quickstart.rewards import answer_share
from rlsys.training.plan import make_plan
from tests import chats, tiny


def test_the_config_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/make_config_page.py"))
    assert script["PAGE"].read_text() == script["page"](), "run `make docs`"


def test_the_library_example_in_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs/objectives.md").read_text()
    exec(page.rpartition("```python")[2].partition("```")[0], names := {})
    assert names["statistics"].summary()["text/steps"] == 5 and names["logits"].grad.any()


def test_the_quickstart_holds_out_its_names_and_cities():
    texts = {split: Path(make_data.__file__).with_name(f"{split}.jsonl").read_text() for split in make_data.ROWS}
    assert texts == {split: make_data.data_file(split) for split in texts}
    words = {row["answer"] for row in map(json.loads, texts["eval"].splitlines()) if not row["answer"].isdigit()}
    assert len(words) > 20 and not any(word in texts["train"] for word in words)


def test_the_agents_data_holds_out_its_facts():
    texts = {split: Path(agent_data.__file__).with_name(f"{split}.jsonl").read_text() for split in agent_data.ROWS}
    assert texts == {split: agent_data.data_file(split) for split in texts}
    words = {row["answer"] for row in map(json.loads, texts["eval"].splitlines()) if not row["answer"].isdigit()}
    assert len(words) > 15 and not any(word in texts["train"] for word in words)


@pytest.mark.parametrize("withhold", [False, True])
def test_the_shipped_agent_searches_and_answers(chat_model, monkeypatch, withhold):
    config = rlsys.load_config(
        "agent", [f"model.path={chat_model()}", "rollout.max_new_tokens=30", f"env.args.withhold={withhold}"]
    )
    row = json.loads(Path(config.data.train).read_text().partition("\n")[0])
    name = row["prompt"].split()[2]
    scripts = [f"search({name})<eos>", f"{row['answer']}<eos>"], ["search(Nobody)<eos>"] * 3
    played = chats.Played(config, monkeypatch, *scripts)
    found = played.group.trajectories[0].turns[1]["content"]
    assert played.rewards() == [1, 0] and (found == "None." if withhold else row["answer"] in found)


def test_the_student_is_half_of_its_teacher_and_is_asked_as_that_was(model, tmp_path):
    teacher = model(num_hidden_layers=30)
    write_half(teacher, tmp_path / "half")
    whole, half = (load_file(folder / "model.safetensors") for folder in (teacher, tmp_path / "half"))
    name = "model.layers.{}.mlp.up_proj.weight".format
    assert len(KEPT_LAYERS) == 15 and name(15) not in half
    assert all(half[name(new)].equal(whole[name(old)]) for new, old in enumerate(KEPT_LAYERS))
    given = [f"model.path={tmp_path / 'half'}", f"algorithm.reference.model={teacher}", "data.train=unused"]
    assert rlsys.load_config("distill", given).data.system_prompt == rlsys.load_config("quickstart").data.system_prompt


def test_the_quickstarts_partial_credit():
    replies = [[{"role": "assistant", "content": text}] for text in (" 37", "He is 37", "137", "")]
    assert answer_share(replies, ["37"] * 4) == [1, 0.25, 0, 0]


@pytest.mark.parametrize(("name", "nodes", "cards"), [("1-gpu", 1, 1), ("8-gpus", 1, 8), ("4-nodes", 4, 8)])
def test_each_gpu_recipe_is_valid_and_fills_its_cards(name, nodes, cards, model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [gsm8k.row("a b?", "c\n#### 1,200")])
    here = [f"model.path={model(max_position_embeddings=2048)}", f"data={{train: {rows}, eval: {rows}}}"]
    plan = make_plan(rlsys.load_config(Path(__file__).parents[2] / f"configs/gsm8k-{name}.yaml", here))
    cluster = [Node(4, store_bytes=5e9), *[Node(64, cards, store_bytes=230e9)] * nodes]  # with a small head
    placements = place(plan.config, ROLES, cluster)
    assert sum(placement.workers * placement.gpus for placement in placements.values()) == nodes * cards
    check_store(store_bytes(plan.config, 15 * 10**9, gpus=True), placements, cluster)  # the largest recipe's model
    assert plan.train[0].columns == {"answer": "1200"}


def test_the_gsm8k_reward_reads_the_last_box():
    right = [r"\boxed{3} no: \boxed{\$1,200.00}", r"\boxed{1{,}200 \text{ eggs}}"]
    wrong = ["1200", r"\boxed{1200 or 12}", r"\boxed{-1200}", r"\boxed{1200} \boxed{}"]
    assert gsm8k.boxed_number([[{"content": text}] for text in right + wrong], ["1200"] * 6) == [1, 1, 0, 0, 0, 0]

"""The names, layouts and types of a model's files, against the files themselves and `from_pretrained`."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlsys import InputError
from rlsys.learner import export
from rlsys.model.hollow import HollowPolicy, unrounded_weights
from rlsys.model.loading import read_policy
from rlsys.model.precision import TYPES
from rlsys.model.stored import StoredLayout, first_names
from rlsys.rewards.model import RewardModel
from rlsys.utils.model_files import read_tensors
from tests import tiny
from tests.local import LocalJob, random_rewards, whole_state


def store_in_bf16(folder, *, but):
    """Rewrites a float32 model. Tensors whose names end with one of `but` stay float32."""
    file = folder / "model.safetensors"
    tensors = {name: t.clone() if name.endswith(but) else t.bfloat16() for name, t in load_file(file).items()}
    save_file(tensors, file)
    return folder


@pytest.mark.parametrize(
    ("architecture", "untrained"),
    [("glm4_moe", "e_score_correction_bias"), ("qwen3_5", ".visual."), ("qwen3_5_moe", ".visual."), ("hrm_text", None)],
)
def test_parameters_sent_one_by_one_and_untrained_tensors_make_up_the_files(
    configure, tmp_path, architecture, untrained
):
    folder = tiny.write_converted_model(tmp_path / "model", architecture)
    config = configure(f"model.path={folder}", "model.kind=text")
    layout, model = StoredLayout(config), read_policy(config, torch.float32).model
    buckets = [{name: 2 * parameter.detach()} for name, parameter in model.named_parameters()]
    sent = [named for tensors in layout.as_stored(buckets) for named in tensors.items()]
    sent += read_tensors(layout.untrained_tensors(first_names(model)))
    files = load_file(folder / "model.safetensors")
    assert sorted(name for name, _ in sent) == sorted(files)
    expected = {name: tensor if untrained and untrained in name else 2 * tensor for name, tensor in files.items()}
    torch.testing.assert_close(dict(sent), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, *tiny.SEPARATE, *tiny.CONVERTED])
def test_a_hollow_policy_holds_no_weights_and_reads_those_of_transformers(configure, model, architecture, dtype):
    hollow = HollowPolicy(configure(f"model.path={model(architecture)}", "model.kind=text"), dtype)
    stock = transformers.AutoModelForCausalLM.from_pretrained(model(architecture), dtype=dtype)
    assert max(parameter.untyped_storage().nbytes() for parameter in hollow.names) <= 4
    read = {hollow.names[parameter]: value.to(dtype) for parameter, value in hollow.stored_values(hollow.names)}
    torch.testing.assert_close(read, {name: own.to(dtype) for name, own in stock.named_parameters()}, rtol=0, atol=0)
    torch.testing.assert_close(dict(hollow.policy.model.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)


def test_a_hollow_policy_goes_by_the_files_where_they_depart_from_the_config(configure, model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "model")
    config = configure(f"model.path={folder}")
    tensors = load_file(model() / "model.safetensors")
    for factor in (1, 2):
        save_file(
            tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}, folder / "model.safetensors"
        )
        hollow = HollowPolicy(config, torch.float32)
        read = {hollow.names[parameter]: value for parameter, value in hollow.stored_values(hollow.names)}
        stock = dict(transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters())
        assert ("lm_head.weight" in read) == (factor == 2)
        torch.testing.assert_close(read, stock, rtol=0, atol=0)
    save_file(tensors | {"model.norm.weight": torch.ones(7)}, folder / "model.safetensors")
    hollow = HollowPolicy(config, torch.float32)
    with pytest.raises(InputError, match=r"holds model.norm.weight as \[7\], and by its config that is \[32\]"):
        list(hollow.stored_values(hollow.names))
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks 1 of the model's weights, such as model.norm.weight"):
        HollowPolicy(config, torch.float32)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral", "glm4_moe", "qwen3_5_moe", "hrm_text"])
def test_an_export_in_shards_is_what_transformers_writes(
    configure, model, tmp_path, monkeypatch, architecture, precision
):
    monkeypatch.setattr(export, "SHARD_BYTES", 20_000)
    config = configure(f"model.path={model(architecture)}", "model.kind=text")
    export.export_model(config, None, tmp_path / "ours", precision=precision)
    stock = transformers.AutoModelForCausalLM.from_pretrained(model(architecture), dtype=TYPES[precision])
    stock.save_pretrained(tmp_path / "theirs")
    shards = list((tmp_path / "ours").glob("model-*.safetensors"))
    ours = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    assert len(shards) > 1
    torch.testing.assert_close(ours, load_file(tmp_path / "theirs/model.safetensors"), rtol=0, atol=0)
    settings = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("ours", "theirs")]
    assert settings[0] == settings[1]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours").dtype == TYPES[precision]


def test_an_adapter_is_named_after_the_layers_in_the_files(configure, tmp_path):
    folder = tiny.write_converted_model(tmp_path / "model", "qwen3_5")
    config = configure(f"model.path={folder}", "model.kind=text", "lora.rank=2")
    read_policy(config, torch.float32).adapters.save(tmp_path / "adapter")
    names = [
        name.removeprefix("base_model.model.") for name in load_file(tmp_path / "adapter/adapter_model.safetensors")
    ]
    layers = {name.partition(".lora_")[0] + ".weight" for name in map(StoredLayout(config).stored_name, names)}
    assert len(layers) == len(names) / 2 > 0 and layers <= load_file(folder / "model.safetensors").keys()


def test_a_trained_weight_under_an_unknown_name_is_not_taken_for_untrained(configure, model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "model")
    tensors = load_file(model() / "model.safetensors")
    tensors["model.last_norm.weight"] = tensors.pop("model.norm.weight")
    save_file(tensors, folder / "model.safetensors")
    trained = first_names(read_policy(configure(), torch.float32).model)
    with pytest.raises(InputError, match=r"is known to hold model\.norm\.weight"):
        StoredLayout(configure(f"model.path={folder}")).untrained_tensors(trained)


@pytest.mark.parametrize(
    ("in_float32", "read"),
    [
        ((), []),
        (("model.norm.weight",), ["model.model.norm.weight"]),
        (("experts.2.up_proj.weight",), ["model.model.layers.1.mlp.experts.gate_up_proj"]),
    ],
)
def test_only_the_parameters_stored_in_float32_are_read_in_float32(configure, tmp_path, in_float32, read):
    folder = tiny.write_converted_model(tmp_path / "model", "glm4_moe")
    store_in_bf16(folder, but=("e_score_correction_bias", *in_float32))
    config = configure(f"model.path={folder}")
    found = dict(unrounded_weights(config))
    whole = dict(read_policy(config, torch.float32).named_parameters())
    torch.testing.assert_close(found, {name: whole[name] for name in read}, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("architecture", ["glm4_moe", "ernie4_5_moe"])  # transformers keeps parts of both in float32
def test_a_mixed_checkpoint_trains_in_bf16_from_its_stored_values(configure, tmp_path, architecture, stage):
    folder = tiny.write_converted_model(tmp_path / "model", architecture)
    store_in_bf16(folder, but=("e_score_correction_bias", "embed_tokens.weight", "gate.weight"))
    job = LocalJob(configure(f"model.path={folder}", "model.precision=bf16", f"cluster.learner.zero_stage={stage}"))
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert job.learner.engine.dtype == job.rollout.engine.policy.model.dtype == torch.bfloat16
    for name, parameter in stock.named_parameters():
        assert torch.equal(whole_state(job.learner.engine, f"policy.model.{name}", "weights"), parameter), name
    torch.testing.assert_close(
        dict(job.learner.policy.model.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0
    )
    for batch in range(2):
        job.sync()
        groups = job.rollout.generate(tiny.requests(2, batch))
        metrics, _ = job.train(groups, random_rewards(groups, batch))
        assert metrics["grad_norm"] > 0 and metrics["policy/logprob_gap"] < 0.05


def test_a_reward_model_on_a_gpu_takes_the_type_of_most_of_its_weights(model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "reward")
    family = transformers.AutoModelForSequenceClassification
    family.from_pretrained(model(), num_labels=1).save_pretrained(folder)
    store_in_bf16(folder, but=("embed_tokens.weight",))
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"dtype": None}))
    assert family.from_pretrained(folder, dtype="auto").dtype == torch.float32
    assert RewardModel(str(folder), "rewards[0].model", {}).gpu_dtype() == torch.bfloat16

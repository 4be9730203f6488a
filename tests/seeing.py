"""Tiny vision-language models with their real processors, and rows with images."""

import io

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models

from rlsys.kinds.vision_language.processor import _without_video
from tests import tiny

_TEXT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_TEXT |= {"intermediate_size": 48, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_QWEN = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_IDEFICS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "\n"]
_IDEFICS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_GEMMA = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
_GEMMA_4 = _GEMMA | {
    "boa_token": "<|audio>",
    "audio_token": "<|audio|>",
    "eoa_token": "<audio|>",
    "video_token": "<|video|>",
}


def write_model(folder, architecture, head=16):
    by_role = {"gemma3": _GEMMA, "gemma4": _GEMMA_4, "gemma4_small": _GEMMA_4}.get(architecture, {})
    marks = list(by_role.values()) or (_IDEFICS if architecture in ("idefics3", "smolvlm") else _QWEN)
    ids = {token: index for index, token in enumerate([*tiny.TOKENS, *marks])}
    core = Tokenizer(models.BPE(ids, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    named = {"extra_special_tokens": by_role} if by_role else {}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special, **named)
    tokenizer.add_tokens(marks, special_tokens=True)
    text = _TEXT | {"vocab_size": len(ids), "hidden_size": 2 * head}
    if architecture in ("idefics3", "smolvlm"):
        family = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[architecture]
        parts = {"text_config": text | {"model_type": "llama"}, "vision_config": _SIGLIP, "pad_token_id": 1}
        config, mark = (
            getattr(transformers, f"{family}Config")(**parts, image_token_id=ids["<image>"], scale_factor=2),
            "<image>",
        )
        images = getattr(transformers, f"{family}ImageProcessorPil")(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        )
        processor, options = getattr(transformers, f"{family}Processor"), {"image_seq_len": 4}
    elif architecture == "gemma3":
        tokens = {f"{name}_index": ids[token] for name, token in _GEMMA.items()}
        parts = {
            "text_config": text | _WINDOWED | {"head_dim": head},
            "vision_config": _SIGLIP,
            "mm_tokens_per_image": 4,
        }
        config, mark = transformers.Gemma3Config(**parts, **tokens), "<start_of_image>"
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        processor, options = transformers.Gemma3Processor, {"image_seq_length": 4}
    elif architecture.startswith("gemma4"):
        # The large models see an image both ways in their windows. The small ones embed each token for each layer.
        text |= _WINDOWED | {"head_dim": head, "global_head_dim": head, "pad_token_id": 2, "sliding_window": 80}
        text |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": len(ids)}
        if architecture == "gemma4":
            text |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8, "patch_size": 2}
        vision |= {
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "pooling_kernel_size": 2,
            "position_embedding_size": 80,
        }
        tokens = {f"{name}_id": ids[by_role[name]] for name in ("image_token", "video_token", "audio_token")}
        config, mark = (
            transformers.Gemma4Config(text_config=text, vision_config=vision, **tokens),
            by_role["image_token"],
        )
        images = transformers.Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
        processor, options = (
            transformers.Gemma4Processor,
            {"feature_extractor": transformers.Gemma4AudioFeatureExtractor()},
        )
    else:
        names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
        text |= {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 20.0,
                "mrope_section": [n * head // 16 for n in (2, 3, 3)],
            }
        }
        vision = {"depth": 1, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2}
        if architecture == "qwen2_vl":
            vision, processor = vision | {"embed_dim": 16, "hidden_size": 2 * head}, transformers.Qwen2VLProcessor
        else:
            vision |= {
                "hidden_size": 16,
                "intermediate_size": 16,
                "out_hidden_size": 2 * head,
                "deepstack_visual_indexes": [0],
            }
            text, processor = text | {"head_dim": head}, transformers.Qwen3VLProcessor
            text["rope_parameters"]["mrope_interleaved"] = True  # as in its makers' files; only vLLM reads it
        if architecture == "qwen3_5":
            del vision["deepstack_visual_indexes"]
            text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
            text |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
            text["rope_parameters"]["partial_rotary_factor"] = 1.0
        tokens = {name: ids[token] for name, token in zip(names, _QWEN, strict=True)}
        config = transformers.AutoConfig.for_model(architecture, text_config=text, vision_config=vision, **tokens)
        images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 800})
        mark, options = "".join(_QWEN[:3]), {}
    template = (
        "{{ bos_token }}{% for m in messages %}{% for part in m.content %}"
        f"{{{{ '{mark}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}:{% endfor %}{% if add_generation_prompt %}?{% endif %}"
    )
    options |= {"image_processor": images, "tokenizer": tokenizer, "chat_template": template}
    _without_video(processor)(**options).save_pretrained(folder)
    if videos := {"smolvlm": "SmolVLM", "qwen2_vl": "Qwen2VL", "qwen3_vl": "Qwen3VL"}.get(
        architecture
    ):  # vLLM loads it, unused
        (folder / "video_preprocessor_config.json").write_text(f'{{"video_processor_type": "{videos}VideoProcessor"}}')
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in (p for p in model.parameters() if p.dim() == 2 and not p.any()):
        torch.nn.init.normal_(weight, std=0.2)  # Gemma's projection starts at zero
    model.save_pretrained(folder)
    return folder


def png(seed, width=24, height=16):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def write_rows(folder):
    """One image; none; two of other sizes; the first one again under another question; another under the first."""
    for seed, size in enumerate([(24, 16), (16, 32), (8, 8), (24, 16)]):
        (folder / f"{seed}.png").write_bytes(png(seed, *size))
    asked = [("<image>ab", [0]), ("cd e", []), ("a<image>b<image>c", [1, 2]), ("<image>ef", [0]), ("<image>ab", [3])]
    rows = [
        {"prompt": [{"role": "user", "content": text}], "images": [f"{n}.png" for n in shown], "answer": "e"}
        for text, shown in asked
    ]
    return tiny.write_rows(folder / "rows.jsonl", [row | {"completion": "e f"} for row in rows])


def plain_inputs(processor, prompt, folder):
    """The model's own inputs for a row of `write_rows`."""
    first, *rest = prompt.content[0]["content"].split("<image>")
    parts = [{"type": "text", "text": first}]
    parts += [part for text in rest for part in ({"type": "image"}, {"type": "text", "text": text})]
    messages = [{"role": "user", "content": [part for part in parts if part.get("text") != ""]}]
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
    )
    images = [Image.open(folder / name) for name in prompt.columns["images"]]
    return dict(
        processor(
            text=[text],
            images=[images] if images else None,
            add_special_tokens=not text.startswith(processor.tokenizer.bos_token),
            return_tensors="pt",
        )
    )


def plain_logprobs(model, inputs, chosen):
    """Of every class, [steps, classes], by the whole model's forward pass on the prompt and `chosen`."""
    more = torch.tensor([chosen[:-1]]).long()
    given = inputs | {"input_ids": torch.cat([inputs["input_ids"], more], 1), "attention_mask": None}
    given |= {key: torch.cat([inputs[key], 0 * more], 1) for key in inputs if key.endswith("type_ids")}
    return model(**given, use_cache=False).logits[0, -len(chosen) :].double().log_softmax(-1)


def load(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return model.eval(), _without_video(transformers.PROCESSOR_MAPPING[type(model.config)]).from_pretrained(folder)

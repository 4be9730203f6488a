"""Tiny chat models that read any text byte by byte, with small templates in the syntax of each family."""

from dataclasses import dataclass, replace

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from rlsys.rewards.worker import RewardWorker
from rlsys.rollout.engines.torch.generation import Generation
from rlsys.training.plan import make_plan
from tests import games

BOS, EOS = "<bos>", "<eos>"


@dataclass(frozen=True)
class Family:
    template: str
    special: tuple[str, ...]
    ordinary: tuple[str, ...] = ()  # added tokens that `skip_special_tokens` keeps


def _template(tools, user, assistant, call, result, cue):
    """Each argument is Jinja for one part. `call` sees the function as `f`."""
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    return (
        "{% if tools %}" + tools + "{% endif %}{% for m in messages %}"
        "{% if m.role == 'assistant' %}" + assistant.replace("CALLS", calls, 1) + "{% elif m.role == 'tool' %}" + result
    ) + ("{% else %}" + user + "{% endif %}{% endfor %}{% if add_generation_prompt %}" + cue + "{% endif %}")


def _each_argument(text):
    value = "{{ v if v is string else v | tojson }}"
    return "{% for k, v in f.arguments | items %}" + text.replace("VALUE", value) + "{% endfor %}"


def _chatml(call, cue=""):
    # Like real ones, it tells a missing key from a null.
    thought = "{% if m.reasoning_content is defined %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    return _template(
        "<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n",
        "<|im_start|>{{ m.role }}{{ ' ' ~ m.name if m.name is defined }}\n{{ m.content }}<|im_end|>\n",
        "<|im_start|>assistant\n" + thought + "{{ m.content }}CALLS<|im_end|>\n",
        call,
        "<|im_start|>user\n<tool_response>{{ m.content }}</tool_response><|im_end|>\n",
        "<|im_start|>assistant\n" + cue,
    )


_CHATML = ("<|im_start|>", "<|im_end|>", "<answer>", "</answer>")
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_JSON_CALL = '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>'
_XML_CALL = "<tool_call>\n<function={{ f.name }}>\n" + _each_argument("<parameter={{ k }}>\nVALUE\n</parameter>\n")
_XML_CALL += "</function>\n</tool_call>"
_GEMMA_VALUE = """{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v | tojson }}"""
_MISTRAL_RESULT = (
    "{{ raise_exception('an id has nine characters') if m.tool_call_id | length != 9 }}"
    "[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
)


def _mistral(calls):
    user = "[INST]{{ m.content }}[/INST]"
    template = _template("[TOOLS]{{ tools | tojson }}", user, "{{ m.content }}CALLS<eos>", calls, _MISTRAL_RESULT, "")
    return Family(
        template, ("[TOOLS]", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]")
    )


FAMILIES = {
    "qwen3": Family(_chatml(_JSON_CALL), _CHATML, _TAGS),
    "qwen3-coder": Family(_chatml(_XML_CALL), _CHATML, _TAGS),
    "qwen3.5": Family(_chatml(_XML_CALL, cue="<think>\n"), _CHATML, _TAGS),
    "glm": Family(
        _template(
            "<|system|>{{ tools | tojson }}",
            "<|user|>{{ m.content }}",
            "<|assistant|>{{ m.content }}CALLS",
            "<tool_call>{{ f.name }}"
            + _each_argument("<arg_key>{{ k }}</arg_key><arg_value>VALUE</arg_value>")
            + "</tool_call>",
            "<|observation|><tool_response>{{ m.content }}</tool_response>",
            "<|assistant|>",
        ),
        ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
        (*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "gpt-oss": Family(
        _template(
            "<|start|>developer<|message|>{{ tools | tojson }}<|end|>",
            "<|start|>user<|message|>{{ m.content }}<|end|>",
            "{% if m.tool_calls %}CALLS{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
            "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}",
            "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
            "{{ f.arguments | tojson }}<|call|>",
            "<|start|>functions.{{ loop.previtem.tool_calls[0].function.name }}<|message|>{{ m.content }}<|end|>",
            "<|start|>assistant",
        ),
        ("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|return|>", "<|call|>"),
    ),
    "gemma4": Family(
        _template(
            "<|turn>system\n{{ tools | tojson }}<turn|>\n",
            "<|turn>user\n{{ m.content }}<turn|>\n",
            "{{ '<|turn>model\\n' if loop.previtem.role != 'tool' }}{{ m.content }}CALLS"
            "{{ '<|tool_response>' if m.tool_calls else '<turn|>\\n' }}",
            "<|tool_call>call:{{ f.name }}{{ '{' }}"
            + _each_argument("{{ k }}:" + _GEMMA_VALUE + "{{ ',' if not loop.last }}")
            + "}<tool_call|>",
            "response:{{ m.name }}={{ m.content }}<tool_response|>",
            "{{ '<|turn>model\\n' if messages[-1].role != 'tool' }}",
        ),
        (
            "<|turn>",
            "<turn|>",
            "<|tool_call>",
            "<tool_call|>",
            "<|tool_response>",
            "<tool_response|>",
            '<|"|>',
            "<|channel>",
            "<channel|>",
        ),
    ),
    "llama3": Family(
        _template(
            "<|head|>system\n{{ tools | tojson }}<|eot_id|>",
            "<|head|>{{ m.role }}\n{{ m.content }}<|eot_id|>",
            "{{ raise_exception('one call a turn') if 'tool_calls' in m and m.tool_calls | length != 1 }}"
            "<|head|>assistant\n{{ m.content }}CALLS<|eot_id|>",
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
            "<|head|>ipython\n{{ m.content }}<|eot_id|>",
            "<|head|>assistant\n",
        ),
        ("<|head|>", "<|eot_id|>", "<|python_tag|>"),
    ),
    "mistral": _mistral("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "mistral-v3": _mistral("[TOOL_CALLS][{{ f | tojson }}]"),
}


def write_tokenizer(folder, family):
    """Its only declared end token is EOS, as a base model's is."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([BOS, EOS, *family.special])
    inner.add_tokens([AddedToken(token, normalized=False) for token in family.ordinary])
    # Jinja would drop a line end that follows a block.
    template = family.template.replace("%}\n", "%}{{ '\\n' }}") if family in FAMILIES.values() else family.template
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token=BOS, eos_token=EOS, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_model(folder, family="qwen3", **changes):
    tokenizer = write_tokenizer(folder, replace(FAMILIES[family], **changes) if isinstance(family, str) else family)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **shape, **ends)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def watch_encoded_lengths(monkeypatch):
    """Returns a list that gains the length of each text that is tokenised from now on."""
    lengths, encode = [], transformers.PreTrainedTokenizerFast.encode

    def watched(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "encode", watched)
    return lengths


_STEP = Generation.step


class Played:
    """One group of the first prompt from the real engine, whose sampler is made to choose the tokens of `scripts`.

    Each member has a text for each of its turns, and goes on with dots after it, until something ends the turn.
    """

    def __init__(self, config, monkeypatch, *scripts, isolated=False):
        plan = make_plan(config)
        rollout = replace(plan.config.rollout, group_size=len(scripts))  # a plan would refuse a group of one
        self.plan = replace(plan, config=replace(plan.config, rollout=rollout))
        self.prompt = self.plan.train[0]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
        self._scripts = [[script] if isinstance(script, str) else script for script in scripts]
        monkeypatch.setattr(
            Generation,
            "step",
            lambda generation, drawn, version: _STEP(generation, self._script(generation, drawn), version),
        )
        (self.group,) = games.play(self.plan.config, [self.prompt.request(0, with_row=True)], isolated=isolated)

    def texts(self):
        """Each member's whole sequence, with special tokens."""
        return [self.tokenizer.decode(ids) for ids in self.ids()]

    def ids(self):
        return [[*made.segments[0].tokens.tolist(), made.ids()[-1]] for made in self.group.trajectories]

    def rewards(self, index=0):
        return self.scores(index).values

    def scores(self, index=0):
        worker = RewardWorker(self.plan.config, role=self.plan.config.rewards[index].role)
        return worker.score(index, [(self.prompt, self.group)], 0)[0]

    def _script(self, generation, drawn):
        turn, proposals = generation.turn, {}
        for row, proposal in drawn.items():
            text = self._scripts[turn.member][turn.number] if turn else self._scripts[row][0]
            rest = self.tokenizer.encode(text)[len(generation.candidates[row].added) :]
            proposals[row] = replace(proposal, choices=(rest or self.tokenizer.encode("."))[:1])
        return proposals

"""Tiny models whose templates write each family's markup, and one that recites a given reply."""

import json
from typing import NamedTuple

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from tiny_models import BOS, EOS, byte_tokenizer, save_tiny_model

VOCAB_SIZE = 272
WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 24},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "unit": {"enum": ["C", "F"]},
        },
        "required": ["city", "days"],
    },
}
TOOLS = [{"type": "function", "function": f} for f in (WEATHER, {"name": "weather_alerts"})]
OSLO = {"city": "Oslo", "days": 2}
ARGUMENTS = json.dumps(OSLO)


class Family(NamedTuple):
    call: str
    """Jinja that writes `call`."""
    reply: str
    """Reasoning, where the family has it, and then a call with OSLO."""
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    """Tokens of their own that are not special, as Qwen's tags are."""
    signs: str = ""
    ending: str = "[assistant]"

    @property
    def template(self):
        return (
            f"{{# {self.signs} #}}{{% if tools %}}[tools]{{{{ tools | tojson }}}}{{% endif %}}"
            "{% if reasoning_effort %}[effort {{ reasoning_effort }}]{% endif %}"
            "{% for message in messages %}"
            "[{{ message.role }}{{ ' ' + message.name if message.name }}]"
            "{{ message.tool_call_id }}{{ message.reasoning_content }}{{ message.content }}"
            f"{{% for call in message.tool_calls or [] %}}{self.call}{{% endfor %}}"
            f"{{{{ eos_token }}}}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{self.ending}{{% endif %}}"
        )


_NAME, _JSON = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
_QWEN_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_SWITCH = "[assistant]{% if enable_thinking is false %}<think></think>{% endif %}"
_HERMES = Family(
    f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_JSON}}}\n</tool_call>',
    f'<think>\nHm.\n</think>\n\n<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n'
    "</tool_call>",
    ending=_SWITCH,
)
FAMILIES = {
    "qwen": _HERMES._replace(added=_QWEN_TAGS),
    "hermes": _HERMES,
    "qwen_xml": Family(
        f"<tool_call>\n<function={_NAME}>\n"
        "{% for key, value in call.function.arguments.items() %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "Hm.\n</think>\n\n<tool_call>\n<function=weather>\n"
        '<parameter=city>\n"Oslo"\n</parameter>\n<parameter=days>\n2\n</parameter>\n'
        "</function>\n</tool_call>",
        added=_QWEN_TAGS,
        ending="[assistant]<think>{{ '\\n' }}",
    ),
    "llama3": Family(
        f'{{"name": "{_NAME}", "parameters": {_JSON}}}',
        f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}',
        special=("<|python_tag|>",),
        signs="<|start_header_id|> ipython",
    ),
    "mistral_list": Family(
        f'[TOOL_CALLS][{{"name": "{_NAME}", "arguments": {_JSON}, "id": "{{{{ call.id }}}}"}}]',
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {ARGUMENTS}}}]',
        special=("[TOOL_CALLS]",),
    ),
    "mistral_ids": Family(
        f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ call.id }}}}[ARGS]{_JSON}",
        f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}",
        special=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"),
        signs="[THINK]",
    ),
    "harmony": Family(
        f" to=functions.{_NAME}<|channel|>commentary json<|message|>{_JSON}<|call|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        special=tuple(
            f"<|{name}|>" for name in ["start", "channel", "constrain", "message", "end", "call"]
        ),
    ),
}


def family_tokenizer(name):
    family, tokenizer = FAMILIES[name], byte_tokenizer()
    tokenizer.add_tokens(list(family.special), special_tokens=True)
    tokenizer.add_tokens(list(family.added))
    tokenizer.chat_template = family.template
    return tokenizer


def save_agent_model(folder, name):
    """Its weights are random, so only a grammar makes it call."""
    save_tiny_model(folder, tokenizer=False, vocab_size=VOCAB_SIZE)
    family_tokenizer(name).save_pretrained(folder)
    return folder


def save_reciting_model(folder, tokenizer, prompt_tokens, reply):
    """After any prompt of that length it says `reply`: its next token depends on the position."""
    script = [EOS] * (prompt_tokens - 1) + tokenizer.encode(reply, add_special_tokens=False)
    sizes = {"n_embd": VOCAB_SIZE, "n_layer": 1, "n_head": 1, "n_inner": 8, "n_positions": 1024}
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **ids, tie_word_embeddings=False))
    weights = {name: torch.zeros_like(weight) for name, weight in model.state_dict().items()}
    one_hot = torch.eye(VOCAB_SIZE)
    weights["transformer.wpe.weight"] = one_hot[script + [EOS] * (1024 - len(script))]
    weights |= {"transformer.ln_f.weight": torch.ones(VOCAB_SIZE), "lm_head.weight": 2 * one_hot}
    model.load_state_dict(weights)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder

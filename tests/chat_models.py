"""Tiny random models with the markers of several families, and such templates."""

import json

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import tiny

HARMONY = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}
{%- for tool in tools or [] %} {{ tool.function.name }}{% endfor %}<|end|>
{%- for m in messages %}
{%- if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
{%- else %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
{%- endif %}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function -%}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
{{- f.arguments | tojson }}<|call|>
{%- else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}
{{- '<|end|>' if add_generation_prompt else '<|return|>' }}
{%- endif %}{% endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

GEMMA4 = """\
{%- for tool in tools or [] %}<|tool><|"|>{{ tool.function.name }}<|"|><tool|>{% endfor %}
{%- for m in messages if m.role != 'tool' %}<|turn>{{ m.role + '\\n' }}
{%- for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}{}<tool_call|>{% endfor %}
{%- for c in m.tool_calls or [] %}{% for r in messages if r.tool_call_id == c.id -%}
<|tool_response>{{ c.function.name }}:{{ r.content }}<tool_response|>{% endfor %}{% endfor %}
{%- if m.content or not m.tool_calls %}{{ m.content }}<turn|>{% endif %}{% endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>{{ 'model\\n' }}
{%- if not enable_thinking %}{{ '<|channel>thought\\n' }}<channel|>{% endif %}{% endif %}"""

PHI4 = """\
{%- for m in messages %}<|{{ m.role }}|>{{ m.content }}
{%- if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"""

QWEN3_5 = """\
{%- for tool in tools or [] %}<tool_call><function={{ tool.function.name }}><parameter={% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant: <think>
{%- if enable_thinking is false %}</think>{% endif %}{% endif %}"""

_CHATS = {
    "qwen3_5": (
        "qwen3_5",
        QWEN3_5,
        "<|im_end|> <|im_start|> <think> </think> <tool_call> </tool_call>",
    ),
    "harmony": (
        "gpt_oss",
        HARMONY,
        "<|return|> <|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|>",
    ),
    "gemma4": (
        "gemma4",
        GEMMA4,
        '<turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool> <tool|> '
        "<|tool_response> <tool_response|>",
    ),
    "phi4": (
        "phi3",
        PHI4,
        "<|end|> <|user|> <|assistant|> <|system|> <|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
    ),
}


def save_chat_model(folder, name):
    """A token for each byte and each marker. The config names only the first marker as an end."""
    variant, template, markers = _CHATS[name]
    kind, options = (tiny.OTHERS | tiny.HYBRIDS)[variant]
    tiny.save_random(folder, kind, options | {"max_position_embeddings": 2048})
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: token for token, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(markers.split())
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=markers.split()[0], chat_template=template
    ).save_pretrained(folder)
    for file in (folder / "config.json", folder / "generation_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token_id": len(alphabet)}))
    return tiny.add_mtp(folder) if variant in tiny.HYBRIDS else folder

"""A model whose kernels take next to no time, which leaves the host's work to be measured."""

import itertools
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 1024
_SPECIAL = ["<|start|>", "<|end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "<|start|>assistant\n"
)


def _tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Byte-level BPE over ASCII. Each token is whole characters, as most of a real answer's are."""
    # Byte-level BPE spells them like this.
    space = "Ġ"
    newline = "Ċ"
    letters = string.ascii_lowercase
    alphabet = [space, newline, *string.ascii_letters, *string.digits, *string.punctuation]
    pairs = itertools.chain(
        ((space, letter) for letter in letters),
        ((space + first, second) for first in letters for second in letters),
        itertools.product(letters, repeat=2),
    )
    merges = list(itertools.islice(pairs, VOCABULARY - len(_SPECIAL) - len(alphabet)))
    tokens = [*_SPECIAL, *alphabet, *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_SPECIAL[1], chat_template=_TEMPLATE
    )


def save_model(folder: Path) -> Path:
    """Write a Llama of one layer and width 32, with random bf16 weights and a chat template."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        max_position_embeddings=512,
        initializer_range=0.15,
        bos_token_id=0,
        eos_token_id=1,
    )
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return Path(folder)

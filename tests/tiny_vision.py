"""Tiny random checkpoints that read images, in the published layouts."""

import copy
import json

import torch
import transformers

from tests import tiny

FIRST_MARKER = 300
"""The id that follows those of `tiny.save_tokenizer`."""
VOCAB_SIZE = 323
TEXT = tiny.SHAPE | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 1024}
UNEVEN = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
TOWER = {"hidden_size": 32, "intermediate_size": 54, "initializer_range": 0.15}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}


def template(marker):
    """`marker` is what it writes for an image."""
    return (
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + marker + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}<|end|>\n{% endfor %}<|start|>assistant\n"
    )


def text_config(table, variant, **changes):
    kind, options = table[variant]
    return TEXT | options | changes | {"model_type": kind}


def idefics3():
    cells = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    return {
        "kind": "idefics3",
        "config": {
            "text_config": text_config(tiny.VARIANTS, "llama", tie_word_embeddings=False),
            "vision_config": SIGLIP | {"image_size": 32},
            "scale_factor": 2,
            "image_token_id": FIRST_MARKER,
            "pad_token_id": 1,
        },
        "markers": ["<image>", "<fake_token_around_image>", "<global-img>", *cells],
        "written": "<image>",
        "processor": UNEVEN
        | {"image_processor_type": "Idefics3ImageProcessor"}
        | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
    }


def qwen3_5(variant):
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.75}
    rope |= {"mrope_section": [4, 3, 2], "mrope_interleaved": True}
    tower = TOWER | {"depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 48}
    return {
        "kind": variant,
        "config": {
            "text_config": text_config(tiny.HYBRIDS, variant, rope_parameters=rope),
            "vision_config": tower | {"num_position_embeddings": 25},
            "image_token_id": FIRST_MARKER,
            "vision_start_token_id": FIRST_MARKER + 1,
            "vision_end_token_id": FIRST_MARKER + 2,
            "video_token_id": FIRST_MARKER + 3,
            "tie_word_embeddings": variant == "qwen3_5",
        },
        "markers": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
        "processor": UNEVEN
        | {"image_processor_type": "Qwen2VLImageProcessor"}
        | {"size": {"shortest_edge": 256, "longest_edge": 10240}}
        | {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2},
    }


def gemma3():
    return {
        "kind": "gemma3",
        "config": {
            "text_config": text_config(tiny.OTHERS, "gemma3"),
            "vision_config": SIGLIP | {"image_size": 48, "vision_use_head": False},
            "mm_tokens_per_image": 36,
            "image_token_index": FIRST_MARKER,
            "boi_token_index": FIRST_MARKER + 1,
            "eoi_token_index": FIRST_MARKER + 2,
        },
        "markers": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "written": "<start_of_image>",
        "processor": UNEVEN
        | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
    }


def gemma4(kind, text, tower):
    return {
        "kind": kind,
        "config": {
            "text_config": text,
            "vision_config": {"patch_size": 2, "initializer_range": 0.15} | tower,
            "image_token_id": FIRST_MARKER,
            "boi_token_id": FIRST_MARKER + 1,
            "eoi_token_id": FIRST_MARKER + 2,
        },
        "markers": ["<|image|>", "<|image>", "<image|>"],
        "written": "<|image|>",
        "processor": {"image_processor_type": "Gemma4ImageProcessor"}
        | {"patch_size": 2, "max_soft_tokens": 70, "pooling_kernel_size": 3},
    }


GEMMA4_TOWER = TOWER | {"num_hidden_layers": 2, "position_embedding_size": 210, "head_dim": 16}
GEMMA4_TOWER |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TWO_WAY = {"use_bidirectional_attention": "vision"}

VARIANTS = {
    "idefics3": idefics3(),
    "qwen3_5": qwen3_5("qwen3_5"),
    "qwen3_5_moe": qwen3_5("qwen3_5_moe"),
    "gemma3": gemma3(),
    "gemma4": gemma4(
        "gemma4",
        text_config(tiny.OTHERS, "gemma4", vocab_size_per_layer_input=VOCAB_SIZE),
        GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4-two-way": gemma4(
        "gemma4",
        text_config(tiny.OTHERS, "gemma4-experts", **TWO_WAY),
        GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4-unified": gemma4(
        "gemma4_unified",
        text_config(tiny.OTHERS, "gemma4-unified", **TWO_WAY),
        {"mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 70},
    ),
}


def save_model(folder, variant, seed=0, dtype=torch.float32):
    described = copy.deepcopy(VARIANTS[variant])
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(described["kind"], **described["config"])
    model = transformers.AutoModelForImageTextToText.from_config(config)
    tiny.unsettle(model)
    for name, parameter in model.named_parameters():
        if name.endswith(("position_embedding_table", "pos_embedding", "projection_weight")):
            parameter.data.normal_(0, 0.3)  # These start as zeros or ones.
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max", "std_scale", "std_bias")):
            buffer.uniform_(0.8, 1.6).mul_(-1 if name.endswith("min") else 1)
    model.to(dtype).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(described["processor"]))

    tiny.save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(described["markers"], special_tokens=True)
    tokenizer.chat_template = template(described["written"])
    tokenizer.save_pretrained(folder)
    return folder

"""Chats with images, as requests for an engine and as inputs for transformers."""

import base64
import functools
import io

import numpy as np
import torch
import transformers
from PIL import Image

from dovetail_engine import SamplingParams
from dovetail_engine.inputs.processor import InputProcessor
from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.text.chat import Chat


def picture(width, height, seed=0):
    """Smooth enough for the resizing filters to differ, and alike nowhere."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 11, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def part(content, **options):
    if isinstance(content, str):
        return {"type": "text", "text": content}
    content.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url} | options}


@functools.cache
def processor_for(folder):
    return InputProcessor.load(Checkpoint(str(folder)), EngineOptions())


def user(*contents):
    return {"role": "user", "content": [*map(part, contents)]}


def chat_request(folder, name, *messages, processor=None, **params):
    params = SamplingParams(**{"ignore_eos": True, "max_tokens": 6, "logprobs": 2} | params)
    processor = processor or processor_for(folder)
    return processor.chat_requests(name, Chat(messages, {}), params, seed=5)[0]


def load_reference(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def _merged_patches(inputs):
    """The inputs of Gemma 4's 12B, whose own processor needs torchvision."""
    cells = []
    places = []
    for patches, positions in zip(inputs.pixel_values, inputs.image_position_ids, strict=True):
        columns, rows = (positions.max(0).values + 1).tolist()
        side = round((patches.shape[1] // 3) ** 0.5)
        image = patches[: rows * columns].view(rows // 3, 3, columns // 3, 3, side, side, 3)
        merged = image.permute(0, 2, 1, 4, 3, 5, 6).flatten(2).flatten(0, 1)
        grid = torch.cartesian_prod(torch.arange(rows // 3), torch.arange(columns // 3)).flip(1)
        padding = 0, 0, 0, len(patches) // 9 - len(merged)
        cells.append(torch.nn.functional.pad(merged, padding))
        places.append(torch.nn.functional.pad(grid, padding, value=-1))
    return {"pixel_values": torch.stack(cells), "image_position_ids": torch.stack(places)}


def reference_logits(model, folder, prompt, output, pictures):
    """transformers' logits for each output token, from its own processing of the pictures."""
    kind = model.config.model_type
    name = {"idefics3": "Idefics3", "gemma3": "Gemma3"}.get(kind)
    name = name or ("Gemma4" if "gemma4" in kind else "Qwen2VL")
    processor = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(folder)
    inputs = processor([pictures] if kind == "idefics3" else pictures, return_tensors="pt")
    if kind == "gemma4_unified":
        inputs = _merged_patches(inputs)
    inputs = {k: v for k, v in inputs.items() if not k.startswith("num_")}
    ids = torch.tensor([[*prompt, *output[:-1]]])
    if kind != "idefics3":
        types = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
        inputs[types] = (ids == model.config.image_token_id).long()
    if kind == "gemma4_unified":
        inputs["attention_mask"] = _masks_of_generate(model, ids, inputs["mm_token_type_ids"])
    with torch.no_grad():
        return model(input_ids=ids, **inputs).logits[0, len(prompt) - 1 :]


def _masks_of_generate(model, ids, types):
    """The 12B's `forward` would open the full layers too, which its `generate` does not."""
    positions = torch.arange(ids.shape[1])
    runs = (1 - types[0]).cumsum(0).where(types[0] == 1, -1 - positions)
    behind = positions[:, None] - positions
    sliding = ((behind >= 0) | (runs[:, None] == runs)) & (
        behind < model.config.text_config.sliding_window
    )
    seen = {"full_attention": behind >= 0, "sliding_attention": sliding}
    return {name: torch.where(mask, 0.0, -torch.inf)[None, None] for name, mask in seen.items()}

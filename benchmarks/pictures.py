"""Files for the benchmarks of images. A tower's time does not depend on what they show."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def photo(width: int, height: int, seed: int) -> bytes:
    """A JPEG with grain, so that it is about as large as a camera's."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(20, 236, (12, 16, 3), np.uint8))
    pixels = np.asarray(shapes.resize((width, height), Image.Resampling.BICUBIC), np.int16)
    grainy = pixels + random.integers(-10, 11, (height, width, 1), np.int16)
    file = io.BytesIO()
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
    return file.getvalue()


def question(*files: bytes, detail: str = "auto") -> dict[str, Any]:
    urls = [f"data:image/jpeg;base64,{base64.b64encode(file).decode()}" for file in files]
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": detail}} for url in urls]
    return {"role": "user", "content": [*parts, {"type": "text", "text": "Describe this."}]}

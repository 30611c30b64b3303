"""The first token of a chat with an image, against transformers, and what it does to a stream.

python -m benchmarks.images
"""

import argparse
import io
import itertools
import json
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import httpx
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.pictures import SMOLVLM, photo, question
from benchmarks.servers import dovetail

DTYPES = "bfloat16", "float32"
SIZE = 640, 480
PHONE_SIZE = 4032, 3024


def _texts(url: str, messages: list[Any], **fields: Any) -> Iterator[str]:
    """The text of each chunk that has any."""
    body = {"messages": messages, "stream": True, "ignore_eos": True, **fields}
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body, timeout=600) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                choices = json.loads(line.removeprefix("data: "))["choices"]
                if choices and (text := choices[0]["delta"].get("content")):
                    yield text


def _turn(url: str, messages: list[Any]) -> tuple[float, str]:
    """The seconds to the first token, and the answer."""
    started = time.perf_counter()
    texts = _texts(url, messages, max_tokens=32)
    first = next(texts)
    return time.perf_counter() - started, first + "".join(texts)


def _longest_pause(url: str, message: dict[str, Any]) -> float:
    """That of a stream which runs for as long as a chat with this message does."""
    letters = {"allowed_token_ids": list(range(1000, 2000))}  # So that each token has text.
    stream = _texts(url, [{"role": "user", "content": "Go on."}], max_tokens=8000, **letters)
    next(stream)
    chat = threading.Thread(target=_turn, args=(url, [message]))
    times = [time.perf_counter()]
    chat.start()
    while chat.is_alive():
        next(stream)
        times.append(time.perf_counter())
    return max(after - before for before, after in itertools.pairwise(times))


class Transformers:
    def __init__(self, model: str, dtype: str) -> None:
        self._processor = AutoProcessor.from_pretrained(model)
        self._model = AutoModelForImageTextToText.from_pretrained(
            model, dtype=getattr(torch, dtype)
        )

    def first_token(self, file: bytes) -> float:
        started = time.perf_counter()
        content = [{"type": "image"}, question()["content"][0]]
        prompt = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        image = Image.open(io.BytesIO(file))
        inputs = self._processor(text=prompt, images=[image], return_tensors="pt")
        self._model.generate(**inputs, max_new_tokens=1)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    peers = {dtype: Transformers(arguments.model, dtype) for dtype in DTYPES}
    files = (photo(*SIZE, seed) for seed in itertools.count())
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    with dovetail(arguments.model) as (url, _):
        for _ in range(1 + arguments.runs):
            file = next(files)
            for dtype, peer in peers.items():
                seconds[f"transformers, {dtype}"].append(peer.first_token(file))
            # A type that the processor lacks can take minutes, so one run of it is enough.
            latest = {dtype: seconds[f"transformers, {dtype}"][-1] for dtype in peers}
            peers = {d: peers[d] for d in peers if latest[d] < 2 * min(latest.values())}
            time.sleep(1)  # torch's threads spin for a while.
            first, answer = _turn(url, chat := [question(file)])
            chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Why?"}]
            seconds["Dovetail"].append(first)
            seconds["Dovetail, second turn"].append(_turn(url, chat)[0])
            seconds["longest pause of a stream"].append(_longest_pause(url, question(next(files))))
            time.sleep(1)
        album = question(*(photo(*PHONE_SIZE, seed) for seed in range(10)), detail="low")
        album_pause = _longest_pause(url, album)

    print("| | first run, s | median of the others | their range |\n|---|---|---|---|")
    medians = {}
    for name, (warm_up, *later) in seconds.items():
        runs = later or [warm_up]
        medians[name] = median = statistics.median(runs)
        print(f"| {name} | {warm_up:.2f} | {median:.2f} | {min(runs):.2f} to {max(runs):.2f} |")
    ours = medians["Dovetail"]
    peer = min(medians[f"transformers, {dtype}"] for dtype in DTYPES)
    print(f"\nThe first token, against transformers' faster type: {peer / ours:.2f}×")
    print(f"The second turn, against the first: {ours / medians['Dovetail, second turn']:.0f}×")
    print(f"The longest pause beside ten phone photos at low detail: {album_pause:.2f} s")


if __name__ == "__main__":
    main()

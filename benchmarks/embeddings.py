"""Embedding texts of mixed length through HTTP, beside sentence-transformers in this process.

They take turns, and the server is started anew for each of its own, so that neither runs beside the
other. sentence-transformers gets all the texts in one call, so it sorts them and pads little.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from openai import OpenAI
from sentence_transformers import SentenceTransformer

from benchmarks.servers import dovetail
from benchmarks.timing import device_name, print_table, spread

_WORDS = "the river town built a new bridge after the flood and people came from far to see it"
_PER_REQUEST = 64
_CLIENTS = 3


def mixed_texts(count: int, longest: int) -> list[str]:
    """Lengths are log-normal about 50 words, from a query's few to a whole passage."""
    draw = random.Random(0)
    lengths = (min(max(round(draw.lognormvariate(3.9, 0.9)), 3), longest) for _ in range(count))
    return [" ".join(draw.choices(_WORDS.split(), k=length)) for length in lengths]


def through_http(model: str, texts: list[str]) -> tuple[float, np.ndarray]:
    with dovetail(model) as server, ThreadPoolExecutor(_CLIENTS) as threads:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="none")

        def embed(start: int) -> list[list[float]]:
            reply = client.embeddings.create(model=model, input=texts[start : start + _PER_REQUEST])
            return [each.embedding for each in reply.data]

        embed(0)
        started = time.perf_counter()
        vectors = [
            v for some in threads.map(embed, range(0, len(texts), _PER_REQUEST)) for v in some
        ]
        return time.perf_counter() - started, np.array(vectors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--texts", type=int, default=1024)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    rows = []
    for model in given.models:
        peer = SentenceTransformer(model, device="cpu")
        texts = mixed_texts(given.texts, peer.max_seq_length - 2)
        ours = []
        theirs = []
        for _ in range(given.runs):
            seconds, vectors = through_http(model, texts)
            ours.append(len(texts) / seconds)
            peer.encode(texts[:_PER_REQUEST])
            started = time.perf_counter()
            expected = peer.encode(texts)
            theirs.append(len(texts) / (time.perf_counter() - started))
        ratio = statistics.median(ours) / statistics.median(theirs)
        error = abs(vectors - expected)
        rows.append([model, spread(ours), spread(theirs), f"{ratio:.2f}×", f"{error.max():.0e}"])
    print(device_name(torch.device("cpu")))
    columns = ["model", "Dovetail", "sentence-transformers", "ratio", "largest difference"]
    print_table("Texts a second", columns, rows)


if __name__ == "__main__":
    main()

"""A large batch job on Ray Data, where each actor holds an engine. It needs ray[data].

python examples/ray_data.py PROMPTS.jsonl OUTPUT_FOLDER --actors 4

Each input row has an `id` and a `prompt`. The seed comes from the id, so a block that Ray runs
again after losing a node gives the same answers.
"""

import argparse
import zlib
from typing import Any

import ray

from dovetail_engine import LLM, SamplingParams


class Answerer:
    def __init__(self, model: str, actors: int, threads: int) -> None:
        # With `max_replicas`, the engines on one machine share its memory.
        self._llm = LLM(model, threads=threads, max_replicas=actors)

    def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
        chats = [[{"role": "user", "content": str(prompt)}] for prompt in rows["prompt"]]
        seeds = [zlib.crc32(str(name).encode()) for name in rows["id"]]
        params = [SamplingParams(temperature=0.8, max_tokens=32, seed=seed) for seed in seeds]
        results = self._llm.chat(chats, params, use_tqdm=False)
        return rows | {
            "answer": [result.outputs[0].text for result in results],
            "seed": seeds,
            "system_fingerprint": [result.system_fingerprint for result in results],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--cpus", type=int, default=1, help="For each actor.")
    parser.add_argument("--gpus", type=float, default=0, help="For each actor.")
    given = parser.parse_args()
    answers = ray.data.read_json(given.prompts, lines=True).map_batches(
        Answerer,
        fn_constructor_args=(given.model, given.actors, given.cpus),
        batch_size=512,  # Several full batches, so that the engine seldom runs short of work.
        compute=ray.data.ActorPoolStrategy(size=given.actors),
        num_cpus=given.cpus,
        num_gpus=given.gpus,
    )
    answers.write_json(given.output)


if __name__ == "__main__":
    main()

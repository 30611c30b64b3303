"""The perplexity of models on a text, beside llama-perplexity's or with an FP8 KV cache."""

import argparse
import math
import re
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.timing import print_table
from dovetail_engine import LLM, SamplingParams
from dovetail_engine.loader.checkpoint import Checkpoint

CONTEXT = 512
DOCS = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))


def ours(model: Path, text: str, chunks: int, kv_cache_dtype: str = "auto") -> list[float]:
    """Logprobs, as llama.cpp has it: each chunk stands alone, and its second half is scored."""
    tokenizer = Checkpoint(str(model)).tokenizer
    tokenizer.backend.encode_special_tokens = True  # Their spellings count as text.
    bos, tokens = (tokenizer.backend.encode(part).ids for part in ("", text.removesuffix("\n")))
    if len(tokens) < chunks * CONTEXT:
        raise SystemExit(f"The text has {len(tokens)} tokens, too few for {chunks} chunks.")
    starts = range(0, chunks * CONTEXT, CONTEXT)
    prompts = [bos + tokens[start + len(bos) : start + CONTEXT] for start in starts]
    llm = LLM(model, max_model_len=CONTEXT + 1, kv_cache_dtype=kv_cache_dtype)
    logprobs = []
    first = CONTEXT // 2 + 1
    for result in llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0)):
        scored = zip(result.prompt_token_ids[first:], result.prompt_logprobs[first:], strict=True)
        logprobs += [scores[token].logprob for token, scores in scored]
    return logprobs


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def theirs(program: Path, model: Path, text: str, chunks: int) -> float:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(text.encode())
        command = [program, "-m", model, "-f", file.name, "-c", CONTEXT, "--chunks", chunks]
        command += ["-t", torch.get_num_threads(), "--offline"]
        done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)):
        raise SystemExit(f"{program} gave no estimate:\n{done.stderr[-2000:]}")
    return float(found[1])


def beside_peer(flags: argparse.Namespace, text: str) -> Iterator[list[object]]:
    for model in flags.models:
        own = perplexity(ours(model, text, flags.chunks))
        peer = theirs(flags.peer, model, text, flags.chunks)
        yield [model.name, f"{own:.3f}", f"{peer:.3f}", f"{own / peer:.4f}×"]


def with_fp8_cache(flags: argparse.Namespace, text: str) -> Iterator[list[object]]:
    """The rise comes with its standard error, from the changes of the single logprobs."""
    for model in flags.models:
        usual = ours(model, text, flags.chunks)
        in_fp8 = ours(model, text, flags.chunks, "fp8")
        losses = [before - after for before, after in zip(usual, in_fp8, strict=True)]
        error = statistics.stdev(losses) / math.sqrt(len(losses))
        rise = f"{math.expm1(statistics.fmean(losses)):+.2%} ± {error:.2%}"
        yield [model.name, f"{perplexity(usual):.3f}", f"{perplexity(in_fp8):.3f}", rise]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    beside = parser.add_mutually_exclusive_group(required=True)
    beside.add_argument("--peer", type=Path, help="the llama-perplexity program, for GGUF files")
    beside.add_argument("--fp8-cache", action="store_true", help="compare kv_cache_dtype's values")
    parser.add_argument("--text", nargs="+", type=Path, default=DOCS, help="default: the docs")
    parser.add_argument("--chunks", type=int, default=8, help=f"each of {CONTEXT} tokens")
    flags = parser.parse_args()
    title = f"Perplexity on {flags.chunks} chunks of {CONTEXT} tokens"
    text = "".join(path.read_text() for path in flags.text)
    if flags.fp8_cache:
        print_table(title, ["model", "auto", "fp8", "rise"], with_fp8_cache(flags, text))
    else:
        print_table(title, ["file", "Dovetail", "llama.cpp", "ratio"], beside_peer(flags, text))


if __name__ == "__main__":
    main()

"""One sequence to generate, as it is handed to the engine."""

import numbers
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from dovetail_engine.protocol.constraints import Turn
from dovetail_engine.protocol.errors import ContextLengthError, RequestError
from dovetail_engine.protocol.images import PromptImage
from dovetail_engine.protocol.lora import AdapterRef
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.params import MAX_SEQUENCES, SamplingParams

SEED_BITS = 53  # JavaScript can hand such a seed back.


@dataclass(frozen=True)
class Request:
    """One sequence to generate: one choice of one prompt."""

    id: str
    """Shared by the sequences of one answer, which are aborted together."""
    index: int
    """The sequence's place in the answer: `prompt * n + choice`."""
    prompt: Sequence[int]
    params: SamplingParams
    seed: int
    turn: Turn | None = None
    events: Sequence[TokenEvent] = ()
    """Events already produced. The engine folds them and decodes on."""
    delivered: int = 0
    """How many of `events` the client has had."""
    adapter: AdapterRef | None = None
    pooled: bool = False
    """Whether it asks for the prompt's vector or score, and not for tokens."""
    second_segment: int = 0
    """Where the tokens of a pair's second type start, if it has any."""
    unpooled: int = 0
    """How many of the first tokens are left out of the pooling. Only an encoder has any."""
    expected: Sequence[int] | None = None
    """An answer to check. It serves as a draft, and the first other token ends the sequence."""
    end_tokens: frozenset[int] = frozenset()
    """Those that its adapter adds to the model's."""
    carried: bool = False
    """Whether some of its `events` came from earlier weights."""
    images: Sequence[PromptImage] = ()
    """In the order of their runs in the prompt."""

    @property
    def choice(self) -> int:
        return self.index % self.params.n

    @property
    def continues_text(self) -> bool:
        """Whether the answer goes on from text, so that a leading space belongs to it."""
        return self.turn is None or self.turn.continues

    def all_end_tokens(self, model_end_tokens: frozenset[int]) -> frozenset[int]:
        """The model's end tokens and its adapter's. They end it unless it has `ignore_eos`."""
        return model_end_tokens | self.end_tokens

    def check(self, vocab_size: int, max_model_len: int) -> None:
        """Refuse what a model of this size cannot run."""
        if not self.prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if len(self.prompt) + (self.params.max_tokens != 0) > max_model_len:
            raise ContextLengthError(max_model_len, len(self.prompt))
        for name in ("prompt", "stop_token_ids", "allowed_token_ids", "logit_bias", "expected"):
            ids = getattr(self if name in ("prompt", "expected") else self.params, name) or ()
            for token in (min(ids, default=0), max(ids, default=0)):
                if not (isinstance(token, numbers.Integral) and 0 <= int(token) < vocab_size):
                    raise RequestError.for_field(
                        name,
                        f"holds the token id {token!r:.40}, but this model's ids run from "
                        f"0 to {vocab_size - 1}.",
                    )


def check_sequence_count(prompts: int, n: int) -> None:
    if prompts * n > MAX_SEQUENCES:
        raise RequestError(
            f"A request can hold at most {MAX_SEQUENCES} sequences (prompts × n), "
            f"not {prompts * n}.",
            "n" if n > 1 else "prompt",
        )


def consecutive_seeds(first: int, count: int) -> list[int]:
    """The seeds of a list of prompts that came with none. Seeds are hashed, so near ones differ."""
    return [(first + number) % 2**SEED_BITS for number in range(count)]


def fan_out(
    request_id: str,
    prompts: Sequence[Sequence[int]],
    params: SamplingParams,
    turn: Turn | None = None,
    seeds: Sequence[int] | None = None,
) -> list[Request]:
    """A request for each choice of each prompt. Prompts share a seed only if `params` has one."""
    if seeds is None and params.seed is not None:
        seeds = [params.seed] * len(prompts)
    elif seeds is None:
        seeds = consecutive_seeds(secrets.randbits(SEED_BITS), len(prompts))
    return [
        Request(request_id, number * params.n + choice, prompt, params, seed, turn)
        for number, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True))
        for choice in range(params.n)
    ]

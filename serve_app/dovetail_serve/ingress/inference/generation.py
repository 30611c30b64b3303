"""Turning the engine's outputs into chunks of token ids, and those into a whole reply."""

import asyncio
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import Any

from dovetail_engine.protocol.outputs import EngineOutput, TokenEvent, unpack_ids
from dovetail_engine.protocol.request import Request
from dovetail_engine.sampling.drawing import LOGPROB_FLOOR
from dovetail_serve.ingress.errors import ApiError
from dovetail_serve.ingress.generation import MAX_PIECE, Encode, Generation, pieces
from dovetail_serve.ingress.inference.replies import (
    GenerateChoice,
    GeneratedLogprob,
    GenerateReply,
    RankedLogprob,
)
from dovetail_serve.ingress.inference.request import GenerateBody
from dovetail_serve.ingress.limits import check_whole_answer
from dovetail_serve.ingress.openai.choices import merge
from dovetail_serve.ingress.openai.logprobs import id_spelling, prompt_logprob_pieces
from dovetail_serve.ingress.openai.replies import Error, Usage, error_body, usage_of
from dovetail_serve.ingress.service import Service

_SAMPLED_FLOOR = LOGPROB_FLOOR + 1
"""Trainers read the usual floor as a missing logprob. A forced token's raw one can be that low."""

_TURN_BYTES = 32 << 10
"""After folding a chunk of this size, such as one with a wide mask, other requests get a turn."""


class TokenGeneration(Generation[GenerateBody, GenerateReply, GenerateReply]):
    def __init__(self, service: Service, body: GenerateBody) -> None:
        self._masks_by_default = service.settings.return_sampling_mask
        super().__init__(service, body)
        self._params = self.requests[0].params
        self._counted = Counter[int]()
        """The tokens of each choice so far."""

    def make_requests(self) -> list[Request]:
        params = self.body.engine_params(self._masks_by_default)
        answer_id = f"generate-{uuid.uuid4().hex}"
        return self.processor.completion_requests(answer_id, [self.body.token_ids], params)

    def opening(self) -> Iterator[GenerateReply]:
        if self.body.return_token_ids:
            for ids in pieces(self.requests[0].prompt):
                yield {**self._chunk([]), "prompt_token_ids": ids}

    def events(self, output: EngineOutput) -> Iterator[GenerateReply]:
        if output.prompt_scores is not None and output.sequence == 0:
            alternatives = self._params.prompt_logprobs or 0
            for piece in prompt_logprob_pieces(self.tokenizer, output.prompt_scores, alternatives):
                yield {**self._chunk([]), "prompt_logprobs": piece}
        chunk = self._chunk([self._delta(output)])
        if self.body.stream_options.continuous_usage_stats:
            self._counted[output.sequence] += output.event is not None
            chunk["usage"] = self._usage(self._counted[output.sequence], output.cached_tokens)
        yield chunk

    def shortcut(self, output: EngineOutput, encode: Encode) -> None:
        """No chunk holds text, so none comes from a template."""

    def closing(self) -> Iterator[GenerateReply]:
        if self.body.stream_options.include_usage:
            yield {**self._chunk([]), "usage": self._total_usage()}

    def failure(self, error: ApiError) -> Iterator[Error]:
        yield error_body(error)

    async def fold(self, events: AsyncIterator[GenerateReply]) -> GenerateReply:
        choices: list[Any] = [{} for _ in self.requests]
        whole = self._chunk(choices)
        size = 0
        async for chunk in events:
            added = merge(whole, {k: v for k, v in chunk.items() if k.startswith("prompt_")})
            added += sum(merge(choices[delta["index"]], delta) for delta in chunk["choices"])
            size += added
            check_whole_answer(size)
            if added > _TURN_BYTES:
                await asyncio.sleep(0)
        whole["usage"] = self._total_usage()
        whole["system_fingerprint"] = self.fingerprint  # An update may have changed it.
        return whole

    def _chunk(self, choices: list[GenerateChoice]) -> GenerateReply:
        return {
            "request_id": self.body.request_id or self.id,
            "model": self.model,
            "system_fingerprint": self.fingerprint,
            "seed": self.requests[0].seed,
            "choices": choices,
        }

    def _delta(self, output: EngineOutput) -> GenerateChoice:
        events = [output.event] if output.event else []
        reason = output.finish_reason
        cause = output.stop_reason
        assert reason != "error", "An answer raises on an error, and does not pass it on."
        assert reason != "tool_calls", "Only a chat is read for calls."
        delta: GenerateChoice = {
            "index": output.sequence,
            "token_ids": [event.token for event in events],
            "logprobs": None,
            "sampling_mask": None,
            "finish_reason": reason,
            "stop_reason": cause[:MAX_PIECE] if isinstance(cause, str) else cause,
        }
        if self._params.logprobs is not None:
            delta["logprobs"] = {"content": [*map(_logprob_entry, events)]}
        if self._params.return_sampling_mask:
            delta["sampling_mask"] = [unpack_ids(event.sampling_mask or b"") for event in events]
        if reason:
            delta["weight_versions"] = self.answer.version_spans(output.sequence)
        return delta

    def _total_usage(self) -> Usage:
        return self._usage(self.answer.completion_tokens, self.answer.cached_tokens)

    def _usage(self, generated: int, cached: int) -> Usage:
        return usage_of(len(self.requests[0].prompt), generated, cached=cached, reasoning=0)


def _logprob_entry(event: TokenEvent) -> GeneratedLogprob:
    ranked: list[RankedLogprob] = [
        {"token_id": token, "token": id_spelling(token), "logprob": logprob, "rank": rank}
        for token, logprob, rank in event.ranked()
    ]
    sampled = ranked[0]
    sampled["logprob"] = max(sampled["logprob"], _SAMPLED_FLOOR)
    return {**sampled, "top_logprobs": ranked}

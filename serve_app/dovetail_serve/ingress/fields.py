"""The request fields that generation routes share."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, Strict, field_validator

from dovetail_engine.protocol.constraints import StructuredOutput
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.options import LogprobsMode
from dovetail_engine.protocol.params import SamplingParams
from dovetail_serve.ingress.limits import MAX_STOP_CHARACTERS
from dovetail_serve.ingress.schema import (
    IN_SLICES,
    UNSUPPORTED,
    Json,
    ListOf,
    OrString,
    RequestObject,
    TokenId,
)

_GRAMMAR_OPTIONS = (
    "disable_additional_properties",
    "disable_any_whitespace",
    "structural_tag",
    "whitespace_pattern",
)
"""What vLLM also takes in `structured_outputs`."""

_GUIDED_KINDS = ("json", "regex", "choice", "grammar")


class EngineBody(RequestObject):
    model: str | None = None
    """A served model or adapter. It may be left out if the server has one model."""
    priority: int = 0
    """A lower value goes first."""
    cache_salt: str | None = Field(None, max_length=4096)
    """Requests share cached pages only under the same salt."""

    def forget_prompt(self) -> None:
        """Let go of what is large, and is not needed once the requests have been made."""

    def protocol_names(self) -> dict[str, str]:
        """Map the engine's path of a field to the protocol's, where the two differ."""
        return {name: f.alias for name, f in type(self).model_fields.items() if f.alias}

    def in_protocol_terms(self, error: RequestError) -> RequestError:
        """Give the same error with its field named as the caller wrote it."""
        param = error.param or ""
        names = self.protocol_names()
        known = [name for name in names if f"{param}.".startswith(f"{name}.")]
        if not known:
            return error
        name = max(known, key=len)
        return error.with_param(names[name] + param.removeprefix(name))

    @contextlib.contextmanager
    def errors_in_protocol_terms(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise self.in_protocol_terms(error) from None


class StreamableBody(EngineBody):
    stream: bool = False
    """Answer in server-sent events."""


class SamplingFields(RequestObject):
    # Only types are checked here. `SamplingParams` checks the ranges.

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "early_stopping": (False,),
        "guided_whitespace_pattern": (),
        "kv_transfer_params": ({},),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "prompt_embeds": ([],),
        "repetition_detection": ({},),
        "return_prompt_text": (False,),
        "structural_tag": (),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
        "watermarking": (False,),
    }
    advice: ClassVar[dict[str, str]] = {
        "best_of": "Ask for n choices with logprobs, and pick among them.",
        "guided_whitespace_pattern": "Leave it out: JSON is written on one line.",
        "logits_processors": "Name a plug-in in the settings, and use logits_processor_args.",
        "prompt_logprobs": "The chat and completions routes take it.",
        "repetition_detection": "For a thought, use loop_stop.",
        "return_sampling_mask": "Use /inference/v1/generate.",
        "return_tokens_as_token_ids": "The chat and completions routes take it.",
        "structural_tag": "Use tools with strict, or a grammar in structured_outputs.",
        "vllm_xargs": "Use logits_processor_args.",
    }

    max_tokens: int | None = None
    temperature: float | None = None
    """Like top_k, top_p, min_p and repetition_penalty, the model's own value if unset."""
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    """Chosen at random if unset or -1, and returned in X-Seed."""
    stop: Annotated[ListOf[str], OrString(str)] = []
    """Up to 64 strings that end the answer. No part of one is sent."""
    stop_token_ids: ListOf[Annotated[TokenId, Strict()]] = []
    include_stop_str_in_output: bool = False
    """Keep the stop string, or the text of the token that ends the answer."""
    skip_special_tokens: bool = True
    """If false, special tokens are spelled out in the text."""
    truncate_prompt_tokens: int | None = None
    """Keep this many of the prompt's tokens. With -1, as many as leave room for max_tokens."""
    truncation_side: Literal["left", "right"] = "left"
    """The end of the prompt that truncate_prompt_tokens cuts off."""
    ignore_eos: bool = False
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[TokenId, float], IN_SLICES] | None = None
    """By token id, from -100 to 100."""
    allowed_token_ids: ListOf[Annotated[TokenId, Strict()]] | None = Field(None, max_length=1 << 19)
    bad_words: ListOf[str] = []
    """Words that the answer may not hold, as the tokenizer splits them."""
    logits_processor_args: Json | None = None
    """Arguments for the server's plug-ins, by name."""
    structured_outputs: Json | None = None
    """Holds exactly one of json, json_object, regex, choice and grammar."""
    guided_json: Json | str | None = None
    """Like guided_regex, guided_choice and guided_grammar, a key of structured_outputs."""
    guided_regex: str | None = None
    guided_choice: ListOf[str] | None = None
    guided_grammar: str | None = None
    adaptive_sampling: bool | None = None
    logprobs_mode: LogprobsMode | None = None
    """Whether logprobs are of the raw logits, or of the distribution that was sampled."""

    @field_validator("structured_outputs")
    @classmethod
    def _refuse_grammar_options(cls, spec: Json) -> Json:
        for name in _GRAMMAR_OPTIONS:
            if spec.get(name) not in (None, False):
                param = f"structured_outputs.{name}"
                raise RequestError.for_field(param, "is not supported.", UNSUPPORTED)
        return spec

    def structure(self) -> StructuredOutput | None:
        """Give the structured output that the protocol's own field asks for, if any."""
        return None

    def protocol_params(self) -> Json:
        """Give the sampling parameters that the protocol spells in its own way."""
        return {}

    def sampling_params(self) -> SamplingParams:
        if sum(map(len, self.stop)) > MAX_STOP_CHARACTERS:
            problem = f"can hold at most {MAX_STOP_CHARACTERS} characters in all."
            raise RequestError.for_field("stop", problem)
        names = {field.name for field in dataclasses.fields(SamplingParams)}
        shared = {name: getattr(self, name) for name in names & type(self).model_fields.keys()}
        shared["structured_outputs"] = self._only_structure()
        shared.setdefault("return_sampling_mask", False)  # The setting is not for such a route.
        return SamplingParams(**shared | self.protocol_params())

    def _only_structure(self) -> StructuredOutput | None:
        """Several fields can give the answer's form, and a request may use one of them."""
        structures = [*filter(None, [self.structure()])]
        for kind in _GUIDED_KINDS:
            if (value := getattr(self, f"guided_{kind}")) is not None:
                try:
                    guided = StructuredOutput.parse({kind: value})
                except RequestError as error:
                    raise error.with_param(f"guided_{kind}") from None
                structures.append(guided._replace(param=f"guided_{kind}"))
        if self.structured_outputs is not None:
            structures.append(StructuredOutput.parse(self.structured_outputs))
        if len(structures) > 1:
            first, second = (each.param.partition(".")[0] for each in structures[:2])
            raise RequestError.for_field(first, f"and {second} cannot both be given.")
        return structures[0] if structures else None


class GenerationBody(SamplingFields, StreamableBody):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = SamplingFields.unsupported | {
        "return_sampling_mask": (False,),
    }

"""The body of a request to generate from token ids."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field, Strict

from dovetail_engine.protocol.params import MAX_TOP_LOGPROBS, SamplingParams
from dovetail_serve.ingress.fields import SamplingFields, StreamableBody
from dovetail_serve.ingress.openai.request import StreamOptions
from dovetail_serve.ingress.schema import ListOf, TokenId

_NO_IMAGES = "This route takes only token ids, and no images or other media."


class GenerateSamplingParams(SamplingFields):
    unsupported: ClassVar = SamplingFields.unsupported | {
        "confidence_stop": (False,),
        "extra_args": ({},),
        "loop_stop": (False,),
        "thinking_token_budget": (),
    }

    n: int = 1
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    """Give each token's logprob and rank, with this many alternatives."""
    prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    """Score each token of the prompt, with this many alternatives."""
    return_sampling_mask: bool | None = None
    """Give the ids that each token was drawn from. The default is the setting of this name."""
    output_kind: Literal[0, 1, 2] = 2
    """This has no effect. A stream has deltas, and a whole reply has every choice in full."""


class GenerateBody(StreamableBody):
    unsupported: ClassVar = {
        "content_parts": ([],),
        "features": ({},),
        "kv_transfer_params": ({},),
    }
    advice: ClassVar = {"content_parts": _NO_IMAGES, "features": _NO_IMAGES}

    token_ids: ListOf[Annotated[TokenId, Strict()]]
    """The prompt, which is used as it is."""
    sampling_params: GenerateSamplingParams = GenerateSamplingParams.model_validate({})
    request_id: str | None = Field(None, max_length=1024)
    """This is only repeated in the reply, so it need not be unique."""
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    """Repeat the prompt as prompt_token_ids."""

    def protocol_names(self) -> dict[str, str]:
        nested = {name: f"sampling_params.{name}" for name in GenerateSamplingParams.model_fields}
        return nested | {"prompt": "token_ids"}

    def engine_params(self, masks_by_default: bool) -> SamplingParams:
        with_masks = self.sampling_params.return_sampling_mask
        return replace(
            self.sampling_params.sampling_params(),
            priority=self.priority,
            cache_salt=self.cache_salt,
            return_sampling_mask=masks_by_default if with_masks is None else with_masks,
        )

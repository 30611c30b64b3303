"""A request's state inside the engine, in parts that have one writer each."""

import operator
import time
from dataclasses import dataclass

from dovetail_engine.cache.allocation import NO_ALLOCATION
from dovetail_engine.cache.manager import PageHashes
from dovetail_engine.core.answer import AnswerState
from dovetail_engine.core.sequence_images import SequenceImages
from dovetail_engine.protocol.lora import AdapterWeights
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.factory import RuleFactory
from dovetail_kernels.draw import noise_counter, signed_seed

priority_of = operator.attrgetter("priority")


@dataclass(slots=True)
class Progress:
    """How far the model has come through a sequence's tokens."""

    computed: int = 0
    """The number of tokens whose keys and values are cached."""
    scheduled: int = 0
    """What `computed` will be if the steps in flight go as planned."""
    awaited: int = 0
    """Under async scheduling: the most tokens that the step in flight can give it, if it goes on.

    That is 1, plus the length of its draft in that step.
    """
    in_flight: int = 0
    """The number of unfinished steps that it is in."""


@dataclass(slots=True)
class Timestamps:
    arrived_at: float
    started_at: float | None = None
    """When it was first in a step."""
    last_token_at: float | None = None


class Sequence:
    """Its computed tokens catch up with its known `tokens`.

    What follows from its request never changes. Each of the other parts has one writer:

        answer       its tokens, rules and text       answer.py
        progress     its computed tokens              scheduler.py
        allocation   its slot, pages and states       admission.py
        timestamps   the times behind its metrics     stats.py
    """

    # Each step reads the first of these for every sequence, and slots keep them close together.
    __slots__ = (  # noqa: RUF023
        "tokens",
        "progress",
        "allocation",
        "answer",
        "timestamps",
        "prompt_length",
        "max_tokens",
        "needs_metadata",
        "penalties",
        "request",
        "adapter",
        "priority",
        "stateful",
        "plain",
        "page_hashes",
        "images",
        "_vocab_size",
    )

    def __init__(
        self,
        request: Request,
        factory: RuleFactory,
        max_model_len: int,
        adapter: AdapterWeights | None = None,
        weights: str = "",
    ) -> None:
        params = request.params
        self.request = request
        self.adapter = adapter
        self.priority = params.priority
        self.prompt_length = len(request.prompt)
        room = max_model_len - self.prompt_length
        self.max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        self._vocab_size = factory.vocabulary.size

        rule_set = factory.create(request, self.max_tokens)
        plugins = params.logits_processor_args
        self.penalties = rule_set.penalties
        self.stateful = bool(plugins or self.penalties) or any(r.stateful for r in rule_set.rules)
        """Whether each draw depends on the token before it."""
        self.plain = not (rule_set.rules or plugins) and params.logprobs is None
        """Whether its slot holds all that the sampler needs to know."""
        self.needs_metadata = not self.plain or rule_set.tool_names is not None
        """Whether any of its draws may need more than that."""

        self.answer = AnswerState(request, rule_set, factory.vocabulary, self.max_tokens)
        self.progress = Progress()
        self.allocation = NO_ALLOCATION
        self.timestamps = Timestamps(arrived_at=time.monotonic())
        self.tokens = self.answer.tokens
        """The answer's own list, which begins with the prompt."""
        adapter_digest = adapter.digest if adapter else ""
        adapts_tower = adapter is not None and adapter.adapts_tower
        self.images = images = SequenceImages(request, adapter_digest if adapts_tower else "")
        image_keys = images.keys_between if images else None
        self.page_hashes = PageHashes(params.cache_salt or "", adapter_digest, weights, image_keys)
        """These follow from `tokens`, and whoever needs them brings them up to date."""

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def finished(self) -> bool:
        return self.answer.finished

    @property
    def awaited(self) -> int:
        return self.progress.awaited

    @property
    def planned_length(self) -> int:
        """Its length, once all the tokens that it awaits have come."""
        return len(self.tokens) + self.progress.awaited

    @property
    def behind(self) -> int:
        """How many known tokens are still to be scheduled. A decoding sequence is one behind."""
        progress = self.progress
        return len(self.tokens) + progress.awaited - progress.scheduled

    def metadata(self, position: int) -> SamplingMetadata:
        """The request's sampling settings at an output position, before any rule's edits."""
        request = self.request
        params = request.params
        top_k = params.top_k or 0
        return SamplingMetadata(
            temperature=params.temperature or 0.0,
            top_p=params.top_p or 0.0,
            min_p=params.min_p or 0.0,
            top_k=top_k if 0 < top_k < self._vocab_size else 0,
            seed=signed_seed(request.seed),
            counter=noise_counter(request.choice, position),
            request_id=request.id,
            logprobs=params.logprobs,
            processed=params.logprobs is not None and params.logprobs_mode == "processed_logprobs",
            penalties=self.penalties,
        )

"""Turns requests into sequences. This can be slow, so a server does it off the step thread."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dovetail_engine.core.replay import ReplayCache
from dovetail_engine.core.sequence import Sequence
from dovetail_engine.core.sequence_images import image_key
from dovetail_engine.core.stats import StatsRecorder
from dovetail_engine.images.pixels import PixelCache
from dovetail_engine.protocol.errors import RequestError
from dovetail_engine.protocol.lora import BAD_ADAPTER, AdapterRef, AdapterWeights
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import EngineOutput
from dovetail_engine.protocol.params import SAMPLING_DEFAULTS, SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.sampling.host.plugins import Plugins
from dovetail_engine.sampling.rules.factory import RuleFactory
from dovetail_engine.text.vocabulary import Vocabulary

AdapterReader = Callable[[AdapterRef], AdapterWeights]
"""Reads and checks an adapter, unless it is in use."""

Prepared = tuple[Sequence, list[EngineOutput]]
"""A sequence, and the outputs of its earlier events that its client has not had."""


def no_adapters(adapter: AdapterRef) -> AdapterWeights:
    raise RequestError("This replica has no LoRA adapters.", "model", BAD_ADAPTER)


class Intake:
    """Any thread may call its methods."""

    def __init__(
        self,
        options: EngineOptions,
        *,
        vocabulary: Vocabulary,
        sampling_defaults: Mapping[str, Any],
        max_model_len: int,
        read_adapter: AdapterReader,
        stats: StatsRecorder,
        pixels: PixelCache | None = None,
    ) -> None:
        self._pixels = pixels
        self.rules = RuleFactory(vocabulary, options)
        self.plugins = Plugins(options.logits_processors)
        self.read_adapter = read_adapter
        self.weights = ""
        """The digest of the last update's weights, which is in the key of every cache."""
        self._max_model_len = max_model_len
        self._stats = stats
        overrides = dict(options.override_generation_config or {})
        self._max_new_tokens = overrides.pop("max_new_tokens", None)
        self._defaults = SAMPLING_DEFAULTS | dict(sampling_defaults) | overrides
        self._defaults["logprobs_mode"] = options.logprobs_mode
        replay_bytes = int(options.replay_cache_mb * 2**20)
        self._replay = ReplayCache(replay_bytes) if replay_bytes else None

    def prepare(self, request: Request) -> Prepared:
        """Check a request, build its rules and fold its events."""
        request.check(self.rules.vocabulary.size, self._max_model_len)
        self.plugins.check(request.params)
        request = replace(request, params=self.with_defaults(request.params))
        adapter = self.read_adapter(request.adapter) if request.adapter else None
        if request.images:
            self._check_images(request, adapter)
        sequence = Sequence(request, self.rules, self._max_model_len, adapter, self.weights)
        answer = sequence.answer
        if answer.prompt_scores is not None or request.pooled:
            return sequence, []  # Its first output needs a pass over the prompt.
        if sequence.max_tokens == 0:
            return sequence, [answer.end_without_token("length")]
        outputs = answer.fold(request.events)[request.delivered :]
        return sequence, outputs + self._replay_rest(sequence)

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        unset = {k: v for k, v in self._defaults.items() if getattr(params, k) is None}
        cap = self._max_new_tokens
        if cap and (params.max_tokens is None or params.max_tokens > cap):
            unset |= {"max_tokens": cap, "min_tokens": min(params.min_tokens, cap)}
        return replace(params, **unset) if unset else params

    def remember(self, sequence: Sequence) -> None:
        """Keep an answer for replay, even one that was cut off: its client may well ask again."""
        answer = sequence.answer
        if self._replay and answer.replay_key and answer.events:
            self._replay.keep(answer.replay_key, answer.events)

    def forget_answers(self) -> None:
        if self._replay:
            self._replay.clear()

    def _check_images(self, request: Request, adapter: AdapterWeights | None) -> None:
        """Each new image is decoded now, so that a bad one is refused before its answer begins."""
        param = request.images[0].param
        if self._pixels is None:
            raise RequestError.for_field(param, "is an image, but no vision tower is loaded.")
        if adapter and adapter.why_no_images:
            problem = f"is an image, which this adapter cannot read. {adapter.why_no_images}"
            raise RequestError.for_field(param, problem)
        for image in request.images:
            self._pixels.check(image_key(request, image), image)

    def _replay_rest(self, sequence: Sequence) -> list[EngineOutput]:
        """Go on with the cache's events, just as with those that came with the request."""
        request = sequence.request
        answer = sequence.answer
        if self._replay is None or answer.finished or answer.expected is not None:
            return []
        key = self._replay.key(request, answer.thinking_budget, self.weights)
        if key is None:
            return []
        cached = self._replay.find(key)
        answer.keep_events(key, request.events)
        if cached[: sequence.generated] != answer.events:
            return []
        if outputs := answer.fold(cached[sequence.generated :]):
            self._stats.replayed(sequence, outputs)
        if answer.finished:
            return [output._replace(cached_tokens=len(request.prompt)) for output in outputs]
        return outputs

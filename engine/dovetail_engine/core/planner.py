"""From a sequence's state to the plan for its next token."""

from collections.abc import Iterable

from dovetail_engine.core.sequence import Sequence
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.sampling import SamplingMetadata, TokenHistory
from dovetail_engine.sampling.host.plugins import Plugins
from dovetail_engine.sampling.rules.factory import RuleFactory
from dovetail_kernels.draw import noise_counter, signed_seed


class Planner:
    def __init__(self, rulebook: RuleFactory, options: EngineOptions) -> None:
        self.plugins = Plugins(options.logits_processors)
        self._grammars, self._size = rulebook.grammars, rulebook.vocabulary.size
        self._dump = options.dump_logits

    def fill_masks(self, sequences: Iterable[Sequence]) -> None:
        """Bring grammars' masks up to date, all at once, before their sequences are planned."""
        rules = [s.grammar for s in sequences if s.grammar and s.grammar.wants_mask]
        if rules:
            masks = self._grammars.masks([rule.matcher for rule in rules])
            for rule, mask in zip(rules, masks, strict=True):
                rule.mask = mask

    def plan(self, sequence: Sequence, ahead: int = 0) -> SamplingMetadata:
        """Only a sequence that is not `stateful` can be planned ahead of its next token."""
        request, params = sequence.request, sequence.params
        top_k = params.top_k or 0
        plan = SamplingMetadata(
            temperature=params.temperature or 0.0,
            top_p=params.top_p or 0.0,
            min_p=params.min_p or 0.0,
            top_k=top_k if 0 < top_k < self._size else 0,
            seed=signed_seed(request.seed),
            counter=noise_counter(request.choice, sequence.generated + ahead),
            logprobs=params.logprobs,
            dump=self._dump,
        )
        for rule in sequence.rules:
            rule.edit(plan)
        if sequence.grammar and (error := sequence.grammar.error):
            plan.error = f"The grammar failed: {error}"
        if params.logits_processor_args and plan.forced is None:
            plan.plugins = self.plugins.due(params, plan.greedy)
        if plan.plugins:
            plan.tokens = TokenHistory(list(request.prompt), sequence.tokens[len(request.prompt) :])
        return plan

"""Builds the output parser and the rules that a request needs."""

import functools
import importlib.util
from typing import NamedTuple

from dovetail_engine.grammar.compiler import GrammarCompiler, needs_grammar
from dovetail_engine.protocol.constraints import StructuredOutput, Turn
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.sampling import PenaltySettings
from dovetail_engine.sampling.rules.adaptive import AdaptiveSampling
from dovetail_engine.sampling.rules.allowed_tokens import AllowedTokens, check_some_allowed
from dovetail_engine.sampling.rules.bad_words import BadWords, BannedRuns, spell_words
from dovetail_engine.sampling.rules.base import Rule
from dovetail_engine.sampling.rules.grammar import GrammarRule
from dovetail_engine.sampling.rules.guards import MarkerGuard, reopening_guard, thinking_guards
from dovetail_engine.sampling.rules.logit_bias import LogitBias
from dovetail_engine.sampling.rules.min_tokens import MinTokens
from dovetail_engine.sampling.rules.penalties import HostPenalties, penalty_settings
from dovetail_engine.sampling.rules.sampling_mask import ReportSamplingMask
from dovetail_engine.sampling.rules.thinking import ThinkingControl, ThinkingLimits
from dovetail_engine.sampling.rules.tool_names import ToolNameGuard
from dovetail_engine.text.formats.registry import (
    DEFAULT_TOOL_FORMAT,
    THINKING_FORMATS,
    TOOL_FORMATS,
)
from dovetail_engine.text.output_parser import OutputParser
from dovetail_engine.text.spelling import Speller
from dovetail_engine.text.vocabulary import Vocabulary


class RuleSet(NamedTuple):
    """A sequence's parser and rules. The parser must see each token before the rules do."""

    parser: OutputParser
    rules: list[Rule]
    grammar: GrammarRule | None
    tool_names: ToolNameGuard | None
    thinking_budget: int | None
    """The budget after it has been lowered to fit `max_tokens`."""
    penalties: PenaltySettings | None
    """Those that the worker applies from the counts in the request's slot."""


class RuleFactory:
    def __init__(self, vocabulary: Vocabulary, options: EngineOptions) -> None:
        self.vocabulary = vocabulary
        self._options = options
        self._speller = Speller(vocabulary)
        self.grammars = GrammarCompiler(vocabulary, options.threads or 1)
        self._banned_runs = functools.lru_cache(16)(self._spell_banned_runs)

    def warm_up(self) -> None:
        self._speller.warm_up()
        if importlib.util.find_spec("llguidance"):
            self.grammars.warm_up()

    def create(self, request: Request, max_tokens: int) -> RuleSet:
        """This may compile a grammar, so it is never called on the step thread."""
        params = request.params
        vocabulary = self.vocabulary
        speller = self._speller
        end_tokens = request.all_end_tokens(vocabulary.end_tokens)
        turn = request.turn or Turn()
        use = turn.tool_use
        structure = params.structured_outputs
        assert structure is None or isinstance(structure, StructuredOutput)
        constrained = needs_grammar(structure, use)
        shown = vocabulary if params.skip_special_tokens else vocabulary.spelled
        parser = OutputParser(request, shown, exact=constrained)
        grammar = None
        opener = (TOOL_FORMATS[use.format] if use else DEFAULT_TOOL_FORMAT).call_sign
        thinking = THINKING_FORMATS[turn.thinking_format]

        rules: list[Rule] = []
        budget = None
        if turn.thinking and (limits := ThinkingLimits.of(params, self._options)):
            control = ThinkingControl(limits, parser, speller, max_tokens, request.id)
            budget = control.budget
            rules.append(control)
            if thinking.reopener:
                rules.append(reopening_guard(thinking.reopener, parser, speller))
            else:
                rules += thinking_guards(
                    opener or DEFAULT_TOOL_FORMAT.syntax.opener, parser, speller
                )
        if use and use.choice == "none" and opener:
            rules.append(MarkerGuard(opener, lambda _: True, parser, speller))
        if params.min_tokens:
            rules.append(MinTokens(params.min_tokens, {*end_tokens, *params.stop_token_ids}))
        if vocabulary.bans.first:
            rules.append(MinTokens(1, vocabulary.bans.first))
        if params.bad_words or vocabulary.bans.runs:
            rules.append(BadWords(self._banned_runs(tuple(params.bad_words))))
        if constrained:
            frame = thinking.name if thinking.frames_answer else None
            compiled = self.grammars.compile(structure, use, frame)
            grammar = GrammarRule(compiled, parser, speller, vocabulary, end_tokens)
            rules.append(grammar)
        if params.allowed_token_ids is not None:
            check_some_allowed(params.allowed_token_ids, self._first_bans(params, end_tokens))
            rules.append(AllowedTokens(params.allowed_token_ids, vocabulary.size))
        adaptive = params.adaptive_sampling
        penalties = penalty_settings(params)
        adaptive = self._options.adaptive_sampling if adaptive is None else adaptive
        if penalties and (adaptive or params.logits_processor_args or self._options.all_on_host):
            rules.append(HostPenalties(request, penalties))
            penalties = None
        if params.logit_bias:
            rules.append(LogitBias(params.logit_bias))
        if adaptive:
            rules.append(AdaptiveSampling(parser, constrained))
        with_mask = params.return_sampling_mask
        if self._options.return_sampling_mask if with_mask is None else with_mask:
            rules.append(ReportSamplingMask())
        names = None
        if use and use.choice == "auto" and not constrained and params.allowed_token_ids is None:
            names = ToolNameGuard(use, parser, speller, vocabulary)
        return RuleSet(parser, rules, grammar, names, budget, penalties)

    def _first_bans(
        self, params: SamplingParams, end_tokens: frozenset[int]
    ) -> dict[str, list[int]]:
        """The tokens that cannot begin an answer, by what bans them."""
        bans = self.vocabulary.bans
        by_the_model = [*bans.first, *self._banned_runs(()).single_tokens]
        if len(params.allowed_token_ids or ()) > 1:  # A lone token is forced, never suppressed.
            by_the_model += bans.always
        return {
            "the model's generation config": by_the_model,
            "bad_words": self._banned_runs(tuple(params.bad_words)).single_tokens,
            "min_tokens": [*end_tokens, *params.stop_token_ids] if params.min_tokens else [],
        }

    def _spell_banned_runs(self, words: tuple[str, ...]) -> BannedRuns:
        return BannedRuns([*self.vocabulary.bans.runs, *spell_words(words, self.vocabulary)])

"""Which rules a request calls for."""

from typing import NamedTuple

from dovetail_engine.constraints import Structure, Turn
from dovetail_engine.decoding.adaptive import AdaptiveSampling
from dovetail_engine.decoding.allowed import AllowedTokens
from dovetail_engine.decoding.bias import LogitBias
from dovetail_engine.decoding.guards import Guard, thinking_guards
from dovetail_engine.decoding.min_tokens import MinTokens
from dovetail_engine.decoding.penalties import Penalties
from dovetail_engine.decoding.rules import Rule
from dovetail_engine.decoding.structured import GrammarRule
from dovetail_engine.decoding.thinking import Limits, ThinkingControl
from dovetail_engine.grammar.compiler import Grammars, needs_grammar
from dovetail_engine.options import EngineOptions
from dovetail_engine.request import Request
from dovetail_engine.text.reader import Reader
from dovetail_engine.text.spelling import Speller
from dovetail_engine.text.tool_calls import SYNTAX
from dovetail_engine.text.vocabulary import Vocabulary


class Kit(NamedTuple):
    """One sequence's state, apart from its tokens. The reader sees a token before the rules do."""

    reader: Reader
    rules: list[Rule]
    grammar: GrammarRule | None
    thinking_budget: int | None
    """As lowered to fit `max_tokens`."""


class Rulebook:
    def __init__(self, vocabulary: Vocabulary, options: EngineOptions) -> None:
        self.vocabulary, self._options = vocabulary, options
        self._speller = Speller(vocabulary)
        self.grammars = Grammars(vocabulary, self._speller, options.threads or 1)

    def kit(self, request: Request, max_tokens: int) -> Kit:
        """This may compile a grammar, so it is never called on the step thread."""
        params, vocabulary, speller = request.params, self.vocabulary, self._speller
        thinking, use = request.turn or Turn()
        structure = params.structured_outputs
        assert structure is None or isinstance(structure, Structure)
        constrained = needs_grammar(structure, use)
        reader, grammar = Reader(request, vocabulary, exact=constrained), None
        opener = SYNTAX[use.format if use else "tagged"].opener

        rules: list[Rule] = []
        budget = None
        if thinking and (limits := Limits.of(params, self._options)):
            control = ThinkingControl(limits, reader, speller, max_tokens, request.id)
            budget = control.budget
            rules.append(control)
            rules += thinking_guards(opener or SYNTAX["tagged"].opener, reader, speller)
        if use and use.choice == "none" and opener:
            rules.append(Guard(opener, lambda _: True, reader, speller))
        if params.min_tokens:
            rules.append(
                MinTokens(params.min_tokens, {*vocabulary.end_tokens, *params.stop_token_ids})
            )
        if constrained:
            grammar = GrammarRule(
                self.grammars.matcher(structure, use), reader, speller, vocabulary
            )
            rules.append(grammar)
        if params.allowed_token_ids is not None:
            rules.append(AllowedTokens(params.allowed_token_ids, vocabulary.size))
        if params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1:
            rules.append(Penalties(request))
        if params.logit_bias:
            rules.append(LogitBias(params.logit_bias))
        adaptive = params.adaptive_sampling
        if self._options.adaptive_sampling if adaptive is None else adaptive:
            rules.append(AdaptiveSampling(reader, constrained))
        return Kit(reader, rules, grammar, budget)

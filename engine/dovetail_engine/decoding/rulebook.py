"""Which rules a request calls for."""

from dovetail_engine.decoding.allowed import AllowedTokens
from dovetail_engine.decoding.bias import LogitBias
from dovetail_engine.decoding.min_tokens import MinTokens
from dovetail_engine.decoding.penalties import Penalties
from dovetail_engine.decoding.rules import Rule
from dovetail_engine.request import Request
from dovetail_engine.text.vocabulary import Vocabulary


def rules_for(request: Request, vocabulary: Vocabulary) -> list[Rule]:
    params = request.params
    rules: list[Rule] = []
    if params.min_tokens:
        rules.append(MinTokens(params.min_tokens, {*vocabulary.end_tokens, *params.stop_token_ids}))
    if params.allowed_token_ids is not None:
        rules.append(AllowedTokens(params.allowed_token_ids, vocabulary.size))
    if params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1:
        rules.append(Penalties(request))
    if params.logit_bias:
        rules.append(LogitBias(params.logit_bias))
    return rules

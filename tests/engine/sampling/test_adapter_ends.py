"""Under a grammar, an adapter's end token may be drawn just where the model's own may."""

from dataclasses import replace

import numpy as np

from dovetail_engine.loader.checkpoint import Checkpoint
from dovetail_engine.protocol.options import EngineOptions
from dovetail_engine.protocol.outputs import TokenEvent
from dovetail_engine.protocol.params import SamplingParams
from dovetail_engine.protocol.request import Request
from dovetail_engine.protocol.sampling import SamplingMetadata
from dovetail_engine.sampling.rules.factory import RuleFactory


def test_an_adapters_end_token_is_allowed_once_the_grammar_is_met(tiny_model):
    vocabulary = Checkpoint(str(tiny_model())).tokenizer.vocabulary
    (letter,), (added_end,) = vocabulary.encode("a"), vocabulary.encode("z")
    params = SamplingParams(structured_outputs={"regex": "[a-z]+"}, repetition_penalty=1)
    request = replace(Request("a", 0, [0], params, 0), end_tokens=frozenset({added_end}))
    factory = RuleFactory(vocabulary, EngineOptions())
    rule = factory.create(request, 9).grammar

    def allowed():
        rule.set_mask(factory.grammars.masks([rule.matcher])[0])
        rule.edit(SamplingMetadata(1.0, 1.0, 0.0, 0, 0, 0))
        bits = np.unpackbits(rule.mask.view(np.uint8), bitorder="little")
        return [bool(bits[token]) for token in (letter, added_end, min(vocabulary.end_tokens))]

    assert allowed() == [True, False, False]
    rule.observe(TokenEvent(letter))
    assert allowed() == [True, True, True]

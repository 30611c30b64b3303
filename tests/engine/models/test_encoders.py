"""On the defaults, encoders in bf16 give what transformers does when it rounds alike."""

import pytest
import torch
import transformers

from dovetail_engine import LLM
from tests.engine.models.oracle import FP32_ERROR
from tests.engine.models.recording import recording
from tests.engine.models.rounded import RoundedModel
from tests.pooling_models import save_tiny, save_unigram, texts


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_a_reranker_gives_transformers_scores(tmp_path, kind):
    auto = transformers.AutoModelForSequenceClassification
    save_unigram(save_tiny(tmp_path, kind, auto, torch.bfloat16, num_labels=1))
    query, *documents = texts(4, 1, 50)
    results = LLM(tmp_path, device="cpu").score(query, documents)
    with recording() as recorded:
        LLM(tmp_path, device="cpu").score(query, documents)
    reference = RoundedModel(tmp_path, recorded, FP32_ERROR, auto)
    for result in results:
        expected = reference.forward(result.prompt_token_ids).sigmoid().item()
        assert result.outputs.score == pytest.approx(expected, abs=FP32_ERROR)

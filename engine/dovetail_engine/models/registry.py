"""The model families that can be served. Importing this does not import torch."""

import importlib
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Family:
    """The module `models/<model_type>.py` builds the model, with one function for each format:

    - `from_transformers(config, hf)`, where `hf` is transformers' config object;
    - `from_gguf(config, header)`, if the family has a GGUF architecture of its own.

    Its `GGUF_NAMES`, if it has any, add to the names of tensors in `loader/gguf/names.py`.
    """

    model_type: str
    architecture: str
    gguf_architecture: str | None = None
    gguf_permutes_qk: bool = False
    """Whether llama.cpp's converter puts the query and key rows that rotate together in pairs."""
    activations: tuple[str, ...] = ("silu", "swish")
    """The values of `hidden_act` that its layers compute."""
    has_experts: bool = False
    module_name: str | None = None
    """Another family's module, if that builds this one too."""
    optional_experts: bool = False
    partial_rope: bool = False
    """Whether transformers' code for it reads `partial_rotary_factor`."""

    @property
    def module(self) -> ModuleType:
        name = self.module_name or self.model_type.removesuffix("_text")
        return importlib.import_module(f"{__package__}.{name}")


@dataclass(frozen=True)
class Wrapper:
    """A multimodal architecture, whose `text_config` is a family's.

    The module `models/vision/<module_name>.py` has `from_transformers(hf, preprocessing)`.
    """

    model_type: str
    architecture: str
    text_type: str
    module_name: str

    @property
    def vision_module(self) -> ModuleType:
        return importlib.import_module(f"{__package__}.vision.{self.module_name}")


_GELU = ("gelu_pytorch_tanh",)

FAMILIES = (
    Family("llama", "LlamaForCausalLM", "llama", gguf_permutes_qk=True),
    Family("mistral", "MistralForCausalLM"),  # The converter writes it as llama.
    Family("qwen2", "Qwen2ForCausalLM", "qwen2"),
    Family("qwen3", "Qwen3ForCausalLM", "qwen3"),
    Family("smollm3", "SmolLM3ForCausalLM", "smollm3", gguf_permutes_qk=True),
    Family("granite", "GraniteForCausalLM", "granite", gguf_permutes_qk=True),
    Family("mixtral", "MixtralForCausalLM", "llama", gguf_permutes_qk=True, has_experts=True),
    Family("qwen3_moe", "Qwen3MoeForCausalLM", "qwen3moe", has_experts=True),
    Family(
        "granitemoe", "GraniteMoeForCausalLM", "granitemoe", gguf_permutes_qk=True, has_experts=True
    ),
    Family(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        "qwen35",
        partial_rope=True,
    ),
    Family(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        "qwen35moe",
        has_experts=True,
        partial_rope=True,
    ),
    Family("gpt_oss", "GptOssForCausalLM", "gpt-oss", has_experts=True),
    Family("phi3", "Phi3ForCausalLM", "phi3", partial_rope=True),
    Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        "gemma3",
        activations=_GELU,
    ),
    Family(
        "gemma4_text",
        "Gemma4ForCausalLM",
        "gemma4",
        activations=_GELU,
        has_experts=True,
        optional_experts=True,
    ),
    Family(
        "gemma4_unified_text",
        "Gemma4UnifiedForCausalLM",
        activations=_GELU,
        module_name="gemma4",
    ),
)

WRAPPERS = (
    Wrapper("idefics3", "Idefics3ForConditionalGeneration", "llama", "idefics3"),
    Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text", "qwen3_5"),
    Wrapper("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", "qwen3_5"),
    Wrapper("gemma3", "Gemma3ForConditionalGeneration", "gemma3_text", "gemma3"),
    Wrapper("gemma4", "Gemma4ForConditionalGeneration", "gemma4_text", "gemma4"),
    Wrapper(
        "gemma4_unified", "Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text", "gemma4"
    ),
)

BY_MODEL_TYPE = {family.model_type: family for family in FAMILIES}
BY_WRAPPER_TYPE = {wrapper.model_type: wrapper for wrapper in WRAPPERS}
BY_GGUF_ARCHITECTURE = {
    (family.gguf_architecture, sparse): family
    for family in FAMILIES
    if family.gguf_architecture
    for sparse in {family.has_experts, family.has_experts and not family.optional_experts}
}
"""A file of the architecture `llama` may be dense or have experts, so the key says which."""

ENCODERS = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
"""The types that `models/bert.py` builds, with the start of their architectures' names."""
ENCODER_KINDS = ("Model", "ForSequenceClassification", "ForMaskedLM", "ForPreTraining")

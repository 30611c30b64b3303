"""transformers' own model in fp32, rounded where `precision=fast` rounds a bf16 model."""

import re

import torch
import transformers
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import eager_mask

from dovetail_kernels.reference.attention import bidirectional, causal
from dovetail_kernels.reference.linear import round_to_bf16

_PRODUCTS = {functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__}
_MERGES = {torch.baddbmm, torch.Tensor.add, torch.Tensor.__add__}
_ATTENTION = "rounded"

# The softmax's weights cannot be recorded. If one is near a tie, its head is off by up to one step
# of bf16. Where a rounding is left out, nearly all heads are off.
_TIPPED_ERROR = 2**-7
_TIPPED_SHARE = 0.2


class RoundedModel(TorchFunctionMode):
    """While it is entered, it rounds the input of each product by one of the model's matrices.

    Each value that it rounds must be within `error` of one in `recorded`. Only the newest
    instance can run, since transformers finds the attention function by its name.
    """

    def __init__(self, folder, recorded, error, auto, adapter=None, rounding=None):
        super().__init__()
        self._rounding = rounding or {}
        self._recorded = recorded
        self._error = error
        transformers.AttentionInterface.register(_ATTENTION, self._attend)
        transformers.AttentionMaskInterface.register(_ATTENTION, eager_mask)
        model = auto.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation=_ATTENTION,
            experts_implementation="eager",
        )
        self._head = model.get_output_embeddings()
        self._logit_divisor = getattr(model.config, "logits_scaling", 1.0)
        self._names = {id(matrix): name for name, matrix in model.named_parameters()}
        self._merged = {}
        if adapter:
            import peft

            model = peft.PeftModel.from_pretrained(model, adapter)
        # A bf16 model keeps its adapters in bf16, and in transformers Gemma's factors too.
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if ".lora_" in name or name.endswith("embed_scale"):
                tensor.data.copy_(tensor.bfloat16())
        self._model = model

    def forward(self, tokens):
        """The model's first output: its logits, or the final states if it has no head."""
        with torch.no_grad(), self:
            return self._model(torch.tensor([tokens]), use_cache=False)[0][0]

    def __torch_function__(self, function, types, arguments=(), named=None):
        if function in _PRODUCTS:
            return self._multiply(function, *arguments, **named or {})
        result = function(*arguments, **named or {})
        if function in _MERGES and id(arguments[0]) in self._names:
            # PEFT adds an adapter to the matrices of experts and routers before it multiplies.
            self._merged[id(result)] = (result, arguments[0])
        return result

    def _multiply(self, product, x, weight, *bias, **named):
        whole = weight if weight._base is None else weight._base
        _, stored = self._merged.get(id(whole), (None, whole))
        name = self._names.get(id(stored))
        if name is None or x.numel() == 0:
            return product(x, weight, *bias, **named)
        # The engine divides Granite's final states, where transformers divides its logits.
        divisor = self._logit_divisor if self._head and stored is self._head.weight else 1.0
        inputs = self._as_recorded("inputs", x / divisor, f"The input of {name}")
        rules = (rule for pattern, rule in self._rounding.items() if re.search(pattern, name))
        rounded = next(rules, round_to_bf16)(inputs).float() * divisor
        if stored is whole:
            return product(rounded, weight, *bias, **named)
        # An adapter multiplies inputs that are not rounded.
        base = stored.clone().as_strided(weight.shape, weight.stride(), weight.storage_offset())
        return product(rounded, base, *bias, **named) + product(x, weight - base)

    def _attend(self, module, queries, keys, values, mask, scaling, s_aux=None, **_):
        place = f"in layer {module.layer_idx}"
        queries = self._as_recorded("qkv", queries[0].transpose(0, 1), f"A query {place}")
        keys = self._as_recorded("qkv", keys[0].transpose(0, 1), f"A key {place}")
        values = self._as_recorded("qkv", values[0].transpose(0, 1), f"A value {place}")
        if module.is_causal:
            window = int((mask[0, 0, -1] == 0).sum())
            out = causal(queries, keys, values, window, scaling, s_aux, rounded=True)
        else:
            out = bidirectional(queries, keys, values, rounded=True)
        by_head = out.unflatten(1, (-1, queries.shape[-1]))
        found, errors = self._recorded.nearest("attended", by_head)
        self._check(errors.quantile(1 - _TIPPED_SHARE), f"Attention's result {place}")
        assert errors.max() <= _TIPPED_ERROR, f"A head {place} is off by {errors.max():.1e}."
        return found[None], None

    def _as_recorded(self, kind, x, subject):
        found, errors = self._recorded.nearest(kind, x)
        self._check(errors.max(), subject)
        return found

    def _check(self, error, subject):
        assert error <= self._error, f"{subject} is off by {error:.1e}."

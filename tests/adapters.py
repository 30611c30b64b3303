"""LoRA adapters that PEFT makes and saves, and PEFT's own logits under them."""

import torch
import transformers


def save_adapter(folder, base, seed=0, size=0.3, **config):
    import peft

    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(**config))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # They start as zeros, which would hide everything.
            parameter.data.normal_(std=size)
    model.save_pretrained(folder)
    return folder


def peft_logprobs(base, adapter, tokens, size):
    """The logprob of each token after the first, among the `size` that the tokenizer has."""
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        logits = peft.PeftModel.from_pretrained(model, adapter)(torch.tensor([tokens])).logits[0]
    return logits[:, :size].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]

"""Trains a LoRA adapter with TRL's GRPOTrainer, whose rollouts come from Dovetail.

The reward is the share of an answer that is digits. docs/rl.md has the commands. For each step this
prints the reward, and the gaps between the trainer's logprobs and the server's.
"""

import argparse
import json
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

TOPICS = ["The year was", "The price is", "My number is", "The answer is", "It weighs", "Page"]
GAP = "sampling/sampling_logp_difference"


def digit_share(completions: list[str], **_: Any) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output_dir", help="A folder inside the server's weight_update_dir.")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--temperature", type=float, default=1.0)
    arguments = parser.parse_args()

    config = GRPOConfig(
        output_dir=arguments.output_dir,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=arguments.url,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        max_steps=arguments.steps,
        learning_rate=2e-3,
        lr_scheduler_type="constant",
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=12,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model=arguments.model,
        reward_funcs=digit_share,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": TOPICS}),
        peft_config=LoraConfig(r=8, target_modules="all-linear"),
    )
    trainer.train()
    for entry in trainer.state.log_history:
        if "reward" in entry:
            figures = {"max_gap": entry[f"{GAP}/max"], "mean_gap": entry[f"{GAP}/mean"]}
            print(json.dumps({"step": entry["step"], "reward": entry["reward"], **figures}))


if __name__ == "__main__":
    main()

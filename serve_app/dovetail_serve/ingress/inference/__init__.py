"""vLLM's `/inference/v1/generate`, which takes and gives token ids, for RL trainers."""

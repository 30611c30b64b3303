# Version 0.1.0, commit 16af2c3, wrote output.jsonl with this command:
#   dovetail batch input.jsonl -o output.jsonl --config models.yaml --concurrency 1
device: cpu
kv_cache_gb: 0.25
models:
  - {model: HuggingFaceTB/SmolLM2-135M-Instruct, served_model_name: chat}
  - {model: sentence-transformers/all-MiniLM-L6-v2, served_model_name: embed}
  - {model: cross-encoder/ms-marco-MiniLM-L6-v2, served_model_name: rerank}

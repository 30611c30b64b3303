# dovetail serve --config examples/rag.yaml, and then python examples/rag.py
max_queued_requests: 512 # A setting out here is shared, unless a model has its own.

models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served_model_name: chat
    max_model_len: 4096
  - model: sentence-transformers/all-MiniLM-L6-v2
    served_model_name: embed
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    served_model_name: rerank
    min_replicas: 0 # It stops after five idle minutes, and the next request starts it again.

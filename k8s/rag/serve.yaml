proxy_location: HeadOnly # A proxy on an engine's node would take its streams down with that node.
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: dovetail
    import_path: dovetail_serve:app
    args: # These are shared, unless a model has its own.
      device: cpu
      num_cpus: 2
      threads: 2
      kv_cache_gb: 0.25
      max_replicas: 2
      upscale_delay_s: 15
      drain_timeout_s: 120
      models:
        - model: HuggingFaceTB/SmolLM2-360M-Instruct
          served_model_name: chat
          max_model_len: 4096
          num_cpus: 4
          threads: 3 # Leaves a core for Ray.
          kv_cache_gb: 5
          max_replicas: 4
          # lora_dir: /cache/adapters # Every pod has this volume. Make the folder first.
        - model: sentence-transformers/all-MiniLM-L6-v2
          served_model_name: embed
          target_queue_depth: 256 # Each text counts, and takes a few milliseconds.
        - model: cross-encoder/ms-marco-MiniLM-L6-v2
          served_model_name: rerank
          target_queue_depth: 256
    deployments:
      # After an edit of args, old engines serve until new pods are ready. Use 0 if none can be added.
      - {name: Engine-chat, max_surge_percent: 25}
      - {name: Engine-embed, max_surge_percent: 25}
      - {name: Engine-rerank, max_surge_percent: 25}

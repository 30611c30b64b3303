proxy_location: HeadOnly # A proxy on an engine's node would take its streams down with that node.
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: dovetail
    import_path: dovetail_serve:app
    args: # Any setting of docs/settings.md, but host, port and api_key.
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      device: cpu
      max_model_len: 4096
      num_cpus: 4
      threads: 3 # Leaves a core for Ray.
      kv_cache_gb: 5
      # With slow Python plug-ins, a pool of actors samples the rows that use them:
      # logits_processors: my_plugins:my_rule
      # sampler_workers: 2
      min_replicas: 1
      max_replicas: 4
      target_queue_depth: 16
      upscale_delay_s: 15
      downscale_delay_s: 300
      drain_timeout_s: 120
    deployments:
      # After an edit of args, old engines serve until new pods are ready. Use 0 if none can be added.
      - {name: Engine, max_surge_percent: 25}

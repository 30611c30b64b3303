proxy_location: HeadOnly # A proxy on an engine's node would take its streams down with that node.
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: dovetail
    import_path: dovetail_serve:app
    args: # Any setting of docs/settings.md, but host, port and api_key.
      model: HuggingFaceTB/SmolLM3-3B
      device: cuda # Not auto: no GPU has joined the cluster when the application is built.
      max_model_len: 16384
      num_cpus: 4
      num_gpus: 1
      threads: 3
      gpu_memory_utilization: 0.9
      max_batch_size: 64
      ingress_replicas: 2
      min_replicas: 1
      max_replicas: 4
      target_queue_depth: 48
      upscale_delay_s: 15
      downscale_delay_s: 600
      drain_timeout_s: 120
    deployments:
      # After an edit of args, old engines serve until new pods are ready. Use 0 if none can be added.
      - {name: Engine, max_surge_percent: 25}

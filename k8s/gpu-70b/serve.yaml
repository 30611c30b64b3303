proxy_location: HeadOnly # A proxy on an engine's node would take its streams down with that node.
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: dovetail
    import_path: dovetail_serve:app
    args: # Any setting of docs/settings.md, but host, port and api_key.
      model: meta-llama/Llama-3.3-70B-Instruct # It is gated, so the secret needs a hub-token.
      device: cuda # Not auto: no GPU has joined the cluster when the application is built.
      tensor_parallel_size: 4 # For cards of 80 GB. Each holds 33 GiB of the weights.
      max_model_len: 32768
      num_cpus: 4 # These three are for each rank.
      num_gpus: 1
      threads: 3
      gpu_memory_utilization: 0.9
      max_batch_size: 64
      ingress_replicas: 2
      min_replicas: 1
      max_replicas: 2
      target_queue_depth: 48
      upscale_delay_s: 15
      downscale_delay_s: 1800
      drain_timeout_s: 120
    deployments:
      # After an edit of args, old engines serve until new pods are ready. Use 0 if none can be added.
      - {name: Engine, max_surge_percent: 25}

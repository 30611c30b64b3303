# On a running cluster: serve deploy examples/serve.yaml
# With no cluster, the variable keeps the Ray that starts on loopback:
#   RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 serve run examples/serve.yaml
http_options: # These apply only if Serve is not running yet. Otherwise it keeps its host and port.
  host: 127.0.0.1 # Without this, a Serve YAML listens on all interfaces.
  port: 8000

applications:
  - name: dovetail
    import_path: dovetail_serve:app
    args: # Any setting of docs/settings.md, but host and port.
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      max_model_len: 4096

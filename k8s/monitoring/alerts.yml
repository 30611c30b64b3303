# docs/operations.md says what to do about each.
groups:
  - name: dovetail
    rules:
      - alert: DovetailDown
        expr: up{job="dovetail"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      # With min_replicas at 0, having no replica is a fault only once requests are refused.
      - alert: DovetailNoReplica
        expr: |
          max by (model_name) (dovetail_replicas) == 0
          and (
            max by (model_name) (dovetail_min_replicas) > 0
            or
            sum by (model_name) (rate(dovetail_requests_rejected_total{reason="no_replica"}[5m])) > 0
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} needs an engine replica, and has none."

      - alert: DovetailErrors
        expr: |
          sum by (model_name) (rate(dovetail_http_responses_total{status="5xx"}[5m]))
          /
          sum by (model_name) (rate(dovetail_http_responses_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 2% of the requests to {{ $labels.model_name }} fail."

      - alert: DovetailQueueFull
        expr: |
          sum by (model_name) (rate(dovetail_requests_rejected_total{reason="queue_full"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} keeps answering 429."

      - alert: DovetailSlowFirstToken
        expr: |
          histogram_quantile(
            0.95, sum by (model_name, le) (rate(dovetail_time_to_first_token_seconds_bucket[5m]))
          ) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 to {{ $labels.model_name }} waits over 10 s for a token."

      - alert: DovetailPreempting
        expr: sum by (model_name) (rate(dovetail_num_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} keeps running out of KV cache."

      - alert: DovetailLosingReplicas
        expr: sum by (model_name) (rate(dovetail_streams_resumed_total[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Streams of {{ $labels.model_name }} keep moving off lost replicas."

      - alert: DovetailSamplerRestarts
        expr: sum by (model_name) (increase(dovetail_sampler_restarts_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "Sampler workers of {{ $labels.model_name }} keep restarting."

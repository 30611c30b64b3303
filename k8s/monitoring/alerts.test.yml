# promtool test rules alerts.test.yml
# In each case the model `bad` must raise the alert, and the others must not. Samples are a minute apart.
rule_files:
  - alerts.yml

tests:
  - name: a lasting outage alerts, and one missed scrape or another job does not
    interval: 1m
    input_series:
      - {series: 'up{job="dovetail", instance="bad"}', values: 1 0 0 0}
      - {series: 'up{job="dovetail", instance="blip"}', values: 1 1 1 0}
      - {series: 'up{job="other", instance="other"}', values: 0 0 0 0}
    alert_rule_test:
      - eval_time: 3m
        alertname: DovetailDown
        exp_alerts:
          - exp_labels: {severity: critical, job: dovetail, instance: bad}
            exp_annotations: {summary: bad does not answer scrapes.}

  - name: no replica alerts below min_replicas, even if clients give up before they are refused
    interval: 1m
    input_series:
      - {series: 'dovetail_replicas{model_name="bad"}', values: 0x5}
      - {series: 'dovetail_min_replicas{model_name="bad"}', values: 1x5}
      - {series: 'dovetail_requests_rejected_total{model_name="bad", reason="no_replica"}', values: 0x5}
      - {series: 'dovetail_replicas{model_name="restarting"}', values: 1 1 1 1 0 0}
      - {series: 'dovetail_min_replicas{model_name="restarting"}', values: 1x5}
    alert_rule_test:
      - eval_time: 5m
        alertname: DovetailNoReplica
        exp_alerts:
          - exp_labels: {severity: critical, model_name: bad}
            exp_annotations: {summary: "bad needs an engine replica, and has none."}

  - name: with min_replicas at 0, no replica alerts only while requests are refused
    interval: 1m
    input_series:
      - {series: 'dovetail_min_replicas{model_name="bad"}', values: 0x5}
      - {series: 'dovetail_min_replicas{model_name="asleep"}', values: 0x5}
      - {series: 'dovetail_replicas{model_name="bad"}', values: 0x5}
      - {series: 'dovetail_requests_rejected_total{model_name="bad", reason="no_replica"}', values: 0+1x5}
      - {series: 'dovetail_replicas{model_name="asleep"}', values: 0x5}
      - {series: 'dovetail_requests_rejected_total{model_name="asleep", reason="no_replica"}', values: 7x5}
      - {series: 'dovetail_replicas{model_name="back"}', values: 0 0 0 0 1 1}
      - {series: 'dovetail_requests_rejected_total{model_name="back", reason="no_replica"}', values: 0 1 2 3 3 3}
    alert_rule_test:
      - eval_time: 5m
        alertname: DovetailNoReplica
        exp_alerts:
          - exp_labels: {severity: critical, model_name: bad}
            exp_annotations: {summary: "bad needs an engine replica, and has none."}

  - name: 3% of 5xx alerts, and 1%, the callers' own errors or silence do not
    interval: 1m
    input_series:
      - {series: 'dovetail_http_responses_total{model_name="bad", status="2xx"}', values: 0+97x10}
      - {series: 'dovetail_http_responses_total{model_name="bad", status="5xx"}', values: 0+3x10}
      - {series: 'dovetail_http_responses_total{model_name="fine", status="2xx"}', values: 0+49x10}
      - {series: 'dovetail_http_responses_total{model_name="fine", status="4xx"}', values: 0+50x10}
      - {series: 'dovetail_http_responses_total{model_name="fine", status="5xx"}', values: 0+1x10}
      - {series: 'dovetail_http_responses_total{model_name="idle", status="5xx"}', values: 0x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: DovetailErrors
        exp_alerts:
          - exp_labels: {severity: critical, model_name: bad}
            exp_annotations: {summary: Over 2% of the requests to bad fail.}

  - name: lasting 429s alert, and one burst or 503s do not
    interval: 1m
    input_series:
      - {series: 'dovetail_requests_rejected_total{model_name="bad", reason="queue_full"}', values: 0+1x15}
      - {series: 'dovetail_requests_rejected_total{model_name="burst", reason="queue_full"}', values: 0x12 500x2}
      - {series: 'dovetail_requests_rejected_total{model_name="down", reason="no_replica"}', values: 0+1x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: DovetailQueueFull
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations: {summary: bad keeps answering 429.}

  - name: a tenth of first tokens past 10 s alerts, and a fiftieth does not
    interval: 1m
    input_series:
      - {series: 'dovetail_time_to_first_token_seconds_bucket{model_name="bad", le="10.0"}', values: 0+90x15}
      - {series: 'dovetail_time_to_first_token_seconds_bucket{model_name="bad", le="20.0"}', values: 0+100x15}
      - {series: 'dovetail_time_to_first_token_seconds_bucket{model_name="bad", le="+Inf"}', values: 0+100x15}
      - {series: 'dovetail_time_to_first_token_seconds_bucket{model_name="fine", le="10.0"}', values: 0+98x15}
      - {series: 'dovetail_time_to_first_token_seconds_bucket{model_name="fine", le="20.0"}', values: 0+100x15}
      - {series: 'dovetail_time_to_first_token_seconds_bucket{model_name="fine", le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: DovetailSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations: {summary: One request in 20 to bad waits over 10 s for a token.}

  - name: preemptions add up over replicas
    interval: 1m
    input_series:
      - {series: 'dovetail_num_preemptions_total{model_name="bad", replica="a"}', values: 0+4x15}
      - {series: 'dovetail_num_preemptions_total{model_name="bad", replica="b"}', values: 0+4x15}
      - {series: 'dovetail_num_preemptions_total{model_name="fine", replica="c"}', values: 0+4x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: DovetailPreempting
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations: {summary: bad keeps running out of KV cache.}

  - name: a replica lost every seven minutes alerts, and a single loss does not
    interval: 1m
    input_series:
      - {series: 'dovetail_streams_resumed_total{model_name="bad"}', values: 0 16x6 32x6 48x6 64x6}
      - {series: 'dovetail_streams_resumed_total{model_name="once"}', values: 0x20 16x7}
    alert_rule_test:
      - eval_time: 28m
        alertname: DovetailLosingReplicas
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations: {summary: Streams of bad keep moving off lost replicas.}

  - name: repeated sampler restarts alert, and a single one does not
    interval: 1m
    input_series:
      - {series: 'dovetail_sampler_restarts_total{model_name="bad"}', values: 0x10 1+1x4}
      - {series: 'dovetail_sampler_restarts_total{model_name="once"}', values: 0x10 1x4}
    alert_rule_test:
      - eval_time: 15m
        alertname: DovetailSamplerRestarts
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations: {summary: Sampler workers of bad keep restarting.}

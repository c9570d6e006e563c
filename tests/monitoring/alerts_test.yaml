# Unit tests for `promtool test rules`. Each alert fires for the job "bad", and not for "good".
rule_files: [../../charts/launch-server/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: A server that has gone is down, but one that has scaled to zero or is not ours is not
    interval: 1m
    input_series:
      - {series: 'up{job="bad", instance="a"}', values: 1x5 0x30}
      - {series: 'launch_server_build_info{job="bad", instance="a"}', values: 1x5 stale}
      - {series: 'up{job="good", instance="b"}', values: 1x5 0 stale}
      - {series: 'launch_server_build_info{job="good", instance="b"}', values: 1x5 stale}
      - {series: 'up{job="database", instance="c"}', values: 0x35}
    alert_rule_test:
      - {alertname: LaunchServerDown, eval_time: 8m}
      - alertname: LaunchServerDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad, instance: a}
            exp_annotations: {summary: a has stopped answering scrapes.}

  - name: A start may take ten minutes
    interval: 1m
    input_series:
      - series: 'launch_server_ready{job="bad", instance="a"}'
        values: 0x20
      - series: 'launch_server_ready{job="good", instance="a"}'
        values: 0x10 1x10
    alert_rule_test:
      - alertname: LaunchServerNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, instance: a}
            exp_annotations:
              summary: a is not ready. Its /startup says why.

  - name: Only the server's own errors count
    interval: 1m
    input_series:
      - series: 'launch_server_http_responses_total{job="bad", status="200"}'
        values: 0+90x20
      - series: 'launch_server_http_responses_total{job="bad", status="503"}'
        values: 0+10x20
      - series: 'launch_server_http_responses_total{job="good", status="400"}'
        values: 0+99x20
      - series: 'launch_server_http_responses_total{job="good", status="500"}'
        values: 0+1x20
    alert_rule_test:
      - alertname: LaunchServerErrorResponses
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad}
            exp_annotations:
              summary: 10% of the responses of bad are 5xx.

  - name: An abort is not a failure
    interval: 1m
    input_series:
      - series: 'launch_server_requests_finished_total{job="bad", model_name="m", reason="stop"}'
        values: 0+80x20
      - series: 'launch_server_requests_finished_total{job="bad", model_name="m", reason="error"}'
        values: 0+20x20
      - series: 'launch_server_requests_finished_total{job="good", model_name="m", reason="abort"}'
        values: 0+50x20
      - series: 'launch_server_requests_finished_total{job="good", model_name="m", reason="error"}'
        values: 0x20
    alert_rule_test:
      - alertname: LaunchServerSequencesFail
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad, model_name: m}
            exp_annotations:
              summary: 20% of the sequences of m fail.

  - name: A few long waits are allowed
    interval: 1m
    input_series:
      - series: 'launch_server_queue_time_seconds_bucket{job="bad", model_name="m", le="10.0"}'
        values: 0+90x20
      - series: 'launch_server_queue_time_seconds_bucket{job="bad", model_name="m", le="25.0"}'
        values: 0+100x20
      - series: 'launch_server_queue_time_seconds_bucket{job="bad", model_name="m", le="+Inf"}'
        values: 0+100x20
      - series: 'launch_server_queue_time_seconds_bucket{job="good", model_name="m", le="10.0"}'
        values: 0+99x20
      - series: 'launch_server_queue_time_seconds_bucket{job="good", model_name="m", le="25.0"}'
        values: 0+100x20
      - series: 'launch_server_queue_time_seconds_bucket{job="good", model_name="m", le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - alertname: LaunchServerLongQueue
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m}
            exp_annotations:
              summary: Over 5% of the requests for m wait more than 10 s in the queue.

  - name: A rare preemption is allowed
    interval: 1m
    input_series:
      - series: 'launch_server_preemptions_total{job="bad", instance="a", model_name="m"}'
        values: 0+30x20
      - series: 'launch_server_preemptions_total{job="good", instance="a", model_name="m"}'
        values: 0+1x20
    alert_rule_test:
      - alertname: LaunchServerPreempting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, instance: a, model_name: m}
            exp_annotations:
              summary: The KV pool of m on a is too small for its load.

  - name: The KV pool fills most of a healthy device
    interval: 1m
    input_series:
      - series: 'launch_server_rank_memory_device_reserved_bytes{job="bad", instance="a", rank="1"}'
        values: 99x20
      - series: 'launch_server_rank_memory_device_capacity_bytes{job="bad", instance="a", rank="1"}'
        values: 100x20
      - series: 'launch_server_rank_memory_device_reserved_bytes{job="good", instance="a", rank="1"}'
        values: 90x20
      - series: 'launch_server_rank_memory_device_capacity_bytes{job="good", instance="a", rank="1"}'
        values: 100x20
    alert_rule_test:
      - alertname: LaunchServerDeviceMemoryFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, instance: a, rank: "1"}
            exp_annotations:
              summary: Rank 1 on a holds over 97% of its GPU's memory.

  - name: An old failure is forgotten
    interval: 1m
    input_series:
      - series: 'launch_server_model_load_failures_total{job="bad", instance="a", model_name="m"}'
        values: 0x20 1x5
      - series: 'launch_server_model_load_failures_total{job="good", instance="a", model_name="m"}'
        values: 0 1x25
    alert_rule_test:
      - alertname: LaunchServerModelLoadsFail
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, instance: a, model_name: m}
            exp_annotations:
              summary: m failed to load on a.

  - name: One burst of retries is allowed
    interval: 1m
    input_series:
      - series: 'launch_server_download_retries_total{job="bad", instance="a"}'
        values: 0+3x20
      - series: 'launch_server_download_retries_total{job="good", instance="a"}'
        values: 0 40x20
    alert_rule_test:
      - alertname: LaunchServerDownloadsRetry
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, instance: a}
            exp_annotations:
              summary: a keeps retrying its downloads.

  - name: One damaged entry is allowed
    interval: 1m
    input_series:
      - series: 'launch_server_saved_prefix_errors_total{job="bad", instance="a"}'
        values: 0+1x40
      - series: 'launch_server_saved_prefix_errors_total{job="good", instance="a"}'
        values: 0 1x40
    alert_rule_test:
      - alertname: LaunchServerSavedPrefixesFail
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, instance: a}
            exp_annotations:
              summary: a keeps failing to read or write its saved prefixes.

  - name: Versions may differ during a rollout
    interval: 1m
    input_series:
      - series: 'launch_server_weight_version_info{job="bad", model_name="m", instance="a", weight_version="1"}'
        values: 1x40
      - series: 'launch_server_weight_version_info{job="bad", model_name="m", instance="b", weight_version="2"}'
        values: 1x40
      - series: 'launch_server_weight_version_info{job="good", model_name="m", instance="a", weight_version="2"}'
        values: 1x40
      - series: 'launch_server_weight_version_info{job="good", model_name="m", instance="b", weight_version="1"}'
        values: 1x10 stale
      - series: 'launch_server_weight_version_info{job="good", model_name="m", instance="b", weight_version="2"}'
        values: _x11 1x30
    alert_rule_test:
      - alertname: LaunchServerWeightVersionsDiffer
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad, model_name: m}
            exp_annotations:
              summary: The replicas of m serve 2 weight versions.

# Prometheus alert rules for launch-server. docs/guides/monitoring.md says what to do about each.
# No rule fires for a service that has scaled to zero, since Prometheus then has no target.
groups:
  - name: launch-server
    rules:
      - alert: LaunchServerDown
        expr: up == 0 and on (job, instance) last_over_time(launch_server_build_info[6h])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stopped answering scrapes."

      - alert: LaunchServerNotReady
        expr: launch_server_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /startup says why."

      - alert: LaunchServerErrorResponses
        expr: |
          sum by (namespace, job) (rate(launch_server_http_responses_total{status=~"5.."}[5m]))
            / sum by (namespace, job) (rate(launch_server_http_responses_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the responses of {{ $labels.job }} are 5xx."

      # A stream that fails has already sent the status 200, so the rule above misses it.
      - alert: LaunchServerSequencesFail
        expr: |
          sum by (namespace, job, model_name) (rate(launch_server_requests_finished_total{reason="error"}[5m]))
            / sum by (namespace, job, model_name) (rate(launch_server_requests_finished_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the sequences of {{ $labels.model_name }} fail."

      - alert: LaunchServerLongQueue
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, model_name, le) (rate(launch_server_queue_time_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model_name }} wait more than 10 s in the queue."

      - alert: LaunchServerPreempting
        expr: rate(launch_server_preemptions_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The KV pool of {{ $labels.model_name }} on {{ $labels.instance }} is too small for its load."

      - alert: LaunchServerDeviceMemoryFull
        expr: |
          launch_server_rank_memory_device_reserved_bytes
            / launch_server_rank_memory_device_capacity_bytes > 0.97
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.instance }} holds over 97% of its GPU's memory."

      - alert: LaunchServerModelLoadsFail
        expr: increase(launch_server_model_load_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} failed to load on {{ $labels.instance }}."

      - alert: LaunchServerDownloadsRetry
        expr: increase(launch_server_download_retries_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps retrying its downloads."

      - alert: LaunchServerSavedPrefixesFail
        expr: increase(launch_server_saved_prefix_errors_total[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps failing to read or write its saved prefixes."

      - alert: LaunchServerWeightVersionsDiffer
        expr: |
          count by (namespace, job, model_name) (
            count by (namespace, job, model_name, weight_version) (launch_server_weight_version_info)) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The replicas of {{ $labels.model_name }} serve {{ $value }} weight versions."

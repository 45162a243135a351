# Prometheus alerts for trueup. Add this file to `rule_files`, or its `groups` to a PrometheusRule's `spec`.
# Scrape the Pushgateway with `honor_labels: true`. docs/runbook.md says what to do about each.
groups:
  - name: trueup
    rules:
      - alert: TrueupDrift
        expr: trueup_drift_documents > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.name }}: {{ $value | humanize }} documents in the index differ from the source"
          description: The last report names the likely causes and the next command.

      # A run that repaired everything reports the lag that it removed, so drift must remain too.
      - alert: TrueupLag
        expr: trueup_lag_max_seconds > 3600 and trueup_drift_documents > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.name }}: the index lacked a change that was {{ $value | humanizeDuration }} old"
          description: The indexer has stopped, or has lost changes. The last report shows when.

      # A success is a verdict on the whole alias, even one of drift. Two missed runs are too many.
      - alert: TrueupNoSuccessfulRun
        expr: time() - trueup_last_success_timestamp_seconds > 2 * trueup_run_interval_seconds
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }}: no verdict for {{ $value | humanizeDuration }}"
          description: The job is not running, or its runs end as incomplete. Nothing is checking the index.

      - alert: TrueupNeverSucceeded
        expr: trueup_last_run_timestamp_seconds{mode!="sync"} unless trueup_last_success_timestamp_seconds
        for: 6h
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }}: no run has reached a verdict"
          description: The last report gives the error.

      # A running sync pushes every 10 seconds, with the label mode="sync".
      - alert: TrueupSyncStopped
        expr: time() - trueup_last_run_timestamp_seconds > 300 and trueup_run_in_progress == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }}: sync has stopped pushing its metrics"
          description: It was killed, or it cannot reach the Pushgateway.

      - alert: TrueupSyncRefused
        expr: trueup_refusals{mode="sync"} > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.name }}: a guard has refused writes of sync"
          description: Its log and its report name the guard and the cause.

      - alert: TrueupInvalidationsPending
        expr: trueup_invalidations_pending > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.name }}: {{ $value | humanize }} ids await their Redis invalidation"
          description: Redis is down or rejects the commands, so the cache may serve old documents.

      # With several jobs, repeat this rule with {name="..."} for each.
      - alert: TrueupSilent
        expr: absent(trueup_last_run_timestamp_seconds)
        for: 26h
        labels:
          severity: critical
        annotations:
          summary: No trueup job has sent metrics
          description: The job cannot start or cannot reach the Pushgateway, or the Pushgateway has lost its data.

# promtool test rules cron/alerts/rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 5m

tests:
  - name: drift alerts until it is repaired, and lag alerts only with it
    interval: 5m
    input_series:
      - {series: 'trueup_drift_documents{name="products"}', values: 0 875 875 0}
      - {series: 'trueup_lag_max_seconds{name="products"}', values: 0 60 7200 7200}
    alert_rule_test:
      - {eval_time: 0m, alertname: TrueupDrift}
      - eval_time: 5m
        alertname: TrueupDrift
        exp_alerts:
          - exp_labels: {name: products, severity: warning}
            exp_annotations:
              summary: "products: 875 documents in the index differ from the source"
              description: The last report names the likely causes and the next command.
      - {eval_time: 5m, alertname: TrueupLag}
      - eval_time: 10m
        alertname: TrueupLag
        exp_alerts:
          - exp_labels: {name: products, severity: warning}
            exp_annotations:
              summary: "products: the index lacked a change that was 2h 0m 0s old"
              description: The indexer has stopped, or has lost changes. The last report shows when.
      - {eval_time: 15m, alertname: TrueupDrift}
      - {eval_time: 15m, alertname: TrueupLag}

  - name: failed runs do not count as successes, and each job has its own interval
    interval: 5m
    input_series:
      - {series: 'trueup_last_success_timestamp_seconds{name="hourly"}', values: 0x120}
      - {series: 'trueup_last_run_timestamp_seconds{name="hourly"}', values: 0+300x120}
      - {series: 'trueup_run_interval_seconds{name="hourly"}', values: 3600x120}
      - {series: 'trueup_last_success_timestamp_seconds{name="daily"}', values: 0x120}
      - {series: 'trueup_run_interval_seconds{name="daily"}', values: 86400x120}
    alert_rule_test:
      - {eval_time: 2h, alertname: TrueupNoSuccessfulRun}
      - eval_time: 3h
        alertname: TrueupNoSuccessfulRun
        exp_alerts:
          - exp_labels: {name: hourly, severity: critical}
            exp_annotations:
              summary: "hourly: no verdict for 3h 0m 0s"
              description: The job is not running, or its runs end as incomplete. Nothing is checking the index.
      - {eval_time: 9h, alertname: TrueupNeverSucceeded}

  - name: a job that has only ever failed alerts
    interval: 5m
    input_series:
      - {series: 'trueup_last_run_timestamp_seconds{name="products"}', values: 0x400}
    alert_rule_test:
      - {eval_time: 5h, alertname: TrueupNeverSucceeded}
      - eval_time: 7h
        alertname: TrueupNeverSucceeded
        exp_alerts:
          - exp_labels: {name: products, severity: critical}
            exp_annotations:
              summary: "products: no run has reached a verdict"
              description: The last report gives the error.
      - {eval_time: 27h, alertname: TrueupSilent}

  - name: a sync alerts when it is killed, refused or cannot invalidate, and needs no verdict
    interval: 5m
    input_series:
      - {series: 'trueup_last_run_timestamp_seconds{name="killed", mode="sync"}', values: 0 300 600x100}
      - {series: 'trueup_run_in_progress{name="killed", mode="sync"}', values: 1x100}
      - {series: 'trueup_last_run_timestamp_seconds{name="ended", mode="sync"}', values: 0x100}
      - {series: 'trueup_run_in_progress{name="ended", mode="sync"}', values: 0x100}
      - {series: 'trueup_refusals{name="ended", mode="sync"}', values: 0 1}
      - {series: 'trueup_invalidations_pending{name="ended", mode="sync"}', values: 7x100}
    alert_rule_test:
      - {eval_time: 10m, alertname: TrueupSyncStopped}
      - eval_time: 20m
        alertname: TrueupSyncStopped
        exp_alerts:
          - exp_labels: {name: killed, mode: sync, severity: critical}
            exp_annotations:
              summary: "killed: sync has stopped pushing its metrics"
              description: It was killed, or it cannot reach the Pushgateway.
      - eval_time: 5m
        alertname: TrueupSyncRefused
        exp_alerts:
          - exp_labels: {name: ended, mode: sync, severity: critical}
            exp_annotations:
              summary: "ended: a guard has refused writes of sync"
              description: Its log and its report name the guard and the cause.
      - {eval_time: 10m, alertname: TrueupInvalidationsPending}
      - eval_time: 20m
        alertname: TrueupInvalidationsPending
        exp_alerts:
          - exp_labels: {name: ended, mode: sync, severity: warning}
            exp_annotations:
              summary: "ended: 7 ids await their Redis invalidation"
              description: Redis is down or rejects the commands, so the cache may serve old documents.
      - {eval_time: 7h, alertname: TrueupNeverSucceeded}

  - name: silence alerts
    interval: 5m
    alert_rule_test:
      - {eval_time: 25h, alertname: TrueupSilent}
      - eval_time: 27h
        alertname: TrueupSilent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No trueup job has sent metrics
              description: The job cannot start or cannot reach the Pushgateway, or the Pushgateway has lost its data.

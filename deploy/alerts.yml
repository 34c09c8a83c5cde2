# Prometheus alert rules for the /metrics of `queue web`, scraped as the job "queued".
# List this file under rule_files, and set the thresholds to suit your tasks.
groups:
  - name: queued
    rules:
      - alert: QueuedUnreachable
        expr: up{job="queued"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "queue web is down, or cannot reach its database."

      - alert: QueuedNoProcessor
        expr: >-
          queued_processors == 0 and on (job, instance)
          (queued_oldest_wait_seconds > 300 or queued_schedule_overdue_seconds > 300)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Tasks or ticks are due, and no processor is running."

      - alert: QueuedWorkStalled
        expr: 'queued_problems{kind!="overdue"} > 0'
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Work is not getting done ({{ $labels.kind }}). `queue health` says why."

      - alert: QueuedScheduleOverdue
        expr: queued_schedule_overdue_seconds > 300
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The schedule {{ $labels.schedule }} has not fired on time."

      # This suits schedules that run at least daily. Leave slower ones out by their label.
      - alert: QueuedScheduleNotSucceeding
        expr: time() - (queued_schedule_last_success_timestamp_seconds > 0) > 26 * 3600
        labels: { severity: warning }
        annotations:
          summary: "No task of the schedule {{ $labels.schedule }} has succeeded for over a day."

      - alert: QueuedFinalErrors
        expr: increase(queued_final_errors_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Tasks in {{ $labels.category }} have failed for good. `queue errors` says why."

      - alert: QueuedCategoryHeld
        expr: queued_blocked{reason="held"} > 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "A failed task blocks {{ $labels.category }}. Retry or cancel it."

      - alert: QueuedFallingBehind
        expr: >-
          queued_oldest_wait_seconds > 1800
          unless ignoring (reason) queued_blocked{reason="window"} > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A task in {{ $labels.category }} has waited for over half an hour."

      - alert: QueuedTrialsFailing
        expr: >-
          sum without (outcome) (rate(queued_outcomes_total{outcome="failed"}[10m]))
          / sum without (outcome) (rate(queued_outcomes_total[10m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over a tenth of the trials in {{ $labels.category }} fail."

      - alert: QueuedServiceSlower
        expr: >-
          histogram_quantile(0.95, rate(queued_service_run_seconds_bucket[15m])) > 1
          and histogram_quantile(0.95, rate(queued_service_run_seconds_bucket[15m]))
          > 3 * histogram_quantile(0.95, rate(queued_service_run_seconds_bucket[6h] offset 1h))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} takes over three times as long as it did."

      - alert: QueuedServiceFailing
        expr: >-
          rate(queued_service_failures_total[10m]) / rate(queued_service_run_seconds_count[10m]) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Most runs of {{ $labels.service }} fail."

      - alert: QueuedEventsUnsent
        expr: queued_unsent_events > 0 and deriv(queued_unsent_events[10m]) >= 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Events are not reaching RabbitMQ."

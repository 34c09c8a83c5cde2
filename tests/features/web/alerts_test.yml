# For `promtool test rules`: each alert fires when it should, and no other does.
rule_files: [../../../deploy/alerts.yml]
tests:
  - name: a healthy queue, with a backlog behind a closed window
    interval: 1m
    input_series:
      - { series: 'up{job="queued"}', values: 1x40 }
      - { series: queued_processors, values: 1x40 }
      - { series: queued_unsent_events, values: 4000-100x40 }
      - { series: 'queued_oldest_wait_seconds{category="night"}', values: 9000x40 }
      - { series: 'queued_blocked{category="night",reason="window"}', values: 1x40 }
      - { series: 'queued_blocked{category="night",reason="held"}', values: 0x40 }
      - { series: 'queued_outcomes_total{category="other",outcome="failed"}', values: 0+1x40 }
      - { series: 'queued_outcomes_total{category="other",outcome="completed"}', values: 0+99x40 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 40m, exp_samples: [] }

  - name: everything wrong
    interval: 1m
    input_series:
      - { series: 'up{job="queued"}', values: 0x40 }
      - { series: queued_processors, values: 0x40 }
      - { series: queued_unsent_events, values: 7x40 }
      - { series: 'queued_oldest_wait_seconds{category="other"}', values: 9000x40 }
      - { series: 'queued_blocked{category="other",reason="window"}', values: 0x40 }
      - { series: 'queued_blocked{category="other",reason="held"}', values: 1x40 }
      - { series: 'queued_outcomes_total{category="other",outcome="failed"}', values: 0+20x40 }
      - { series: 'queued_outcomes_total{category="other",outcome="completed"}', values: 0+80x40 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="QueuedUnreachable"}', value: 1 }
          - { labels: '{alertname="QueuedNoProcessor"}', value: 1 }
          - { labels: '{alertname="QueuedCategoryHeld"}', value: 1 }
          - { labels: '{alertname="QueuedFallingBehind"}', value: 1 }
          - { labels: '{alertname="QueuedTrialsFailing"}', value: 1 }
          - { labels: '{alertname="QueuedEventsUnsent"}', value: 1 }

  - name: one service becomes slow, one fails, and one was always slow
    interval: 1m
    input_series:
      - { series: 'queued_service_run_seconds_bucket{service="slower",le="0.5"}', values: 0+10x120 1200x40 }
      - { series: 'queued_service_run_seconds_bucket{service="slower",le="10.0"}', values: 0+10x161 }
      - { series: 'queued_service_run_seconds_bucket{service="slower",le="+Inf"}', values: 0+10x161 }
      - { series: 'queued_service_run_seconds_bucket{service="slow",le="0.5"}', values: 0x161 }
      - { series: 'queued_service_run_seconds_bucket{service="slow",le="10.0"}', values: 0+10x161 }
      - { series: 'queued_service_run_seconds_bucket{service="slow",le="+Inf"}', values: 0+10x161 }
      - { series: 'queued_service_run_seconds_count{service="slow"}', values: 0+10x161 }
      - { series: 'queued_service_failures_total{service="slow"}', values: 0+1x161 }
      - { series: 'queued_service_run_seconds_count{service="broken"}', values: 0+10x161 }
      - { series: 'queued_service_failures_total{service="broken"}', values: 0+9x161 }
    promql_expr_test:
      - expr: count by (alertname, service) (ALERTS{alertstate="firing"})
        eval_time: 160m
        exp_samples:
          - { labels: '{alertname="QueuedServiceSlower",service="slower"}', value: 1 }
          - { labels: '{alertname="QueuedServiceFailing",service="broken"}', value: 1 }

  - name: a dead processor whose only work comes from schedules
    interval: 1m
    input_series:
      - { series: queued_processors, values: 0x40 }
      - { series: 'queued_oldest_wait_seconds{category="other"}', values: 0x40 }
      - { series: 'queued_problems{kind="overdue"}', values: 0x15 1x25 }
      - { series: 'queued_schedule_overdue_seconds{schedule="import"}', values: 0x10 0+60x30 }
      - { series: 'queued_schedule_overdue_seconds{schedule="other"}', values: 0x40 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 14m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="QueuedNoProcessor"}', value: 1 }
          - { labels: '{alertname="QueuedScheduleOverdue"}', value: 1 }

  - name: a hung task, one final error, and a nightly schedule that has stopped succeeding
    interval: 1m
    input_series:
      - { series: 'queued_problems{kind="hung"}', values: 1x1620 }
      - { series: 'queued_final_errors_total{category="mail"}', values: 57x1610 58x10 }
      - { series: 'queued_final_errors_total{category="other"}', values: 3x1620 }
      - { series: 'queued_schedule_last_success_timestamp_seconds{schedule="import"}', values: 60x1620 }
      - { series: 'queued_schedule_last_success_timestamp_seconds{schedule="fine"}', values: 86460x1620 }
      - { series: 'queued_schedule_last_success_timestamp_seconds{schedule="new"}', values: 0x1620 }
    promql_expr_test:
      - expr: count by (alertname, category, schedule) (ALERTS{alertstate="firing"})
        eval_time: 27h
        exp_samples:
          - { labels: '{alertname="QueuedWorkStalled"}', value: 1 }
          - { labels: '{alertname="QueuedFinalErrors",category="mail"}', value: 1 }
          - { labels: '{alertname="QueuedScheduleNotSucceeding",schedule="import"}', value: 1 }

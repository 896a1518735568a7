rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: A finding alerts in its own words until it ends, and one that only informs never does
    interval: 1m
    input_series:
      - series: sglscope_finding_active{instance="shard-0", target="gpu-\"b\"", rule="rank-silent", severity="critical"}
        values: _ 1 1 stale
      - series: sglscope_finding_seen_timestamp_seconds{target="gpu-\"b\"", rule="rank-silent", message="Rank 1 is silent.", remedy="Restart it."}
        values: _ 60 120 stale
      - series: sglscope_finding_active{instance="shard-0", target="gpu-a", rule="cache-cold", severity="info"}
        values: 1x3
    alert_rule_test:
      - {eval_time: 0m, alertname: SglangFinding, exp_alerts: []}
      - eval_time: 1m
        alertname: SglangFinding
        exp_alerts:
          - exp_labels: {target: gpu-"b", rule: rank-silent, severity: critical}
            exp_annotations: {summary: Rank 1 is silent., description: Restart it.}
      - {eval_time: 3m, alertname: SglangFinding, exp_alerts: []}

  - name: A collector that stays down alerts, and another job's target does not
    interval: 1m
    input_series:
      - {series: 'up{job="sglscope", instance="shard-0"}', values: 1 0x9}
      - {series: 'sglscope_collector_timestamp_seconds{job="sglscope", instance="shard-0"}', values: 0 stale}
      - {series: 'up{job="node", instance="shard-0"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: SglscopeCollectorDown, exp_alerts: []}
      - eval_time: 4m
        alertname: SglscopeCollectorDown
        exp_alerts:
          - exp_labels: {job: sglscope, instance: shard-0, severity: critical}
            exp_annotations:
              summary: The sglscope collector at shard-0 is down, so its servers are not watched.
      - eval_time: 7m
        alertname: SglscopeAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Prometheus gets nothing from any sglscope collector.}

  - name: A collector's own problem alerts once it lasts
    interval: 1m
    input_series:
      - {series: 'sglscope_collector_timestamp_seconds{instance="shard-0"}', values: 0+60x9}
      - {series: 'sglscope_problem_info{instance="shard-0", problem="The disk is full."}', values: 1x9}
    alert_rule_test:
      - {eval_time: 4m, alertname: SglscopeProblem, exp_alerts: []}
      - eval_time: 6m
        alertname: SglscopeProblem
        exp_alerts:
          - exp_labels: {instance: shard-0, problem: The disk is full., severity: warning}
            exp_annotations: {summary: The disk is full.}
      - {eval_time: 9m, alertname: SglscopeAbsent, exp_alerts: []}

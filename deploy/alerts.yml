# Prometheus alert rules. The collectors judge at their full polling rate and hold findings against
# flapping, so these rules only pass them on. Test them with `promtool test rules alerts_test.yml`.
groups:
  - name: sglscope
    rules:
      - alert: SglangFinding
        expr: max by (target, rule, severity) (sglscope_finding_active{severity=~"warning|critical"})
        annotations:
          summary: >-
            {{ with printf "sglscope_finding_seen_timestamp_seconds{target=%q,rule=%q}" $labels.target $labels.rule | query }}{{ . | first | label "message" }}{{ end }}
          description: >-
            {{ with printf "sglscope_finding_seen_timestamp_seconds{target=%q,rule=%q}" $labels.target $labels.rule | query }}{{ . | first | label "remedy" }}{{ end }}

      # A dead collector's findings vanish with it, which would look like a recovery.
      - alert: SglscopeCollectorDown
        expr: up == 0 and on (job, instance) last_over_time(sglscope_collector_timestamp_seconds[1d])
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The sglscope collector at {{ $labels.instance }} is down, so its servers are not watched.

      - alert: SglscopeAbsent
        expr: absent(sglscope_collector_timestamp_seconds)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Prometheus gets nothing from any sglscope collector.

      - alert: SglscopeProblem
        expr: sglscope_problem_info
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.problem }}"

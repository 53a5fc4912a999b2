# For `promtool test rules`. Two servers report one journal, and one of them loses it.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'layerknn_budget_broken{job="tickets", instance="a"}', values: 0x10 1x10}
      - {series: 'layerknn_budget_broken{job="tickets", instance="b"}', values: 0x10 1x10}
      - {series: 'layerknn_broken_segments{job="tickets", instance="a"}', values: 0x21}
      - {series: 'layerknn_broken_segments{job="tickets", instance="b"}', values: 0x21}
      - {series: 'layerknn_journal_up{job="tickets", instance="a"}', values: 1x21}
      - {series: 'layerknn_journal_up{job="tickets", instance="b"}', values: 1x10 0x10}
      - series: 'layerknn_requests_total{job="tickets", route="assess", status="200"}'
        values: 0+100x21
      - series: 'layerknn_requests_total{job="tickets", route="assess", status="503"}'
        values: 0x10 50+50x10
    alert_rule_test:
      - {eval_time: 10m, alertname: LayerknnBudgetBroken}
      - {eval_time: 10m, alertname: LayerknnJournalDown}
      - {eval_time: 10m, alertname: LayerknnRequestsFailing}
      - eval_time: 20m
        alertname: LayerknnBudgetBroken
        exp_alerts:
          - exp_labels: {job: tickets, severity: critical}
            exp_annotations:
              summary: An error budget is broken. layerknn status says which, and what to do.
      - eval_time: 20m
        alertname: LayerknnJournalDown
        exp_alerts:
          - exp_labels: {job: tickets, instance: b, severity: critical}
            exp_annotations:
              summary: A server cannot reach the journal, and so gives no results.
      - eval_time: 20m
        alertname: LayerknnRequestsFailing
        exp_alerts:
          - exp_labels: {job: tickets, severity: critical}
            exp_annotations:
              summary: Over 5% of the requests get status 429 or 503. See the log, or add a server.

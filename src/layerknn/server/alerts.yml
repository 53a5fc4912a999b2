# Alert rules for Prometheus. Give all servers of one run the same job: they report the same
# journal, so each rule about it fires once for the job.
groups:
  - name: layerknn
    rules:
      - alert: LayerknnBudgetBroken
        expr: max by (job) (layerknn_budget_broken + layerknn_broken_segments) > 0
        labels: {severity: critical}
        annotations:
          summary: An error budget is broken. layerknn status says which, and what to do.
      - alert: LayerknnDrift
        expr: max by (job) (layerknn_drift) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The inputs have drifted. Review the queue, and learn from it.
      - alert: LayerknnLittleAccepted
        expr: max by (job) (layerknn_stalled) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Less than half the usual share of answers is accepted.
      - alert: LayerknnQueueWaiting
        expr: max by (job) (layerknn_queue_age_seconds) > 3 * 86400
        labels: {severity: warning}
        annotations:
          summary: An input has been waiting for a person for over three days.
      - alert: LayerknnJournalDown
        expr: layerknn_journal_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A server cannot reach the journal, and so gives no results.
      - alert: LayerknnRequestsFailing
        expr: >
          sum by (job) (rate(layerknn_requests_total{route="assess", status=~"429|5.."}[5m]))
          > 0.05 * sum by (job) (rate(layerknn_requests_total{route="assess"}[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the requests get status 429 or 503. See the log, or add a server.
      - alert: LayerknnInputsFailing
        expr: >
          sum by (job) (rate(layerknn_inputs_total{verdict=~"refused|unjudged"}[15m]))
          > 0.1 * sum by (job) (rate(layerknn_inputs_total[15m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of the inputs get an error in place of an answer.
      - alert: LayerknnSlow
        expr: >
          histogram_quantile(0.95,
          sum by (job, le) (rate(layerknn_request_seconds_bucket{route="assess"}[5m]))) > 2.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the requests take more than 2.5 seconds.
      - alert: LayerknnSecondModelFailing
        expr: >
          sum by (job) (rate(layerknn_llm_calls_total{outcome!="replied"}[15m]))
          > 0.2 * sum by (job) (rate(layerknn_llm_calls_total[15m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The second model fails or has reached its cap, so more inputs need review.
      - alert: LayerknnWebhooksWaiting
        expr: max by (job) (min_over_time(layerknn_webhooks_waiting[15m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The receiver does not take all webhooks. They are kept, and sent again.
      - alert: LayerknnLearnFailing
        expr: sum by (job) (increase(layerknn_scheduled_learns_total{outcome="failed"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A scheduled learn has failed. The server's log says why.

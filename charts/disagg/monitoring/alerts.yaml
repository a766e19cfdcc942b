# Plain Prometheus rules. They need the labels that the chart's PodMonitors add.
groups:
  - name: disagg
    rules:
      - alert: DisaggUnavailable
        expr: min by (namespace, deployment) (disagg_state{state="unavailable"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No router of {{ $labels.namespace }}/{{ $labels.deployment }} can serve."
          runbook: "`kubectl describe disaggdeployment` gives the cause under Ready; `disagg status` gives each worker's."
      - alert: DisaggDegraded
        expr: max by (namespace, deployment) (disagg_state{state="degraded"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} serves with a worker down or unpaired."
          runbook: "`disagg status` names the worker and the reason. Until it is back, others carry its load."
      - alert: DisaggRequestsFailing
        expr: |
          sum by (namespace, deployment) (rate(disagg_requests_total{outcome=~"unavailable|draining|worker_.*|handoff_failed|out_of_memory|too_many_worker_deaths|internal_error"}[5m]))
            / sum by (namespace, deployment) (rate(disagg_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of requests to {{ $labels.namespace }}/{{ $labels.deployment }} end in a server error."
          runbook: "The request log's `outcome` and `decode_workers` say which error, and where; read those workers' logs."
      - alert: DisaggOverloaded
        expr: |
          sum by (namespace, deployment) (rate(disagg_requests_total{outcome="overloaded"}[5m]))
            / sum by (namespace, deployment) (rate(disagg_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of requests to {{ $labels.namespace }}/{{ $labels.deployment }} get 429."
          runbook: "Add prefill workers if the prefill phase has grown, and decode workers if the queue phase has."
      - alert: DisaggSlowFirstToken
        expr: |
          histogram_quantile(0.99, sum by (namespace, deployment, le) (rate(disagg_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of answers from {{ $labels.namespace }}/{{ $labels.deployment }} take 10 s to start."
          runbook: "See which phase has grown: queue wants decode workers, prefill wants prefill workers, and transfer a faster network."
      - alert: DisaggWorkerStuck
        expr: max by (namespace, deployment, pod) (disagg_worker_stuck_seconds) > 30
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has had work and no progress for 30 s."
          runbook: "At stallTimeout it gives its requests back and restarts; then read its stacks with `kubectl logs --previous`."
      - alert: DisaggHandoffsFailing
        expr: sum by (namespace, deployment) (rate(disagg_worker_handoff_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Hand-offs in {{ $labels.namespace }}/{{ $labels.deployment }} keep failing."
          runbook: "The decode workers' logs give the peer and the reason; check that UCX can reach it through any NetworkPolicy."
      - alert: DisaggPreempting
        expr: |
          sum by (namespace, deployment) (rate(disagg_worker_preemptions_total[5m]))
            / sum by (namespace, deployment) (rate(disagg_requests_total[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The KV pools of {{ $labels.namespace }}/{{ $labels.deployment }} are full, and work is computed twice."
          runbook: "Add decode workers, lower engine.maxBatchSize, or set engine.admission to reserve."
      - alert: DisaggReconcilesFailing
        expr: sum by (namespace) (rate(disagg_operator_reconciles_total{outcome="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The operator in {{ $labels.namespace }} cannot apply some deployment."
          runbook: "Its log names the deployment and what the API server refused. Serving goes on meanwhile."
      - alert: DisaggRolloutStuck
        expr: |
          max by (namespace, deployment) (disagg_operator_deployment_ready{reason!="ScaledToZero"}) == 0
            unless on (namespace, deployment) changes(disagg_operator_updated_replicas[10m]) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} is not as its spec asks, and gets no closer."
          runbook: "`kubectl describe disaggdeployment` gives the cause under Ready. Applying the old spec rolls back."
      - alert: DisaggOperatorDown
        expr: absent(disagg_operator_leader == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No disagg operator leads, so nothing rolls out or scales."
          runbook: "Check the operator's pods and its Lease. Serving goes on meanwhile."
      - alert: DisaggRoutersDown
        expr: |
          max by (namespace, deployment) (disagg_worker_ready) == 1
            unless on (namespace, deployment) disagg_state
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.deployment }} has ready workers, and no router that reports."
          runbook: "`kubectl describe disaggdeployment` says under Ready why its routers do not run."

# For promtool: series by the minute that must not fire each alert, and the changes that must.
DisaggUnavailable:
  calm: {'disagg_state{state="unavailable"}': 0x23 1 1}
  trouble: {'disagg_state{state="unavailable"}': 0x20 1x5}
DisaggDegraded:
  calm: {'disagg_state{state="degraded"}': 0x18 1x7}
  trouble: {'disagg_state{state="degraded"}': 1x25}
DisaggRequestsFailing:
  calm:
    disagg_requests_total{outcome="ok"}: 0+1000x25
    disagg_requests_total{outcome="invalid_request"}: 0+500x25
    disagg_requests_total{outcome="worker_lost"}: 0+5x25
  trouble: {'disagg_requests_total{outcome="worker_lost"}': 0+50x25}
DisaggOverloaded:
  calm:
    disagg_requests_total{outcome="ok"}: 0+1000x25
    disagg_requests_total{outcome="overloaded"}: 0+5x25
  trouble: {'disagg_requests_total{outcome="overloaded"}': 0+50x25}
DisaggSlowFirstToken:
  calm:
    disagg_time_to_first_token_seconds_bucket{le="10.0"}: 0+995x25
    disagg_time_to_first_token_seconds_bucket{le="20.0"}: 0+1000x25
    disagg_time_to_first_token_seconds_bucket{le="+Inf"}: 0+1000x25
  trouble: {'disagg_time_to_first_token_seconds_bucket{le="10.0"}': 0+980x25}
DisaggWorkerStuck:
  labels: {namespace: team, deployment: chat, pod: chat-0}
  calm: {'disagg_worker_stuck_seconds{}': 15x25}
  trouble: {'disagg_worker_stuck_seconds{}': 0x24 45}
DisaggHandoffsFailing:
  calm: {'disagg_worker_handoff_failures_total{}': 0x19 3x6}
  trouble: {'disagg_worker_handoff_failures_total{}': 0+1x25}
DisaggPreempting:
  calm:
    disagg_requests_total{outcome="ok"}: 0+100x25
    disagg_worker_preemptions_total{}: 0+1x25
  trouble: {'disagg_worker_preemptions_total{}': 0+20x25}
DisaggReconcilesFailing:
  labels: {namespace: team}
  calm:
    disagg_operator_reconciles_total{outcome="ok"}: 0+2x25
    disagg_operator_reconciles_total{outcome="error"}: 0x15 4x10
  trouble: {'disagg_operator_reconciles_total{outcome="error"}': 0+30x25}
DisaggRolloutStuck:
  calm:
    disagg_operator_deployment_ready{reason="RollingOut"}: '0x25'
    disagg_operator_updated_replicas{}: 1x7 2x7 3x9
  trouble: {'disagg_operator_updated_replicas{}': 1x25}
DisaggOperatorDown:
  labels: {}
  calm: {'disagg_operator_leader{}': 1x20 0x5}
  trouble: {'disagg_operator_leader{}': 1x5 0x20}
DisaggRoutersDown:
  calm: {'disagg_worker_ready{}': 1x25, 'disagg_state{state="ready"}': 1x23 stale}
  trouble: {'disagg_state{state="ready"}': 1x20 stale}

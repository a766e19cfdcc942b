# templates/dashboards.yaml lays these out for Grafana, three panels to a row.
# In a query, `$here` selects the chosen deployment, and `[]` is Grafana's rate interval.
requests:
  title: "disagg: requests"
  panels:
    - title: Requests by outcome
      unit: reqps
      queries:
        "{{outcome}}": sum by (outcome) (rate(disagg_requests_total{$here}[])) > 0
    - title: Tokens a second
      unit: short
      queries:
        prompt: sum(rate(disagg_prompt_tokens_total{$here}[]))
        output: sum(rate(disagg_generation_tokens_total{$here}[]))
    - title: Choices
      unit: short
      queries:
        running: sum(disagg_requests_running{$here})
        waiting: sum(disagg_requests_waiting{$here})
    - title: Time to first token
      unit: s
      queries:
        p50: histogram_quantile(0.5, sum by (le) (rate(disagg_time_to_first_token_seconds_bucket{$here}[])))
        p99: histogram_quantile(0.99, sum by (le) (rate(disagg_time_to_first_token_seconds_bucket{$here}[])))
    - title: Time between tokens
      unit: s
      queries:
        p50: histogram_quantile(0.5, sum by (le) (rate(disagg_inter_token_latency_seconds_bucket{$here}[])))
        p99: histogram_quantile(0.99, sum by (le) (rate(disagg_inter_token_latency_seconds_bucket{$here}[])))
    - title: Whole requests
      unit: s
      queries:
        p50: histogram_quantile(0.5, sum by (le) (rate(disagg_e2e_request_latency_seconds_bucket{$here}[])))
        p99: histogram_quantile(0.99, sum by (le) (rate(disagg_e2e_request_latency_seconds_bucket{$here}[])))
    - title: Before the first token, mean of each phase
      unit: s
      queries:
        "{{phase}}": >-
          sum by (phase) (rate(disagg_request_phase_seconds_sum{$here, phase!~"decode|migration|reply"}[]))
          / scalar(sum(rate(disagg_request_phase_seconds_count{$here, phase="receive"}[])))
    - title: Each phase, p99
      unit: s
      queries:
        "{{phase}}": histogram_quantile(0.99, sum by (phase, le) (rate(disagg_request_phase_seconds_bucket{$here}[]))) >= 0
    - title: Prompt tokens found in a cache
      unit: percentunit
      queries:
        cached: sum(rate(disagg_cached_tokens_total{$here}[])) / sum(rate(disagg_prompt_tokens_total{$here}[]))
    - title: Retries
      unit: ops
      queries:
        "{{reason}}": sum by (reason) (rate(disagg_retries_total{$here}[]))
    - title: Migrations and local prefills
      unit: ops
      queries:
        migrations: sum(rate(disagg_migrations_total{$here}[]))
        local prefills: sum(rate(disagg_local_prefill_fallbacks_total{$here}[]))
    - title: Routers by state
      unit: short
      queries:
        "{{state}}": sum by (state) (disagg_state{$here}) > 0

workers:
  title: "disagg: workers"
  panels:
    - title: Workers by state
      unit: short
      queries:
        "{{role}} {{state}}": max by (role, state) (disagg_workers{$here}) > 0
    - title: Requests on each worker
      unit: short
      queries:
        "{{pod}} running": disagg_worker_requests_running{$here}
        "{{pod}} waiting": disagg_worker_requests_waiting{$here}
    - title: Computed tokens a second
      unit: short
      queries:
        "{{pod}}": rate(disagg_worker_computed_tokens_total{$here}[])
    - title: KV pool held
      unit: percentunit
      queries:
        "{{pod}}": sum by (pod) (disagg_worker_kv_blocks{$here, state="held"}) / sum by (pod) (disagg_worker_kv_blocks{$here})
    - title: Preemptions
      unit: ops
      queries:
        "{{pod}}": rate(disagg_worker_preemptions_total{$here}[])
    - title: Drafts accepted, by position
      unit: percentunit
      queries:
        "{{position}}": >-
          sum by (position) (rate(disagg_worker_accepted_tokens_total{$here}[]))
          / sum by (position) (rate(disagg_worker_drafted_tokens_total{$here}[]))
    - title: Hand-offs
      unit: ops
      queries:
        finished: sum(rate(disagg_worker_handoffs_total{$here, role="decode"}[]))
        failed: sum(rate(disagg_worker_handoff_failures_total{$here, role="decode"}[]))
    - title: KV received
      unit: Bps
      queries:
        "{{pod}}": rate(disagg_worker_handoff_bytes_total{$here, role="decode"}[])
    - title: Rate while a transfer runs
      unit: Bps
      queries:
        "{{pod}}": >-
          rate(disagg_worker_handoff_bytes_total{$here, role="decode"}[])
          / rate(disagg_worker_handoff_seconds_total{$here, role="decode"}[])
    - title: Work and no progress
      unit: s
      queries:
        "{{pod}}": disagg_worker_stuck_seconds{$here}
    - title: Reconciles, of all deployments
      unit: ops
      queries:
        "{{outcome}}": sum by (outcome) (rate(disagg_operator_reconciles_total[]))
    - title: Time to reconcile, p99
      unit: s
      queries:
        p99: histogram_quantile(0.99, sum by (le) (rate(disagg_operator_reconcile_seconds_bucket[])))

{{- if .Values.monitoring.podMonitors }}
apiVersion: monitoring.coreos.com/v1
{{ include "disagg.monitoringMetadata" (dict "root" . "kind" "PodMonitor" "suffix" "serving") }}
spec:
  {{- if eq .Values.scope "cluster" }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchExpressions:
      - {key: serving.disagg.dev/role, operator: Exists}
  podMetricsEndpoints:
    - port: http
      relabelings:
        # A group's leader reports for all its ranks.
        - sourceLabels: [__meta_kubernetes_pod_label_leaderworkerset_sigs_k8s_io_worker_index]
          regex: "0?"
          action: keep
        - sourceLabels: [__meta_kubernetes_pod_label_serving_disagg_dev_deployment]
          targetLabel: deployment
        # Not on routers, whose count of workers has a `role` of its own.
        - sourceLabels: [__meta_kubernetes_pod_label_serving_disagg_dev_role]
          regex: (prefill|decode)
          targetLabel: role
---
apiVersion: monitoring.coreos.com/v1
{{ include "disagg.monitoringMetadata" (dict "root" . "kind" "PodMonitor" "suffix" "operator") }}
spec:
  selector:
    matchLabels:
      {{- include "disagg.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      # A deployment's gauges have its namespace, and not the operator's.
      honorLabels: true
{{- end }}

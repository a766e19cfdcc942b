{{- if .Values.monitoring.alerts }}
apiVersion: monitoring.coreos.com/v1
{{ include "disagg.monitoringMetadata" (dict "root" . "kind" "PrometheusRule" "suffix" "alerts") }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboards }}
{{- $source := dict "type" "prometheus" "uid" "${source}" }}
{{- $here := `namespace="$namespace", deployment="$deployment"` }}
{{- $choice := dict "type" "query" "datasource" $source "refresh" 2 }}
{{- $variables := list
  (dict "name" "source" "type" "datasource" "query" "prometheus")
  (merge (dict "name" "namespace" "query" "label_values(disagg_state, namespace)") $choice)
  (merge (dict "name" "deployment" "query" `label_values(disagg_state{namespace="$namespace"}, deployment)`) $choice)
}}
apiVersion: v1
{{ include "disagg.monitoringMetadata" (dict "root" . "kind" "ConfigMap" "suffix" "dashboards") }}
    # Grafana's sidecar loads the ConfigMaps that have this label.
    grafana_dashboard: "1"
data:
  {{- range $name, $dashboard := .Files.Get "monitoring/dashboards.yaml" | fromYaml }}
  {{- $panels := list }}
  {{- range $index, $panel := $dashboard.panels }}
    {{- $targets := list }}
    {{- range $legend, $query := $panel.queries }}
      {{- $expr := $query | replace "$here" $here | replace "[]" "[$__rate_interval]" }}
      {{- $targets = append $targets (dict "refId" (print "Q" (len $targets)) "expr" $expr "legendFormat" $legend) }}
    {{- end }}
    {{- $panels = append $panels (dict
      "id" (add1 $index) "type" "timeseries" "title" $panel.title "datasource" $source "targets" $targets
      "gridPos" (dict "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)) "w" 8 "h" 8)
      "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)
    ) }}
  {{- end }}
  disagg-{{ $name }}.json: {{ dict
    "uid" (print "disagg-" $name) "title" $dashboard.title "tags" (list "disagg") "schemaVersion" 39
    "refresh" "30s" "time" (dict "from" "now-1h" "to" "now") "graphTooltip" 1
    "templating" (dict "list" $variables) "panels" $panels
    | toJson | quote }}
  {{- end }}
{{- end }}

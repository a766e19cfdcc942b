{{- define "disagg.selector" -}}
app.kubernetes.io/name: disagg
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "disagg.labels" -}}
{{ include "disagg.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes `root`, a `suffix` for the name, and the `kind` of object. */}}
{{- define "disagg.metadata" -}}
kind: {{ .kind }}
metadata:
  name: {{ .root.Release.Name }}-{{ .suffix }}
  {{- if not (hasPrefix "Cluster" .kind) }}
  namespace: {{ .root.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- include "disagg.labels" .root | nindent 4 }}
{{- end }}

{{- define "disagg.monitoringMetadata" -}}
{{ include "disagg.metadata" . }}
{{- with .root.Values.monitoring.labels }}
{{- toYaml . | nindent 4 }}
{{- end }}
{{- end }}

{{/* Binds the role of this `kind` and `suffix` to an `account` of the release. */}}
{{- define "disagg.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
{{ include "disagg.metadata" (dict "root" .root "kind" (print .kind "Binding") "suffix" .suffix) }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ .root.Release.Name }}-{{ .suffix }}
subjects:
  - kind: ServiceAccount
    name: {{ .root.Release.Name }}-{{ .account }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}

{{- define "disagg.roleKind" -}}
{{ ternary "ClusterRole" "Role" (eq .Values.scope "cluster") }}
{{- end }}

{{- define "disagg.isOpenShift" -}}
{{- if kindIs "bool" .Values.openShift }}
{{- .Values.openShift }}
{{- else }}
{{- .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- end }}
{{- end }}

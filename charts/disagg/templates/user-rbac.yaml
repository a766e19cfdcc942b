{{- if eq .Values.scope "cluster" }}
# These join Kubernetes' own `view`, `edit` and `admin`. Whoever has `edit` may create pods already.
apiVersion: rbac.authorization.k8s.io/v1
{{ include "disagg.metadata" (dict "root" . "kind" "ClusterRole" "suffix" "view") }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [serving.disagg.dev]
    resources: [disaggdeployments, disaggscalers]
    verbs: [get, list, watch]
  - apiGroups: [serving.disagg.dev]
    resources: [disaggscalers/scale]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
{{ include "disagg.metadata" (dict "root" . "kind" "ClusterRole" "suffix" "edit") }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [serving.disagg.dev]
    resources: [disaggdeployments]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [serving.disagg.dev]
    resources: [disaggscalers/scale]
    verbs: [update, patch]
{{- end }}

# With `scope: cluster`, the operator binds this role in each deployment's own namespace.
apiVersion: rbac.authorization.k8s.io/v1
{{ include "disagg.metadata" (dict "root" . "kind" (include "disagg.roleKind" .) "suffix" "router") }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
{{- if eq .Values.scope "namespace" }}
---
apiVersion: v1
{{ include "disagg.metadata" (dict "root" . "kind" "ServiceAccount" "suffix" "router") }}
---
{{ include "disagg.binding" (dict "root" . "kind" "Role" "suffix" "router" "account" "router") }}
{{- end }}

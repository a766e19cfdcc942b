{{- $kind := include "disagg.roleKind" . -}}
apiVersion: v1
{{ include "disagg.metadata" (dict "root" . "kind" "ServiceAccount" "suffix" "operator") }}
---
apiVersion: rbac.authorization.k8s.io/v1
{{ include "disagg.metadata" (dict "root" . "kind" $kind "suffix" "operator") }}
rules:
  - apiGroups: [serving.disagg.dev]
    resources: [disaggdeployments]
    verbs: [get, list, watch]
  - apiGroups: [serving.disagg.dev]
    resources: [disaggscalers]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [serving.disagg.dev]
    resources: [disaggdeployments/status, disaggscalers/status, disaggscalers/scale]
    verbs: [patch]
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  # To see whether a worker token exists, and to make it. No list, no watch, no change.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create]
  {{- if eq .Values.scope "cluster" }}
  # A router needs an account in its own namespace, which the chart cannot know of.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [get, list, watch, create, patch]
  {{- end }}
---
{{ include "disagg.binding" (dict "root" . "kind" $kind "suffix" "operator" "account" "operator") }}
---
apiVersion: rbac.authorization.k8s.io/v1
{{ include "disagg.metadata" (dict "root" . "kind" "Role" "suffix" "election") }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [disagg-operator]
    verbs: [get, update]
---
{{ include "disagg.binding" (dict "root" . "kind" "Role" "suffix" "election" "account" "operator") }}

# `cluster` serves every namespace. `namespace` serves the release's own, and makes nothing
# cluster-wide but the CRDs.
scope: cluster

# Whole references. Build and push these images, then name them here.
images:
  # The operator and the routers.
  control: disagg-control:0.1.0
  worker: disagg-worker:0.1.0-cpu
  cudaWorker: disagg-worker:0.1.0-cuda
imagePullPolicy: IfNotPresent
# Each as `name: <Secret>`. It must exist in each namespace that has a deployment too.
imagePullSecrets: []

# Leave the user and groups of workers and routers to the cluster. `auto` does so where the cluster
# has OpenShift's security API.
openShift: auto

# One operator leads, and the others stand by. Serving goes on without any.
replicas: 1
# How often the operator looks at every deployment, whether or not it has heard of a change.
resyncSeconds: 30

monitoring:
  # These two need the Prometheus Operator's CRDs.
  podMonitors: false
  alerts: false
  # A ConfigMap of Grafana dashboards.
  dashboards: false
  # For all of these, such as the `release` label that kube-prometheus-stack selects by.
  labels: {}

# For the operator's own pods.
resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
affinity: {}
# With no user here, it is the image's, 65532, or the one that OpenShift assigns.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

# Workers that Kueue admits, each group of pods whole or not at all. Validated, and not run with Kueue.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: llama
spec:
  model:
    name: meta-llama/Llama-3.3-70B-Instruct
    tokenSecret: {name: hf-token}
    volume: {size: 160Gi}
  engine:
    maxSeqLen: 32768
  prefill:
    parallel: {tensor: 4}
    metadata: &queued
      labels: {kueue.x-k8s.io/queue-name: serving}
  decode:
    parallel: {tensor: 4, pipeline: 2}
    nodes: 2
    metadata: *queued
  # The quota has no room for a surge.
  rollout: {maxSurge: 0, maxUnavailable: 1}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: serving
spec:
  clusterQueue: gpus
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: gpus
spec:
  namespaceSelector: {}
  resourceGroups:
    # Kueue admits no pod that requests a resource which is missing here.
    - coveredResources: [cpu, memory, ephemeral-storage, nvidia.com/gpu]
      flavors:
        - name: h100
          resources:
            - {name: cpu, nominalQuota: 64}
            - {name: memory, nominalQuota: 512Gi}
            - {name: ephemeral-storage, nominalQuota: 500Gi}
            - {name: nvidia.com/gpu, nominalQuota: 12}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: h100
spec:
  nodeLabels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}

# GPUs by dynamic resource allocation, on Kubernetes 1.34. Validated, and not run with a DRA driver.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: qwen
spec:
  model:
    name: Qwen/Qwen3-32B
    volume: {size: 80Gi}
  prefill: &two-gpus
    parallel: {tensor: 2}
    template:
      spec:
        resourceClaims: [{name: gpus, resourceClaimTemplateName: two-gpus}]
        containers:
          - name: worker
            resources: {claims: [{name: gpus}]}
        # Clusters add this by themselves only to pods that have a limit of nvidia.com/gpu.
        tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  decode: *two-gpus
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          # One for each of a pod's ranks.
          exactly: {deviceClassName: gpu.nvidia.com, allocationMode: ExactCount, count: 2}

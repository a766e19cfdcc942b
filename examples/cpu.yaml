# One prefill worker, one decode worker and a router, on CPUs.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: chat
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  prefill: {replicas: 1}
  decode: {replicas: 1}

# Llama 4 Maverick in FP8. Each worker takes eight H100s (79 GiB).
# tensor-parallel.yaml shows how to give the pods RDMA.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: maverick
spec:
  model:
    name: meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8
    # kubectl create secret generic hf-token --from-literal=token=...
    tokenSecret: {name: hf-token}
    # A ReadWriteMany claim, so that the weights are downloaded once.
    cache: {claimName: models}
  engine:
    maxSeqLen: 131072
  prefill:
    parallel: {tensor: 8, expert: 8}
    engine: {maxBatchTokens: 8192}
  decode:
    parallel: {tensor: 8, expert: 8}
    engine: {maxBatchSize: 128}

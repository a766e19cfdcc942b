# DeepSeek-V4-Flash with attention data parallelism. Each worker takes four H100s (79 GiB).
# tensor-parallel.yaml shows how to give the pods RDMA.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: deepseek-v4
spec:
  model:
    name: deepseek-ai/DeepSeek-V4-Flash
    # A ReadWriteMany claim, so that the weights are downloaded once.
    cache: {claimName: models}
  prefill:
    parallel: {tensor: 4, expert: 4}
    engine: {maxBatchTokens: 8192}
  decode:
    # Each rank keeps requests of its own. Otherwise all four would hold the same KV.
    parallel: {tensor: 4, expert: 4, attentionData: true}
    engine: {maxBatchSize: 256}

# DeepSeek-V3.1 in NVFP4, drafting with its own MTP layer. Each worker takes four H200s (139 GiB).
# tensor-parallel.yaml shows how to give the pods RDMA.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: deepseek-v3
spec:
  model:
    name: nvidia/DeepSeek-V3.1-NVFP4
    # A ReadWriteMany claim, so that the weights are downloaded once.
    cache: {claimName: models}
  engine:
    # The checkpoint declares it, and it doubles the tokens that a pool holds.
    kvCache: {dtype: fp8}
    speculation: {method: mtp, draftTokens: 3}
  prefill:
    parallel: {tensor: 4, expert: 4}
    engine: {maxBatchTokens: 8192}
  decode:
    parallel: {tensor: 4, expert: 4}
    engine: {maxBatchSize: 128}

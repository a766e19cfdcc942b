# Kimi K2.6 in NVFP4, drafting with an EAGLE3 head. It takes three nodes of eight H200s (139 GiB).
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: kimi
spec:
  model:
    name: nvidia/Kimi-K2.6-NVFP4
    # A ReadWriteMany claim, so that the weights are downloaded once.
    cache: {claimName: models}
  engine:
    # The checkpoint declares it, and it doubles the tokens that a pool holds.
    kvCache: {dtype: fp8}
    speculation: {method: eagle3, model: lightseekorg/kimi-k2.6-eagle3-mla, draftTokens: 3}
  prefill:
    parallel: {tensor: 8, expert: 8}
    engine: {maxBatchTokens: 8192}
    template: &with-rdma
      spec:
        containers:
          - name: worker
            # The name that your RDMA device plugin advertises.
            resources: {limits: {rdma/ib: "1"}}
  decode:
    parallel: {tensor: 16, expert: 16, attentionData: true}
    # Two pods of eight GPUs, which start and restart together. Every layer sums across them.
    nodes: 2
    engine: {maxBatchSize: 256}
    template: *with-rdma

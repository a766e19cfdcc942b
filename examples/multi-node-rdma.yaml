# DeepSeek-R1 in FP8, which is too large for one node. Each worker is a group of two pods with eight
# H100s (79 GiB) each. The sums between a group's pods, and the KV between groups, move over RDMA.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: deepseek-r1
spec:
  model:
    name: deepseek-ai/DeepSeek-R1
    # A ReadWriteMany claim, so that the weights are downloaded once.
    cache: {claimName: models}
  engine:
    maxSeqLen: 32768
  prefill:
    parallel: {tensor: 16, expert: 16}
    # A group's pods start and restart together.
    nodes: 2
    engine: {maxBatchTokens: 8192}
    template: &with-rdma
      spec:
        containers:
          - name: worker
            # The name that your RDMA device plugin advertises. RDMA pins memory, so the container
            # runtime's service also needs LimitMEMLOCK=infinity.
            resources: {limits: {rdma/ib: "1"}}
  decode:
    parallel: {tensor: 16, expert: 16, attentionData: true}
    nodes: 2
    engine: {maxBatchSize: 256}
    template: *with-rdma
  # With no spare nodes, an old group has to stop before its replacement can start.
  rollout: {maxSurge: 0, maxUnavailable: 1}

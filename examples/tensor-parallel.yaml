# Llama 3.3 70B. Each worker takes four H100s (79 GiB) of one node, and KV moves over RDMA.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: llama
spec:
  model:
    name: meta-llama/Llama-3.3-70B-Instruct
    # kubectl create secret generic hf-token --from-literal=token=...
    tokenSecret: {name: hf-token}
    # A ReadWriteMany claim, so that the weights are downloaded once.
    cache: {claimName: models}
  engine:
    maxSeqLen: 32768
  prefill:
    replicas: 1
    parallel: {tensor: 4}
    engine: {maxBatchTokens: 8192}
    template: &with-rdma
      spec:
        containers:
          - name: worker
            resources:
              requests: {cpu: "16", memory: 128Gi}
              # The name that your RDMA device plugin advertises.
              limits: {rdma/ib: "1"}
  decode:
    replicas: 1
    parallel: {tensor: 4}
    engine: {maxBatchSize: 256}
    template: *with-rdma
  # With no spare GPUs, an old worker has to stop before its replacement can start.
  rollout: {maxSurge: 0, maxUnavailable: 1}

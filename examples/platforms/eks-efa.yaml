# DeepSeek-R1 on EKS's p5.48xlarge nodes, of eight H100s and 32 EFA cards, with the weights on EFS.
# Validated, and not run on EKS. It needs the EFA device plugin, the EFS CSI driver, and nodes in
# one zone whose security group allows all traffic from itself and to itself.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: deepseek-r1
spec:
  model:
    name: deepseek-ai/DeepSeek-R1
    cache: {claimName: models}
  engine:
    maxSeqLen: 32768
  prefill:
    parallel: {tensor: 16, expert: 16}
    nodes: 2
    template: &p5
      spec:
        nodeSelector: {node.kubernetes.io/instance-type: p5.48xlarge}
        tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
        containers:
          - name: worker
            # Built from Dockerfile.worker with `--target cuda-efa`.
            image: example.com/disagg-worker:cuda-efa
            env: [{name: FI_PROVIDER, value: efa}]
            resources: {limits: {vpc.amazonaws.com/efa: "32", hugepages-2Mi: 5120Mi}}
  decode:
    parallel: {tensor: 16, expert: 16, attentionData: true}
    nodes: 2
    template: *p5
  rollout: {maxSurge: 0, maxUnavailable: 1}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]
  storageClassName: efs-models
  resources: {requests: {storage: 1Ti}}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: efs-models
provisioner: efs.csi.aws.com
parameters:
  # EFS ignores fsGroup. An access point gives the claim's folder to the pods' user.
  provisioningMode: efs-ap
  fileSystemId: fs-0123456789abcdef0
  directoryPerms: "770"
  uid: "65532"
  gid: "65532"

# DeepSeek-R1 on GKE's A3 Ultra nodes, of eight H200s and eight RoCE cards. Validated, and not run on GKE.
# It needs the cluster's Networks gvnic-1 and rdma-0 to rdma-7, Google's NCCL installer, a driver of
# 580 or later, and a namespace that allows hostPath volumes.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: deepseek-r1
spec:
  model:
    name: deepseek-ai/DeepSeek-R1
    # These nodes keep ephemeral storage on their local SSDs.
    volume: {size: 750Gi}
  engine:
    maxSeqLen: 32768
  prefill:
    # Pods cannot share a node's cards, so each takes all of its GPUs.
    parallel: {tensor: 8, expert: 8}
    template: &a3-ultra
      metadata:
        annotations:
          networking.gke.io/default-interface: eth0
          networking.gke.io/interfaces: |
            [
              {"interfaceName": "eth0", "network": "default"},
              {"interfaceName": "eth1", "network": "gvnic-1"},
              {"interfaceName": "eth2", "network": "rdma-0"},
              {"interfaceName": "eth3", "network": "rdma-1"},
              {"interfaceName": "eth4", "network": "rdma-2"},
              {"interfaceName": "eth5", "network": "rdma-3"},
              {"interfaceName": "eth6", "network": "rdma-4"},
              {"interfaceName": "eth7", "network": "rdma-5"},
              {"interfaceName": "eth8", "network": "rdma-6"},
              {"interfaceName": "eth9", "network": "rdma-7"}
            ]
      spec:
        nodeSelector: {cloud.google.com/gke-accelerator: nvidia-h200-141gb}
        containers:
          - name: worker
            # Take these from /usr/local/gib/scripts/set_nccl_env.sh of your installer's version.
            env:
              - {name: NCCL_NET, value: gIB}
              - {name: NCCL_CROSS_NIC, value: "0"}
              - {name: NCCL_NET_GDR_LEVEL, value: PIX}
              - {name: NCCL_TUNER_CONFIG_PATH, value: /usr/local/gib/configs/tuner_config_a3u.txtpb}
            volumeMounts:
              - {name: nvidia, mountPath: /usr/local/nvidia, readOnly: true}
              - {name: gib, mountPath: /usr/local/gib, readOnly: true}
        volumes:
          - {name: nvidia, hostPath: {path: /home/kubernetes/bin/nvidia}}
          - {name: gib, hostPath: {path: /home/kubernetes/bin/gib}}
  decode:
    parallel: {tensor: 16, expert: 16, attentionData: true}
    nodes: 2
    template: *a3-ultra
  rollout: {maxSurge: 0, maxUnavailable: 1}

# TinyLlama with two prefill workers and one decode worker, on CPUs. With `engine.device: cuda`,
# each takes a GPU instead.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: tinyllama
spec:
  model:
    name: TinyLlama/TinyLlama-1.1B-Chat-v1.0
  prefill:
    replicas: 2
    template: &sized
      spec:
        containers:
          - name: worker
            # A worker starts one thread for each core of its limit.
            resources: {limits: {cpu: "4", memory: 5Gi}}
  decode:
    replicas: 1
    template: *sized

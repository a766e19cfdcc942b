# Weights from a bucket, with a key from a Secret. Validated, and not run against a cloud's store.
# kubectl create secret generic store --from-literal=AWS_ACCESS_KEY_ID=... \
#   --from-literal=AWS_SECRET_ACCESS_KEY=... --from-literal=AWS_REGION=...
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: qwen
spec:
  model:
    name: s3://my-models/qwen3-8b
    servedName: qwen3-8b
    volume: {size: 20Gi}
  engine: {device: cuda}
  prefill: &with-key
    template:
      spec:
        containers: [{name: worker, envFrom: [{secretRef: {name: store}}]}]
  decode: *with-key
  # Routers read the tokenizer.
  router:
    template:
      spec:
        containers: [{name: router, envFrom: [{secretRef: {name: store}}]}]

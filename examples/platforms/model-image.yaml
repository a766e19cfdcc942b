# Weights from an OCI image, which a node pulls once. Validated, and not run on a kubelet.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: qwen
spec:
  model:
    image: example.com/models/qwen3-8b:1
    # The image is at /weights, and this one has the model's files in its folder /models.
    name: /weights/models
    servedName: qwen3-8b
  engine: {device: cuda}

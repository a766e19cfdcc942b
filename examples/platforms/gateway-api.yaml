# A deployment behind a Gateway. Validated, and not run with a Gateway controller.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: chat
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  router: {replicas: 2}
  security:
    apiKeys: {secret: chat-keys}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: chat
spec:
  # A Gateway of yours, which ends TLS.
  parentRefs: [{name: public}]
  hostnames: [chat.example.com]
  rules:
    # The API alone. Metrics and the status pages stay inside the cluster.
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      backendRefs: [{name: chat, port: 8000}]
      # A gateway's own limit, often 15 or 30 s, would cut long answers. The router has deadlines.
      timeouts: {request: 0s}

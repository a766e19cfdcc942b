# A deployment under restricted-v2, with a Route. Validated, and not run on OpenShift.
apiVersion: serving.disagg.dev/v1alpha1
kind: DisaggDeployment
metadata:
  name: chat
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  security:
    apiKeys: {secret: chat-keys}
---
apiVersion: route.openshift.io/v1
kind: Route
metadata:
  name: chat
  annotations:
    # The default, 30 s, would cut an answer that is not streamed.
    haproxy.router.openshift.io/timeout: 1h
spec:
  path: /v1
  wildcardPolicy: None
  to: {kind: Service, name: chat}
  port: {targetPort: http}
  tls: {termination: edge, insecureEdgeTerminationPolicy: Redirect}

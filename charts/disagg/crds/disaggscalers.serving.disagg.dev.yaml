# Generated from api/disagg_api/spec by `python -m disagg_operator.codegen`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: disaggscalers.serving.disagg.dev
spec:
  group: serving.disagg.dev
  scope: Namespaced
  names:
    kind: DisaggScaler
    plural: disaggscalers
    singular: disaggscaler
    shortNames:
    - dsc
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Wanted
      type: integer
      jsonPath: .spec.replicas
      priority: 0
    - name: Current
      type: integer
      jsonPath: .status.replicas
      priority: 0
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    schema:
      openAPIV3Schema:
        description: How many workers one role of a DisaggDeployment has, for `kubectl scale`, HPA and
          KEDA.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: How many workers one role of a DisaggDeployment has, for `kubectl scale`, HPA
              and KEDA.
            required:
            - replicas
            - declaredReplicas
            type: object
            properties:
              replicas:
                description: Workers. A change to the role's `replicas` in the DisaggDeployment overwrites
                  it, once.
                maximum: 1000
                minimum: 0
                type: integer
              declaredReplicas:
                description: The role's `replicas` in the DisaggDeployment, as last copied. Only for the
                  operator.
                maximum: 1000
                minimum: 0
                type: integer
              onDemand:
                description: Whether the DisaggDeployment lets the role sleep with no worker. Only for
                  the operator.
                type: boolean
                default: false
          status:
            description: What the operator last saw.
            required:
            - replicas
            - readyReplicas
            - selector
            type: object
            properties:
              replicas:
                description: Workers of all revisions.
                type: integer
              readyReplicas:
                description: Those of them that are ready.
                type: integer
              selector:
                description: Selects one pod of each of them, its leader.
                type: string
        x-kubernetes-validations:
        - rule: self.spec.declaredReplicas > 0 || self.spec.replicas == 0
          fieldPath: .spec.replicas
          message: the role is turned off; raise its replicas in the DisaggDeployment
        - rule: self.spec.replicas > 0 || self.spec.declaredReplicas == 0 || self.spec.onDemand || !self.metadata.name.endsWith('-prefill')
          fieldPath: .spec.replicas
          message: 'routers expect a prefill worker; keep at least 1, list the role in router.onDemand,
            or turn the role off with prefill.replicas: 0 in the DisaggDeployment'

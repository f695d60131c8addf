apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxwarmpools.extensions.agents.x-k8s.io
spec:
  group: extensions.agents.x-k8s.io
  scope: Namespaced
  names:
    kind: SandboxWarmPool
    plural: sandboxwarmpools
    singular: sandboxwarmpool
    shortNames: [swp]
    categories: [varve]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources:
        status: {}
        scale:
          specReplicasPath: .spec.replicas
          statusReplicasPath: .status.replicas
          labelSelectorPath: .status.selector
      additionalPrinterColumns:
        - { name: Ready, type: integer, jsonPath: .status.readyReplicas }
        - { name: Desired, type: integer, jsonPath: .spec.replicas }
        - { name: Template, type: string, jsonPath: .spec.sandboxTemplateRef.name }
        - { name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason' }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
        - { name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1 }
      schema:
        openAPIV3Schema:
          description: Sandboxes that are kept ready for claims.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [sandboxTemplateRef]
              properties:
                sandboxTemplateRef:
                  type: object
                  required: [name]
                  properties:
                    name: { type: string, minLength: 1, maxLength: 253 }
                replicas: { type: integer, format: int32, minimum: 0, default: 1 }
                updateStrategy:
                  type: object
                  properties:
                    type:
                      description: After an edit of the template, Recreate replaces the members at once. OnReplenish lets them be claimed.
                      type: string
                      enum: [OnReplenish, Recreate]
                      default: OnReplenish
            status:
              type: object
              properties:
                replicas: { type: integer, format: int32 }
                readyReplicas: { type: integer, format: int32 }
                selector: { type: string }
                observedGeneration: { type: integer, format: int64 }
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: { type: string }
                      status: { type: string, enum: ["True", "False", Unknown] }
                      reason: { type: string }
                      message: { type: string }
                      lastTransitionTime: { type: string, format: date-time }
                      observedGeneration: { type: integer, format: int64 }

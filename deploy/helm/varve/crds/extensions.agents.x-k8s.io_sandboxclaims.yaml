apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxclaims.extensions.agents.x-k8s.io
spec:
  group: extensions.agents.x-k8s.io
  scope: Namespaced
  names:
    kind: SandboxClaim
    plural: sandboxclaims
    singular: sandboxclaim
    categories: [varve]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - { name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status' }
        - { name: Sandbox, type: string, jsonPath: .status.sandbox.name }
        - { name: Sandbox ID, type: string, jsonPath: .status.sandbox.sandboxID }
        - { name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason' }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
        - { name: Pool, type: string, jsonPath: .spec.warmPoolRef.name, priority: 1 }
        - { name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1 }
      schema:
        openAPIV3Schema:
          description: Takes a Sandbox from a pool, or has one made from the pool's template.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [warmPoolRef]
              properties:
                warmPoolRef:
                  type: object
                  required: [name]
                  properties:
                    name: { type: string, minLength: 1, maxLength: 253 }
                lifecycle:
                  type: object
                  properties:
                    shutdownTime: { type: string, format: date-time }
                    ttlSecondsAfterFinished: { type: integer, format: int32, minimum: 0 }
                    shutdownPolicy:
                      description: The Sandbox is always deleted at the end. Retain keeps the claim.
                      type: string
                      enum: [Retain, Delete, DeleteForeground]
                      default: Retain
                additionalPodMetadata:
                  type: object
                  properties:
                    labels: { type: object, additionalProperties: { type: string } }
                    annotations: { type: object, additionalProperties: { type: string } }
                env:
                  description: Variables for the container. With any, the claim takes no warm Sandbox.
                  type: array
                  maxItems: 1024
                  items:
                    type: object
                    required: [name, value]
                    properties:
                      name: { type: string, minLength: 1 }
                      value: { type: string }
                      containerName: { type: string }
                volumeClaimTemplates:
                  description: Volumes for the Sandbox. With any, the claim takes no warm one.
                  type: array
                  maxItems: 24
                  items:
                    type: object
                    required: [spec]
                    properties:
                      metadata:
                        type: object
                        properties:
                          name: { type: string, maxLength: 63 }
                          labels: { type: object, additionalProperties: { type: string } }
                          annotations: { type: object, additionalProperties: { type: string } }
                      spec: { type: object, x-kubernetes-preserve-unknown-fields: true }
            status:
              type: object
              properties:
                sandbox:
                  type: object
                  properties:
                    name: { type: string }
                    sandboxID:
                      description: The ID that the E2B SDKs and the varve command connect to.
                      type: string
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

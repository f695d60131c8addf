apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxsnapshots.varve.dev
spec:
  group: varve.dev
  scope: Namespaced
  names:
    kind: SandboxSnapshot
    plural: sandboxsnapshots
    singular: sandboxsnapshot
    shortNames: [sbsnap]
    categories: [varve]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: { status: {} }
      additionalPrinterColumns:
        - { name: Source, type: string, jsonPath: .spec.sandboxRef.name }
        - { name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status' }
        - { name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason' }
        - { name: Class, type: string, jsonPath: .status.snapshotClassName }
        - { name: Expires, type: string, jsonPath: .status.expirationTime }
        - { name: Snapshot ID, type: string, priority: 1, jsonPath: .status.snapshotID }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
      schema:
        openAPIV3Schema:
          description: The disk and memory of a running sandbox, from which others can start.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [sandboxRef]
              properties:
                sandboxRef:
                  description: A Sandbox or a SandboxClaim of this namespace.
                  type: object
                  required: [name]
                  x-kubernetes-validations:
                    - { rule: self == oldSelf, message: cannot be changed. Make another SandboxSnapshot }
                  properties:
                    kind: { type: string, enum: [Sandbox, SandboxClaim], default: Sandbox }
                    name: { type: string, minLength: 1, maxLength: 253, pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$" }
                memory:
                  description: With false only the disk is kept, and what starts from it boots.
                  type: boolean
                  default: true
                  x-kubernetes-validations:
                    - { rule: self == oldSelf, message: cannot be changed. Make another SandboxSnapshot }
                snapshotClassName:
                  description: By default the class named "default", if there is one.
                  type: string
                  minLength: 1
                  maxLength: 253
                deletionPolicy:
                  description: Whether Varve's snapshot goes with this object. By default as its class says, or else Delete.
                  type: string
                  enum: [Delete, Retain]
                maxAge:
                  description: Such as 90m or 15d. The object is deleted this long after the capture. By default as its class says.
                  type: string
                  pattern: ^[1-9][0-9]{0,4}[smhd]$
            status:
              type: object
              properties:
                phase: { type: string, enum: [Pending, InProgress, Completed, Failed] }
                snapshotID: { type: string, description: What the E2B SDK takes as a template. }
                sandboxID: { type: string }
                snapshotClassName: { type: string }
                deletionPolicy:
                  { type: string, description: "The policy in force, which still holds if the class is deleted." }
                published: { type: boolean, description: The repository has all of it. }
                creationTime: { type: string, format: date-time }
                expirationTime: { type: string, format: date-time }
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, lastTransitionTime]
                    properties:
                      type: { type: string }
                      status: { type: string, enum: ["True", "False", Unknown] }
                      reason: { type: string }
                      message: { type: string }
                      observedGeneration: { type: integer, format: int64 }
                      lastTransitionTime: { type: string, format: date-time }

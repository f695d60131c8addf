apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxsnapshotclasses.varve.dev
spec:
  group: varve.dev
  scope: Cluster
  names:
    kind: SandboxSnapshotClass
    plural: sandboxsnapshotclasses
    singular: sandboxsnapshotclass
    shortNames: [sbsnapclass]
    categories: [varve]
  versions:
    - name: v1beta1
      served: true
      storage: true
      additionalPrinterColumns:
        - { name: Deletion Policy, type: string, jsonPath: .spec.deletionPolicy }
        - { name: Max Age, type: string, jsonPath: .spec.maxAge }
        - { name: Max Count, type: integer, jsonPath: .spec.maxCount }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
      schema:
        openAPIV3Schema:
          description: How long SandboxSnapshots are kept, and what their deletion does.
          type: object
          properties:
            spec:
              type: object
              default: {}
              properties:
                deletionPolicy:
                  description: Whether Varve's snapshot goes with its SandboxSnapshot.
                  type: string
                  enum: [Delete, Retain]
                  default: Delete
                maxAge:
                  description: Such as 90m or 15d. A SandboxSnapshot is deleted this long after its capture.
                  type: string
                  pattern: ^[1-9][0-9]{0,4}[smhd]$
                maxCount:
                  description: How many SandboxSnapshots of this class one sandboxRef keeps. The oldest are deleted.
                  type: integer
                  format: int32
                  minimum: 1

apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxvolumesets.varve.dev
spec:
  group: varve.dev
  scope: Namespaced
  names:
    kind: SandboxVolumeSet
    plural: sandboxvolumesets
    singular: sandboxvolumeset
    shortNames: [sbvols]
    categories: [varve]
  versions:
    - name: v1beta1
      served: true
      storage: true
      additionalPrinterColumns:
        - { name: First Volume, type: string, jsonPath: ".spec.mounts[0].volume" }
        - { name: First Path, type: string, jsonPath: ".spec.mounts[0].mountPath" }
        - { name: Claim Policy, type: string, jsonPath: .spec.claimPolicy }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
      schema:
        openAPIV3Schema:
          description: Volumes and workspaces for whatever names this set in the annotation varve.dev/volume-set.
          type: object
          properties:
            spec:
              type: object
              default: {}
              properties:
                mounts:
                  type: array
                  default: []
                  maxItems: 24
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [mountPath]
                  items:
                    type: object
                    required: [mountPath]
                    properties:
                      mountPath:
                        type: string
                        maxLength: 1024
                        pattern: ^(/[^/\x00]+)+$
                        x-kubernetes-validations:
                          - { rule: "!self.matches('/[.][.]?(/|$)')", message: 'may not have "." or ".." as a part' }
                      volume:
                        description: A volume or a workspace of the namespace's team. Without it the path is only kept for claims.
                        type: string
                        pattern: ^[A-Za-z0-9_-]{1,128}$
                      subPath:
                        type: string
                        maxLength: 1024
                        pattern: ^[^/\x00]+(/[^/\x00]+)*$
                        x-kubernetes-validations:
                          - {
                              rule: "!self.matches('(^|/)[.][.]?(/|$)')",
                              message: 'may not have "." or ".." as a part',
                            }
                      readOnly: { type: boolean, default: false }
                claimPolicy:
                  description: In a template's set, where a claim may mount. AnyPath, only at this set's FixedPaths, or nowhere.
                  type: string
                  enum: [AnyPath, FixedPaths, Disallowed]
                  default: AnyPath

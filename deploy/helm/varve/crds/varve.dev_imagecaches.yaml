apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: imagecaches.varve.dev
spec:
  group: varve.dev
  scope: Namespaced
  names:
    kind: ImageCache
    plural: imagecaches
    singular: imagecache
    shortNames: [imc]
    categories: [varve]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: { status: {} }
      additionalPrinterColumns:
        - { name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status' }
        - { name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason' }
        - { name: Images, type: integer, jsonPath: .status.readyImages }
        - { name: Warm Nodes, type: integer, jsonPath: .status.warmNodes }
        - { name: Nodes, type: integer, jsonPath: .status.chosenNodes }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
      schema:
        openAPIV3Schema:
          description: Images that are converted ahead of their first sandbox, and read into the caches of chosen nodes.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [images]
              properties:
                images:
                  description: Each has those fields of a container that its template depends on.
                  type: array
                  minItems: 1
                  maxItems: 64
                  items:
                    type: object
                    required: [image]
                    properties:
                      image: { type: string, minLength: 1, maxLength: 1024 }
                      imagePullPolicy: { type: string, enum: [Always, IfNotPresent] }
                      workingDir: { type: string, maxLength: 1024 }
                      securityContext:
                        type: object
                        properties:
                          runAsUser: { type: integer, format: int64, minimum: 0 }
                          runAsGroup: { type: integer, format: int64, minimum: 0 }
                      resources:
                        type: object
                        properties:
                          limits:
                            type: object
                            additionalProperties:
                              { x-kubernetes-int-or-string: true, anyOf: [{ type: integer }, { type: string }] }
                          requests:
                            type: object
                            additionalProperties:
                              { x-kubernetes-int-or-string: true, anyOf: [{ type: integer }, { type: string }] }
                imagePullSecrets:
                  type: array
                  maxItems: 16
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: { type: string, minLength: 1, maxLength: 253, pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$" }
                nodeNames:
                  description: Only Varve's nodes of these names. Under the chart they have the names of Kubernetes' nodes.
                  type: array
                  minItems: 1
                  maxItems: 1000
                  items: { type: string, minLength: 1, maxLength: 253 }
                nodeSelector:
                  description: Only Varve's nodes with these labels, as --node-label gives them.
                  type: object
                  maxProperties: 64
                  additionalProperties: { type: string, maxLength: 253 }
            status:
              type: object
              properties:
                readyImages: { type: integer }
                chosenNodes: { type: integer }
                warmNodes: { type: integer, description: How many of the chosen nodes have every image. }
                images:
                  type: array
                  items:
                    type: object
                    required: [image]
                    properties:
                      image: { type: string }
                      templateID: { type: string }
                      warmNodes: { type: integer }
                      problem: { type: string }
                observedGeneration: { type: integer, format: int64 }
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

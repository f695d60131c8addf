apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxes.agents.x-k8s.io
spec:
  group: agents.x-k8s.io
  scope: Namespaced
  names:
    kind: Sandbox
    plural: sandboxes
    singular: sandbox
    categories: [varve]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - { name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status' }
        - { name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason' }
        - { name: Sandbox ID, type: string, jsonPath: .status.sandboxID }
        - { name: Restarts, type: integer, jsonPath: .status.container.restartCount }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
        - { name: Image, type: string, jsonPath: ".spec.podTemplate.spec.containers[0].image", priority: 1 }
        - { name: Node, type: string, jsonPath: .status.nodeName, priority: 1 }
        - { name: Team, type: string, jsonPath: .status.team, priority: 1 }
        - { name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1 }
      schema:
        openAPIV3Schema:
          description: One microVM, described as a pod.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [podTemplate]
              x-kubernetes-validations:
                - rule: "has(oldSelf.volumeClaimTemplates) ? self.?volumeClaimTemplates.orValue([]) == oldSelf.volumeClaimTemplates : !has(self.volumeClaimTemplates)"
                  message: volumeClaimTemplates cannot change
              properties:
                podTemplate:
                  type: object
                  required: [spec]
                  properties:
                    metadata:
                      type: object
                      properties:
                        labels: { type: object, additionalProperties: { type: string } }
                        annotations: { type: object, additionalProperties: { type: string } }
                    spec:
                      description: A pod's spec. The controller checks the rest, and names what a microVM cannot honour in the Ready condition.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required: [containers]
                      properties:
                        containers:
                          type: array
                          minItems: 1
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [name, image]
                            properties:
                              name: { type: string, minLength: 1 }
                              image:
                                description: An image in a registry, or varve://NAME for one of Varve's templates.
                                type: string
                                minLength: 1
                              command: { type: array, items: { type: string } }
                              args: { type: array, items: { type: string } }
                              workingDir: { type: string }
                        restartPolicy: { type: string, enum: [Always, OnFailure, Never] }
                volumeClaimTemplates:
                  description: Volumes that are made for the Sandbox, outlive its machines, and are deleted with it.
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
                service:
                  description: True is refused, since no Service can reach a sandbox.
                  type: boolean
                operatingMode:
                  description: Suspended pauses the microVM. Its memory, processes and files are kept.
                  type: string
                  enum: [Running, Suspended]
                  default: Running
                shutdownTime:
                  description: When the microVM is killed.
                  type: string
                  format: date-time
                shutdownPolicy:
                  description: Whether this object is deleted at that time too.
                  type: string
                  enum: [Retain, Delete]
                  default: Retain
            status:
              type: object
              properties:
                sandboxID:
                  description: The ID that the E2B SDKs and the varve command connect to.
                  type: string
                team:
                  description: The team whose keys reach it.
                  type: string
                nodeName:
                  description: The ID of the Varve node that runs it.
                  type: string
                selector: { type: string }
                attempt:
                  description: Rises when a microVM is lost or could not start. Each value makes one at most.
                  type: integer
                container:
                  type: object
                  properties:
                    pid: { type: integer }
                    ready: { type: boolean }
                    restartCount: { type: integer }
                    crashes:
                      description: Short runs in a row, which set the wait before the next.
                      type: integer
                    startedAt: { type: string, format: date-time }
                    lastExit:
                      type: object
                      properties:
                        code: { type: integer }
                        at: { type: string, format: date-time }
                        message: { type: string }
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

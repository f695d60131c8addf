apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxtemplates.extensions.agents.x-k8s.io
spec:
  group: extensions.agents.x-k8s.io
  scope: Namespaced
  names:
    kind: SandboxTemplate
    plural: sandboxtemplates
    singular: sandboxtemplate
    categories: [varve]
  versions:
    - name: v1beta1
      served: true
      storage: true
      additionalPrinterColumns:
        - { name: Image, type: string, jsonPath: ".spec.podTemplate.spec.containers[0].image" }
        - { name: Network, type: string, jsonPath: .spec.networkPolicyManagement }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
      schema:
        openAPIV3Schema:
          description: What the Sandboxes of pools and claims are made from.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [podTemplate]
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
                envVarsInjectionPolicy:
                  description: Whether a claim may add variables, or also replace the template's.
                  type: string
                  enum: [Disallowed, Allowed, Overrides]
                  default: Disallowed
                volumeClaimTemplatesPolicy:
                  description: Whether a claim may add volumes, or also replace the template's.
                  type: string
                  enum: [Disallowed, Allowed, Overrides]
                  default: Disallowed
                networkPolicyManagement:
                  description: Unmanaged leaves sandboxes with Varve's default policy.
                  type: string
                  enum: [Managed, Unmanaged]
                  default: Managed
                networkPolicy:
                  description: Without it, sandboxes reach public addresses only.
                  type: object
                  properties:
                    ingress:
                      description: A rule that admits everything lets the port proxy answer without a traffic token.
                      type: array
                      maxItems: 1000
                      items:
                        type: object
                        properties:
                          ports:
                            type: array
                            items:
                              type: object
                              properties:
                                protocol: { type: string, enum: [TCP, UDP, SCTP] }
                                port: { x-kubernetes-int-or-string: true }
                                endPort: { type: integer }
                          from:
                            type: array
                            items:
                              type: object
                              properties:
                                ipBlock:
                                  type: object
                                  required: [cidr]
                                  properties:
                                    cidr: { type: string, maxLength: 64 }
                                    except: { type: array, items: { type: string, maxLength: 64 } }
                                podSelector: { type: object, x-kubernetes-preserve-unknown-fields: true }
                                namespaceSelector: { type: object, x-kubernetes-preserve-unknown-fields: true }
                    egress:
                      description: The addresses that sandboxes may reach. Edits apply to those that run.
                      type: array
                      maxItems: 1000
                      items:
                        type: object
                        properties:
                          ports:
                            type: array
                            items:
                              type: object
                              properties:
                                protocol: { type: string, enum: [TCP, UDP, SCTP] }
                                port: { x-kubernetes-int-or-string: true }
                                endPort: { type: integer }
                          to:
                            type: array
                            items:
                              type: object
                              properties:
                                ipBlock:
                                  type: object
                                  required: [cidr]
                                  properties:
                                    cidr: { type: string, maxLength: 64 }
                                    except: { type: array, items: { type: string, maxLength: 64 } }
                                podSelector: { type: object, x-kubernetes-preserve-unknown-fields: true }
                                namespaceSelector: { type: object, x-kubernetes-preserve-unknown-fields: true }

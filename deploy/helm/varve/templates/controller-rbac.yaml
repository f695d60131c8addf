{{- if .Values.controller.enabled }}
{{- $name := printf "%s-controller" (include "varve.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "varve.metadata" (list . "controller") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "varve.labels" (list . "controller") | nindent 4 }}
rules:
  - apiGroups: [agents.x-k8s.io]
    resources: [sandboxes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [agents.x-k8s.io]
    resources: [sandboxes/status]
    verbs: [patch]
  - apiGroups: [extensions.agents.x-k8s.io]
    resources: [sandboxtemplates, sandboxwarmpools]
    verbs: [list, watch]
  - apiGroups: [extensions.agents.x-k8s.io]
    resources: [sandboxclaims]
    verbs: [list, watch, patch, delete]
  - apiGroups: [extensions.agents.x-k8s.io]
    resources: [sandboxclaims/status, sandboxwarmpools/status]
    verbs: [patch]
  # Where owner references are policed, blockOwnerDeletion needs this.
  - apiGroups: [extensions.agents.x-k8s.io]
    resources: [sandboxclaims/finalizers, sandboxwarmpools/finalizers]
    verbs: [update]
  - apiGroups: [varve.dev]
    resources: [sandboxsnapshots]
    verbs: [list, watch, patch, delete]
  - apiGroups: [varve.dev]
    resources: [imagecaches, sandboxsnapshotclasses, sandboxvolumesets]
    verbs: [list, watch]
  - apiGroups: [varve.dev]
    resources: [sandboxsnapshots/status, imagecaches/status]
    verbs: [patch]
  # Only those that a pod template names are read. None can be listed.
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [get]
  # Its UID marks the cluster's sandboxes.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "varve.labels" (list . "controller") | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "varve.metadata" (list . "controller") | nindent 2 }}
rules:
  # RBAC cannot limit a create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [varve-controller]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "varve.metadata" (list . "controller") | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }} }
{{- end }}

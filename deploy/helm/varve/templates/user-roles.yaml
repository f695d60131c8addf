{{- if and .Values.controller.enabled .Values.controller.aggregateRoles }}
{{- $verbs := dict "view" (list "get" "list" "watch") "edit" (list "create" "update" "patch" "delete" "deletecollection") }}
{{- range $role, $allowed := $verbs }}
---
# `edit` includes `view`, and `admin` includes `edit`. No status is writable, as the controller trusts the IDs there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "varve.name" $ }}-{{ $role }}
  labels:
    {{- include "varve.labels" (list $ "controller") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [agents.x-k8s.io]
    resources: [sandboxes]
    verbs: {{ toJson $allowed }}
  - apiGroups: [extensions.agents.x-k8s.io]
    resources: [sandboxclaims, sandboxtemplates, sandboxwarmpools, sandboxwarmpools/scale]
    verbs: {{ toJson $allowed }}
  - apiGroups: [varve.dev]
    resources: [imagecaches, sandboxsnapshots, sandboxvolumesets]
    verbs: {{ toJson $allowed }}
{{- end }}
{{- end }}

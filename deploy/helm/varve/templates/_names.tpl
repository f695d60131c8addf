{{/* The release's name, short enough for every suffix to fit into a label. */}}
{{- define "varve.name" -}}
{{- ternary .Release.Name (printf "%s-varve" .Release.Name) (contains "varve" .Release.Name) | trunc 48 | trimSuffix "-" -}}
{{- end }}

{{/* These three take (list $ COMPONENT). */}}
{{- define "varve.selector" -}}
app.kubernetes.io/name: varve
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "varve.labels" -}}
{{ include "varve.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "varve.metadata" -}}
name: {{ include "varve.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "varve.labels" . | nindent 2 }}
{{- end }}

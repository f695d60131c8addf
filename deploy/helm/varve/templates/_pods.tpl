{{/* A pod's metadata, and the start of its spec. Takes (list $ COMPONENT). */}}
{{- define "varve.pod" -}}
{{- $root := first . }}
{{- $own := get $root.Values (last .) -}}
metadata:
  labels:
    {{- include "varve.labels" . | nindent 4 }}
  {{- with $own.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  # The variables that Kubernetes makes for a Service named varve-gateway would pass for Varve's settings.
  enableServiceLinks: false
  nodeSelector: {{ merge (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") $own.nodeSelector | toJson }}
  {{- range $field := list "tolerations" "affinity" "priorityClassName" }}
  {{- with get $own $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- with $root.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* The start of a container. Takes (list $ COMPONENT). */}}
{{- define "varve.container" -}}
{{- $root := first . }}
{{- $image := $root.Values.image -}}
name: {{ last . }}
image: {{ printf "%s:%s" (required "Set image.repository to where you pushed the image of deploy/Dockerfile." $image.repository) ($image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ (get $root.Values (last .)).resources | toJson }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "varve.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "varve.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "varve.selector" . | nindent 8 }}
{{- end }}

{{/* Takes how many seconds a start may take. Liveness never depends on etcd or S3, whose outage no restart mends. */}}
{{- define "varve.probes" -}}
startupProbe:
  httpGet: { path: /health, port: metrics }
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div . 2 }}
readinessProbe:
  httpGet: { path: /ready, port: metrics }
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: { path: /health, port: metrics }
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 9
{{- end }}

{{- define "varve.metricsArgs" -}}
- --metrics-host=0.0.0.0
- --metrics-port=9464
{{- end }}

{{/* Takes (list $ VARIABLE KEY). */}}
{{- define "varve.secretEnv" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ required "Set secretName to a Secret with api-key and cluster-token." (first .).Values.secretName | quote }}
      key: {{ last . }}
{{- end }}

{{- define "varve.gatewayAddress" -}}
{{ include "varve.name" . }}-gateway.{{ .Release.Namespace }}.svc:{{ .Values.gateway.service.port }}
{{- end }}

{{/* What nodes and gateways share. */}}
{{- define "varve.memberArgs" -}}
- --host=0.0.0.0
- --port=8000
- {{ print "--domain=" (.Values.domain | default (include "varve.gatewayAddress" .)) | quote }}
- {{ print "--etcd=" (join "," .Values.etcd.endpoints | required "Set etcd.endpoints to the URLs of an etcd's members.") | quote }}
- {{ print "--etcd-prefix=" .Values.etcd.prefix | quote }}
{{- if .Values.etcd.tlsSecretName }}
- --etcd-ca=/etc/varve/etcd/ca.crt
- --etcd-cert=/etc/varve/etcd/tls.crt
- --etcd-key=/etc/varve/etcd/tls.key
{{- end }}
{{ include "varve.metricsArgs" . }}
{{- end }}

{{- define "varve.etcdVolume" -}}
{{- with .Values.etcd.tlsSecretName -}}
- { name: etcd-tls, secret: { secretName: {{ quote . }} } }
{{- end }}
{{- end }}

{{- define "varve.etcdMount" -}}
{{- if .Values.etcd.tlsSecretName -}}
- { name: etcd-tls, mountPath: /etc/varve/etcd, readOnly: true }
{{- end }}
{{- end }}

{{/* More items of a list. */}}
{{- define "varve.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

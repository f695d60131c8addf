{{- $controller := .Values.controller }}
{{- if $controller.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "varve.metadata" (list . "controller") | nindent 2 }}
spec:
  replicas: {{ $controller.replicas }}
  selector:
    matchLabels:
      {{- include "varve.selector" (list . "controller") | nindent 6 }}
  template:
    {{- include "varve.pod" (list . "controller") | nindent 4 }}
      serviceAccountName: {{ include "varve.name" . }}-controller
      {{- include "varve.spread" (list . "controller") | nindent 6 }}
      containers:
        - {{ include "varve.container" (list . "controller") | indent 10 | trim }}
          command: [tini, --, varve, controller]
          args:
            - --url=http://{{ include "varve.gatewayAddress" . }}
            - --lease-namespace={{ .Release.Namespace }}
            {{- include "varve.metricsArgs" . | nindent 12 }}
            {{- include "varve.items" $controller.extraArgs | indent 12 }}
          {{- include "varve.unprivileged" . | nindent 10 }}
          ports:
            - { name: metrics, containerPort: 9464 }
          {{- include "varve.probes" 120 | nindent 10 }}
          env:
            {{- include "varve.secretEnv" (list . "VARVE_API_KEY" "api-key") | nindent 12 }}
            {{- include "varve.items" $controller.extraEnv | indent 12 }}
          volumeMounts:
            - { name: scratch, mountPath: /tmp }
            {{- include "varve.items" $controller.extraVolumeMounts | indent 12 }}
      volumes:
        - { name: scratch, emptyDir: { sizeLimit: 256Mi } }
        {{- include "varve.items" $controller.extraVolumes | indent 8 }}
{{- end }}

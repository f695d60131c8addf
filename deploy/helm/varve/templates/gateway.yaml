{{- $gateway := .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "varve.metadata" (list . "gateway") | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  selector:
    matchLabels:
      {{- include "varve.selector" (list . "gateway") | nindent 6 }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    {{- include "varve.pod" (list . "gateway") | nindent 4 }}
      automountServiceAccountToken: false
      {{- include "varve.spread" (list . "gateway") | nindent 6 }}
      containers:
        - {{ include "varve.container" (list . "gateway") | indent 10 | trim }}
          command: [tini, --, varve, gateway]
          args:
            {{- include "varve.memberArgs" . | nindent 12 }}
            {{- include "varve.items" $gateway.extraArgs | indent 12 }}
          {{- include "varve.unprivileged" . | nindent 10 }}
          ports:
            - { name: api, containerPort: 8000 }
            - { name: metrics, containerPort: 9464 }
          {{- include "varve.probes" 120 | nindent 10 }}
          # Connections keep arriving until every proxy has heard that the pod is going.
          lifecycle: { preStop: { sleep: { seconds: 5 } } }
          env:
            {{- include "varve.secretEnv" (list . "VARVE_CLUSTER_TOKEN" "cluster-token") | nindent 12 }}
            {{- include "varve.items" $gateway.extraEnv | indent 12 }}
          volumeMounts:
            - { name: scratch, mountPath: /tmp }
            {{- include "varve.etcdMount" . | nindent 12 }}
            {{- include "varve.items" $gateway.extraVolumeMounts | indent 12 }}
      volumes:
        - { name: scratch, emptyDir: { sizeLimit: 256Mi } }
        {{- include "varve.etcdVolume" . | nindent 8 }}
        {{- include "varve.items" $gateway.extraVolumes | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "varve.metadata" (list . "gateway") | nindent 2 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  selector:
    {{- include "varve.selector" (list . "gateway") | nindent 4 }}
  ports:
    - { name: api, port: {{ $gateway.service.port }}, targetPort: api }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "varve.metadata" (list . "gateway") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "varve.selector" (list . "gateway") | nindent 6 }}

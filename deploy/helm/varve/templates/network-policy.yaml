{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "varve.metadata" (list . "node") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "varve.selector" (list . "node") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: api }]
      from:
        {{- range list "gateway" "node" }}
        - podSelector:
            matchLabels:
              {{- include "varve.selector" (list $ .) | nindent 14 }}
        {{- end }}
    - ports: [{ port: metrics }]
{{- end }}

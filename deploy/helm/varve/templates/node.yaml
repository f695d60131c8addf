{{- $node := .Values.node }}
# It has no rights. It is there to be given a cloud's role for the repository.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "varve.metadata" (list . "node") | nindent 2 }}
  annotations: {{ toJson $node.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "varve.metadata" (list . "node") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "varve.selector" (list . "node") | nindent 6 }}
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    # Two servers cannot share a data directory, so the old pod must end first.
    rollingUpdate: { maxSurge: 0, maxUnavailable: {{ toJson $node.maxUnavailable }} }
  template:
    {{- include "varve.pod" (list . "node") | nindent 4 }}
      serviceAccountName: {{ include "varve.name" . }}-node
      terminationGracePeriodSeconds: {{ add $node.drainSeconds $node.stopSeconds }}
      containers:
        - {{ include "varve.container" (list . "node") | indent 10 | trim }}
          command: [tini, --, varve-node]
          args:
            {{- include "varve.memberArgs" . | nindent 12 }}
            - --node-name=$(DRAIN_NODE)
            - --advertise-url=http://$(POD_IP):8000
            - {{ print "--repository=" (required "Set repository.url to the S3 location that all nodes share." .Values.repository.url) | quote }}
            - --network-range={{ $node.network.range }}
            # From within a pod, Varve does not see the machine's own address.
            - --network-deny=$(HOST_IP)/32
            {{- range .Values.clusterCIDRs }}
            - --network-deny={{ . }}
            {{- else }}
            {{- fail "Set clusterCIDRs to the ranges of the cluster's pods, services and machines, which guests must not reach." }}
            {{- end }}
            {{- range $node.network.allow }}
            - --network-allow={{ . }}
            {{- end }}
            {{- range $node.network.dns }}
            - --network-dns={{ . }}
            {{- end }}
            {{- range $key, $value := $node.labels }}
            - {{ printf "--node-label=%s=%s" $key $value | quote }}
            {{- end }}
            {{- include "varve.items" $node.extraArgs | indent 12 }}
          securityContext: { privileged: true }
          # By default it is in /dev, which here is the host's.
          terminationMessagePath: /run/termination-log
          ports:
            - { name: api, containerPort: 8000 }
            - { name: metrics, containerPort: 9464 }
          {{- include "varve.probes" 900 | nindent 10 }}
          env:
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: HOST_IP, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }
            - { name: DRAIN_SECONDS, value: "{{ int $node.drainSeconds }}" }
            - { name: DRAIN_NODE, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: VARVE_DATA_DIR, value: /var/lib/varve }
            {{- include "varve.secretEnv" (list . "VARVE_CLUSTER_TOKEN" "cluster-token") | nindent 12 }}
            {{- include "varve.secretEnv" (list . "VARVE_API_KEY" "api-key") | nindent 12 }}
            {{- include "varve.items" $node.extraEnv | indent 12 }}
          {{- with .Values.repository.secretName }}
          envFrom:
            - secretRef: { name: {{ quote . }} }
          {{- end }}
          volumeMounts:
            - { name: data, mountPath: /var/lib/varve }
            - { name: devices, mountPath: /dev }
            - { name: modules, mountPath: /lib/modules, readOnly: true }
            {{- include "varve.etcdMount" . | nindent 12 }}
            {{- include "varve.items" $node.extraVolumeMounts | indent 12 }}
      volumes:
        - { name: data, hostPath: { path: {{ quote $node.dataDirectory }}, type: DirectoryOrCreate } }
        # A container's own /dev never gets the ublk devices that are made after its start.
        - { name: devices, hostPath: { path: /dev, type: Directory } }
        - { name: modules, hostPath: { path: /lib/modules } }
        {{- include "varve.etcdVolume" . | nindent 8 }}
        {{- include "varve.items" $node.extraVolumes | indent 8 }}

# docs/deploy.md explains these. Secrets are only ever named here, so Helm's records hold none.

image:
  # Required: where you pushed the image of deploy/Dockerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required: a Secret with `api-key` (an admin's key) and `cluster-token`.
secretName: ""

# Required: the IPv4 ranges of the cluster's pods, services and machines. No guest reaches them.
clusterCIDRs: []

# A sandbox's port is at PORT-ID.DOMAIN. By default the gateway's Service.
domain: ""

etcd:
  # Required: https://HOST:PORT of its members. Never Kubernetes' own.
  endpoints: []
  prefix: /varve
  # A Secret with `ca.crt`, `tls.crt` and `tls.key`.
  tlsSecretName: ""

repository:
  # Required: s3://BUCKET/PREFIX?endpoint=URL&region=NAME
  url: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without it, give node.serviceAccountAnnotations a role.
  secretName: ""

node:
  dataDirectory: /var/lib/varve
  # What an ImageCache's nodeSelector chooses by.
  labels: {}
  network:
    range: 10.213.0.0/16
    # Not the cluster's DNS, which would show guests its services.
    dns: [1.1.1.1, 8.8.8.8]
    # Private ranges outside the cluster that guests may reach, as CIDR[:PORT].
    allow: []
  # A stopping pod moves its sandboxes to other nodes for this long,
  drainSeconds: 600
  # and then has this long to pause and publish those that are left.
  stopSeconds: 300
  maxUnavailable: 1
  serviceAccountAnnotations: {}
  # The VMs count as the pod's. Request what the machine can spare, or the kubelet evicts this pod first.
  resources:
    requests: { cpu: "1", memory: 2Gi }
  # Every machine that matches gets a privileged pod that runs untrusted guests, so none matches until it is labelled.
  nodeSelector: { varve.dev/node: "true" }
  tolerations:
    - { key: varve.dev/node, operator: Exists }
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

gateway:
  replicas: 2
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  resources:
    requests: { cpu: 250m, memory: 256Mi }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

controller:
  enabled: true
  replicas: 2
  # Lets the roles `view`, `edit` and `admin` work with sandboxes' resources.
  aggregateRoles: true
  resources:
    requests: { cpu: 100m, memory: 256Mi }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# Lets only gateways and other nodes reach a node's API.
networkPolicy:
  enabled: true

# Needs the Prometheus operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

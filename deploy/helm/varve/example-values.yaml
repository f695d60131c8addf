# The values that have no default.
image:
  repository: registry.example.com/varve
secretName: varve
clusterCIDRs: [10.244.0.0/16, 10.96.0.0/12, 10.0.0.0/24]
etcd:
  endpoints: ["http://etcd.varve.svc:2379"]
repository:
  url: s3://sandboxes/varve?region=eu-west-1
  secretName: varve-s3

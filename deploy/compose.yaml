# A cluster on one machine: etcd, S3, two nodes and a gateway. See docs/deploy.md.
name: varve

x-varve: &varve
  image: varve:local
  pull_policy: never
  restart: unless-stopped
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9464/ready"]
    interval: 5s
    timeout: 5s
    start_period: 10m

x-node-environment: &node-environment
  VARVE_CLUSTER_TOKEN: &token ${CLUSTER_TOKEN:?Set CLUSTER_TOKEN in deploy/.env}
  VARVE_API_KEY: ${API_KEY:?Set API_KEY in deploy/.env}
  VARVE_REPOSITORY: s3://varve/repository?endpoint=http://s3:9000&region=us-east-1
  AWS_ACCESS_KEY_ID: varve
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?Set S3_PASSWORD in deploy/.env}

x-node: &node
  <<: *varve
  entrypoint:
    - tini
    - --
    - varve-node
    - --host=0.0.0.0
    - --metrics-port=9464
    - --etcd=http://etcd:2379
    - --domain=localhost:${PORT:-8000}
  privileged: true
  stop_grace_period: 10m
  depends_on:
    etcd: { condition: service_healthy }
    s3: { condition: service_healthy }

services:
  etcd:
    image: ${ETCD_IMAGE:?Set ETCD_IMAGE in deploy/.env to an image of etcd 3.4 or later}
    restart: unless-stopped
    entrypoint: [etcd]
    command:
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    volumes: [etcd:/data]
    healthcheck:
      test: [CMD, etcdctl, endpoint, health]
      interval: 2s
      retries: 30

  s3:
    image: ${MINIO_IMAGE:?Set MINIO_IMAGE in deploy/.env to an image of MinIO from 2025 or later}
    restart: unless-stopped
    # MinIO takes a directory for a bucket.
    entrypoint: [sh, -c, mkdir -p /data/varve && exec minio server /data]
    environment:
      MINIO_ROOT_USER: varve
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD:?Set S3_PASSWORD in deploy/.env}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: [s3:/data]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9000/minio/health/cluster"]
      interval: 2s
      retries: 30

  node-1:
    <<: *node
    pull_policy: build
    build: { context: .., dockerfile: deploy/Dockerfile }
    command: [--node-name=node-1, "--advertise-url=http://node-1:8000"]
    environment: { <<: *node-environment, DRAIN_NODE: node-1 }
    # A container's own /dev never gets the ublk devices that are made after its start.
    volumes: [node-1:/var/lib/varve, /dev:/dev, /lib/modules:/lib/modules:ro]

  node-2:
    <<: *node
    command: [--node-name=node-2, "--advertise-url=http://node-2:8000"]
    environment: { <<: *node-environment, DRAIN_NODE: node-2 }
    volumes: [node-2:/var/lib/varve, /dev:/dev, /lib/modules:/lib/modules:ro]

  gateway:
    <<: *varve
    entrypoint: [tini, --, varve, gateway]
    command: [--host=0.0.0.0, --metrics-port=9464, "--etcd=http://etcd:2379", "--domain=localhost:${PORT:-8000}"]
    user: "65534"
    cap_drop: [ALL]
    environment: { VARVE_CLUSTER_TOKEN: *token }
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    depends_on:
      node-1: { condition: service_healthy }
      node-2: { condition: service_healthy }

volumes:
  etcd:
  s3:
  node-1:
  node-2:

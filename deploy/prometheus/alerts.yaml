# docs/operations.md says what to do about each. Check them with: promtool test rules alerts.test.yaml
groups:
  - name: varve-processes
    rules:
      - alert: VarveDown
        expr: up{job=~".*varve.*"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Prometheus cannot scrape this process.
      - alert: VarveNotReady
        expr: varve_ready == 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: The process runs, and cannot do its work.
      - alert: VarveRestarting
        expr: changes(process_start_time_seconds[30m]) > 3 and on (job, instance) varve_build_info
        labels: { severity: warning }
        annotations:
          summary: The process has restarted more than three times in half an hour.
  - name: varve-nodes
    rules:
      - alert: VarveDaemonDown
        expr: varve_daemon_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The block daemon does not answer, so guests' disks may be waiting.
      - alert: VarveDaemonRestarting
        expr: changes(varve_daemon_start_time_seconds[30m]) > 2
        labels: { severity: warning }
        annotations:
          summary: The block daemon has restarted more than twice in half an hour.
      - alert: VarveSandboxesLost
        expr: varve_recently_lost_sandboxes > 0
        labels: { severity: warning }
        annotations:
          summary: Sandboxes were lost in the last 15 minutes.
      - alert: VarveOperationsFailing
        expr: |
          sum by (job, instance) (increase(varve_operation_seconds_count{outcome="failed"}[10m])) > 2
          and sum by (job, instance) (rate(varve_operation_seconds_count{outcome="failed"}[10m]))
            / sum by (job, instance) (rate(varve_operation_seconds_count[10m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: More than 5% of creates, pauses, resumes, snapshots and forks fail.
      - alert: VarveStartsSlow
        expr: |
          histogram_quantile(0.9, sum by (job, instance, le) (
            rate(varve_operation_seconds_bucket{operation=~"create|resume", outcome="ok"}[10m])
          )) > 5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A tenth of creates and resumes take more than five seconds.
      - alert: VarveNodeFull
        expr: sum by (job, instance) (increase(varve_operation_seconds_count{outcome="full"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The node keeps refusing starts for lack of room.
      - alert: VarveMemoryShort
        expr: varve_memory_available_bytes < varve_memory_margin_bytes
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The node admits nothing, and may be shelving sandboxes.
      - alert: VarveDiskFilling
        expr: varve_disk_free_bytes / varve_disk_size_bytes < 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The data directory's disk is more than 90% full.
      - alert: VarveDiskFull
        expr: varve_disk_free_bytes < 2 ^ 30
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The data directory's disk has less than 1 GiB left.
      - alert: VarveUploadsStalled
        expr: varve_upload_backlog_age_seconds > 900
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: A snapshot or a pause has waited more than 15 minutes for the repository.
      - alert: VarveDeviceErrors
        expr: sum by (job, instance) (increase(varve_device_errors_total[10m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Guests' disks or memory are failing requests.
      - alert: VarveCacheThrashing
        expr: increase(varve_cache_fetched_bytes_total[30m]) > 2 * varve_cache_limit_bytes
        labels: { severity: warning }
        annotations:
          summary: The cache was filled more than twice over in half an hour.
  - name: varve-cluster
    rules:
      - alert: VarveNodeCutOff
        expr: varve_cluster_connected == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The node has lost etcd, and refuses changes.
      - alert: VarvePeerSentWrongBytes
        expr: sum by (job, instance) (increase(varve_peer_failures_total{reason="forged"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A peer sent bytes that did not match their digest.
      - alert: VarveNodesSilent
        expr: sum by (job, instance) (varve_gateway_nodes{state="silent"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A gateway knows nodes that do not answer.
      - alert: VarveGatewayErrors
        expr: |
          sum by (job, instance) (rate(varve_gateway_answer_seconds_count{route!="sandbox", status=~"5.."}[5m]))
            / sum by (job, instance) (rate(varve_gateway_answer_seconds_count{route!="sandbox"}[5m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: A gateway answers more than 5% of API requests with 5xx.
  - name: varve-controller
    rules:
      - alert: VarveControllerHasNoLeader
        expr: max by (job) (varve_controller_leader) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No controller holds the Lease, so nothing is reconciled.
      - alert: VarveControllerFailing
        expr: |
          sum by (job, instance) (rate(varve_controller_reconcile_duration_seconds_count{outcome="failed"}[10m]))
            / sum by (job, instance) (rate(varve_controller_reconcile_duration_seconds_count[10m])) > 0.25
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: More than a quarter of the controller's passes fail.
      - alert: VarveControllerBehind
        expr: sum by (job, instance) (varve_controller_queue_depth) > 100
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: More than 100 objects wait in the controller's queues.

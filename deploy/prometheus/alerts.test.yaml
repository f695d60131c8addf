# In each case the instance "bad" must alert, and "good" must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="varve", instance="bad"}', values: 0x60 }
      - { series: 'up{job="varve", instance="good"}', values: 1x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveDown
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: critical }
            exp_annotations:
              summary: Prometheus cannot scrape this process.
  - interval: 1m
    input_series:
      - { series: 'varve_ready{job="varve", instance="bad"}', values: 0x60 }
      - { series: 'varve_ready{job="varve", instance="good"}', values: 1x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveNotReady
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: critical }
            exp_annotations:
              summary: The process runs, and cannot do its work.
  - interval: 1m
    input_series:
      - { series: 'process_start_time_seconds{job="varve", instance="bad"}', values: 0+60x60 }
      - { series: 'varve_build_info{job="varve", instance="bad"}', values: 1x60 }
      - { series: 'process_start_time_seconds{job="varve", instance="good"}', values: 0x20 1200x40 }
      - { series: 'varve_build_info{job="varve", instance="good"}', values: 1x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveRestarting
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: The process has restarted more than three times in half an hour.
  - interval: 1m
    input_series:
      - { series: 'varve_daemon_up{job="varve", instance="bad"}', values: 0x60 }
      - { series: 'varve_daemon_up{job="varve", instance="good"}', values: 1x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveDaemonDown
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: critical }
            exp_annotations:
              summary: The block daemon does not answer, so guests' disks may be waiting.
  - interval: 1m
    input_series:
      - { series: 'varve_daemon_start_time_seconds{job="varve", instance="bad"}', values: 0+60x60 }
      - { series: 'varve_daemon_start_time_seconds{job="varve", instance="good"}', values: 0x20 1200x40 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveDaemonRestarting
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: The block daemon has restarted more than twice in half an hour.
  - interval: 1m
    input_series:
      - { series: 'varve_recently_lost_sandboxes{job="varve", instance="bad"}', values: 2x60 }
      - { series: 'varve_recently_lost_sandboxes{job="varve", instance="good"}', values: 0x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveSandboxesLost
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: Sandboxes were lost in the last 15 minutes.
  - interval: 1m
    input_series:
      - { series: 'varve_operation_seconds_count{job="varve", instance="bad", outcome="failed"}', values: 0+1x60 }
      - { series: 'varve_operation_seconds_count{job="varve", instance="bad", outcome="ok"}', values: 0+9x60 }
      - { series: 'varve_operation_seconds_count{job="varve", instance="good", outcome="failed"}', values: 0+1x60 }
      - { series: 'varve_operation_seconds_count{job="varve", instance="good", outcome="ok"}', values: 0+99x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveOperationsFailing
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: critical }
            exp_annotations:
              summary: More than 5% of creates, pauses, resumes, snapshots and forks fail.
  - interval: 1m
    input_series:
      - {
          series: 'varve_operation_seconds_bucket{job="varve", instance="bad", operation="resume", outcome="ok", le="1"}',
          values: 0+5x60,
        }
      - {
          series: 'varve_operation_seconds_bucket{job="varve", instance="bad", operation="resume", outcome="ok", le="10"}',
          values: 0+10x60,
        }
      - {
          series: 'varve_operation_seconds_bucket{job="varve", instance="bad", operation="resume", outcome="ok", le="+Inf"}',
          values: 0+10x60,
        }
      - {
          series: 'varve_operation_seconds_bucket{job="varve", instance="good", operation="resume", outcome="ok", le="1"}',
          values: 0+10x60,
        }
      - {
          series: 'varve_operation_seconds_bucket{job="varve", instance="good", operation="resume", outcome="ok", le="10"}',
          values: 0+10x60,
        }
      - {
          series: 'varve_operation_seconds_bucket{job="varve", instance="good", operation="resume", outcome="ok", le="+Inf"}',
          values: 0+10x60,
        }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveStartsSlow
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: A tenth of creates and resumes take more than five seconds.
  - interval: 1m
    input_series:
      - { series: 'varve_operation_seconds_count{job="varve", instance="bad", outcome="full"}', values: 0+1x60 }
      - { series: 'varve_operation_seconds_count{job="varve", instance="good", outcome="full"}', values: 3x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveNodeFull
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: The node keeps refusing starts for lack of room.
  - interval: 1m
    input_series:
      - { series: 'varve_memory_available_bytes{job="varve", instance="bad"}', values: 50x60 }
      - { series: 'varve_memory_margin_bytes{job="varve", instance="bad"}', values: 80x60 }
      - { series: 'varve_memory_available_bytes{job="varve", instance="good"}', values: 500x60 }
      - { series: 'varve_memory_margin_bytes{job="varve", instance="good"}', values: 80x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveMemoryShort
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: The node admits nothing, and may be shelving sandboxes.
  - interval: 1m
    input_series:
      - { series: 'varve_disk_free_bytes{job="varve", instance="bad"}', values: 9x60 }
      - { series: 'varve_disk_size_bytes{job="varve", instance="bad"}', values: 100x60 }
      - { series: 'varve_disk_free_bytes{job="varve", instance="good"}', values: 11x60 }
      - { series: 'varve_disk_size_bytes{job="varve", instance="good"}', values: 100x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveDiskFilling
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: The data directory's disk is more than 90% full.
  - interval: 1m
    input_series:
      - { series: 'varve_disk_free_bytes{job="varve", instance="bad"}', values: 1000000000x60 }
      - { series: 'varve_disk_free_bytes{job="varve", instance="good"}', values: 2000000000x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveDiskFull
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: critical }
            exp_annotations:
              summary: The data directory's disk has less than 1 GiB left.
  - interval: 1m
    input_series:
      - { series: 'varve_upload_backlog_age_seconds{job="varve", instance="bad"}', values: 0+60x60 }
      - { series: 'varve_upload_backlog_age_seconds{job="varve", instance="good"}', values: 30x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveUploadsStalled
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: critical }
            exp_annotations:
              summary: A snapshot or a pause has waited more than 15 minutes for the repository.
  - interval: 1m
    input_series:
      - { series: 'varve_device_errors_total{job="varve", instance="bad", kind="disk"}', values: 0+1x60 }
      - { series: 'varve_device_errors_total{job="varve", instance="good", kind="disk"}', values: 7x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveDeviceErrors
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: Guests' disks or memory are failing requests.
  - interval: 1m
    input_series:
      - { series: 'varve_cache_fetched_bytes_total{job="varve", instance="bad"}', values: 0+100x60 }
      - { series: 'varve_cache_limit_bytes{job="varve", instance="bad"}', values: 1000x60 }
      - { series: 'varve_cache_fetched_bytes_total{job="varve", instance="good"}', values: 0+10x60 }
      - { series: 'varve_cache_limit_bytes{job="varve", instance="good"}', values: 1000x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveCacheThrashing
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: The cache was filled more than twice over in half an hour.
  - interval: 1m
    input_series:
      - { series: 'varve_cluster_connected{job="varve", instance="bad"}', values: 0x60 }
      - { series: 'varve_cluster_connected{job="varve", instance="good"}', values: 1x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveNodeCutOff
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: critical }
            exp_annotations:
              summary: The node has lost etcd, and refuses changes.
  - interval: 1m
    input_series:
      - { series: 'varve_peer_failures_total{job="varve", instance="bad", reason="forged"}', values: 0x35 1x25 }
      - { series: 'varve_peer_failures_total{job="varve", instance="bad", reason="unanswered"}', values: 0x60 }
      - { series: 'varve_peer_failures_total{job="varve", instance="good", reason="forged"}', values: 0x60 }
      - { series: 'varve_peer_failures_total{job="varve", instance="good", reason="unanswered"}', values: 0+1x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarvePeerSentWrongBytes
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: A peer sent bytes that did not match their digest.
  - interval: 1m
    input_series:
      - { series: 'varve_gateway_nodes{job="varve", instance="bad", state="silent"}', values: 1x60 }
      - { series: 'varve_gateway_nodes{job="varve", instance="bad", state="sound"}', values: 2x60 }
      - { series: 'varve_gateway_nodes{job="varve", instance="good", state="silent"}', values: 0x60 }
      - { series: 'varve_gateway_nodes{job="varve", instance="good", state="sound"}', values: 3x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveNodesSilent
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: A gateway knows nodes that do not answer.
  - interval: 1m
    input_series:
      - {
          series: 'varve_gateway_answer_seconds_count{job="varve", instance="bad", route="POST /sandboxes", status="503"}',
          values: 0+1x60,
        }
      - {
          series: 'varve_gateway_answer_seconds_count{job="varve", instance="bad", route="POST /sandboxes", status="201"}',
          values: 0+9x60,
        }
      - {
          series: 'varve_gateway_answer_seconds_count{job="varve", instance="bad", route="sandbox", status="5xx"}',
          values: 0x60,
        }
      - {
          series: 'varve_gateway_answer_seconds_count{job="varve", instance="good", route="POST /sandboxes", status="503"}',
          values: 0x60,
        }
      - {
          series: 'varve_gateway_answer_seconds_count{job="varve", instance="good", route="POST /sandboxes", status="201"}',
          values: 0+9x60,
        }
      - {
          series: 'varve_gateway_answer_seconds_count{job="varve", instance="good", route="sandbox", status="5xx"}',
          values: 0+9x60,
        }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveGatewayErrors
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: critical }
            exp_annotations:
              summary: A gateway answers more than 5% of API requests with 5xx.
  - interval: 1m
    input_series:
      - { series: 'varve_controller_leader{job="bad", instance="a"}', values: 0x60 }
      - { series: 'varve_controller_leader{job="bad", instance="b"}', values: 0x60 }
      - { series: 'varve_controller_leader{job="good", instance="a"}', values: 0x60 }
      - { series: 'varve_controller_leader{job="good", instance="b"}', values: 1x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveControllerHasNoLeader
        exp_alerts:
          - exp_labels: { job: bad, severity: critical }
            exp_annotations:
              summary: No controller holds the Lease, so nothing is reconciled.
  - interval: 1m
    input_series:
      - {
          series: 'varve_controller_reconcile_duration_seconds_count{job="varve", instance="bad", outcome="failed"}',
          values: 0+5x60,
        }
      - {
          series: 'varve_controller_reconcile_duration_seconds_count{job="varve", instance="bad", outcome="conflict"}',
          values: 0+5x60,
        }
      - {
          series: 'varve_controller_reconcile_duration_seconds_count{job="varve", instance="good", outcome="failed"}',
          values: 0x60,
        }
      - {
          series: 'varve_controller_reconcile_duration_seconds_count{job="varve", instance="good", outcome="conflict"}',
          values: 0+5x60,
        }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveControllerFailing
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: More than a quarter of the controller's passes fail.
  - interval: 1m
    input_series:
      - { series: 'varve_controller_queue_depth{job="varve", instance="bad", kind="Sandbox"}', values: 150x60 }
      - { series: 'varve_controller_queue_depth{job="varve", instance="good", kind="Sandbox"}', values: 5x60 }
    alert_rule_test:
      - eval_time: 40m
        alertname: VarveControllerBehind
        exp_alerts:
          - exp_labels: { job: varve, instance: bad, severity: warning }
            exp_annotations:
              summary: More than 100 objects wait in the controller's queues.

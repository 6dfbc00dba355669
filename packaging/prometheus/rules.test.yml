rule_files: [rules.yml]
tests:
  - name: a failover is no outage
    interval: 1m
    input_series:
      - {series: 'strew_ready{job="strew-tracker",instance="a"}', values: 1x4 0x20}
      - {series: 'strew_ready{job="strew-tracker",instance="b"}', values: 0x5 1x5 0x15}
      - {series: 'strew_ready{job="strew-peer"}', values: 1x25}
    alert_rule_test:
      - {alertname: StrewNoLeader, eval_time: 9m}
      - alertname: StrewNoLeader
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No strew tracker leads, so nothing can be sent. See its log."
  - name: what mends itself wakes nobody
    interval: 1m
    input_series:
      - {series: 'strew_nodes_damaged', values: 1x5 0x5 2x30}
      - {series: 'strew_nodes_failing', values: 1x5 0x5 3x30}
      - {series: 'strew_peers{state="dead"}', values: 1x5 0x5 1x30}
      - {series: 'strew_peers{state="alive"}', values: 9x45}
    alert_rule_test:
      - {alertname: StrewNodesDamaged, eval_time: 15m}
      - {alertname: StrewNodesFailing, eval_time: 20m}
      - {alertname: StrewNodesDead, eval_time: 15m}
      - alertname: StrewNodesDamaged
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Nodes with a damaged or missing copy: 2. See `strew status`, and run `strew verify DEST --repair`."
      - alertname: StrewNodesFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Nodes that fail to fetch, or have trouble with a disk: 3. See `strew status`."
      - alertname: StrewNodesDead
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, state: dead}
            exp_annotations:
              summary: "Dead nodes: 1. Start them, or run `strew forget all`."
  - name: a node stays behind
    interval: 1m
    input_series:
      - {series: 'strew_nodes_behind_age_max_seconds', values: 0+60x60}
    alert_rule_test:
      - {alertname: StrewNodesBehind, eval_time: 29m}
      - alertname: StrewNodesBehind
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A node has been behind for 40m 0s. See `strew status`."
  - name: one disk fills, and another is only small
    interval: 1m
    input_series:
      - {series: 'strew_store_free_bytes{instance="filling"}', values: 300000-1000x200}
      - {series: 'strew_store_free_bytes{instance="small"}', values: 10x200}
    alert_rule_test:
      - {alertname: StrewDiskFilling, eval_time: 1h}
      - alertname: StrewDiskFilling
        eval_time: 3h
        exp_alerts:
          - exp_labels: {severity: warning, instance: filling}
            exp_annotations:
              summary: "At this pace, the disk of filling is full within 4 hours."

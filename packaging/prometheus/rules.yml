# Alerts for a strew cluster. Scrape each tracker or master under the job `strew-tracker`; the peers are optional.
groups:
  - name: strew
    rules:
      - alert: StrewNoLeader
        expr: absent(strew_ready{job="strew-tracker"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No strew tracker leads, so nothing can be sent. See its log.
      - alert: StrewNodesDamaged
        expr: strew_nodes_damaged > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Nodes with a damaged or missing copy: {{ $value }}. See `strew status`, and run `strew verify DEST --repair`."
      - alert: StrewNodesFailing
        expr: strew_nodes_failing > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nodes that fail to fetch, or have trouble with a disk: {{ $value }}. See `strew status`."
      - alert: StrewNodesBehind
        expr: strew_nodes_behind_age_max_seconds > 1800
        labels: {severity: warning}
        annotations:
          summary: "A node has been behind for {{ $value | humanizeDuration }}. See `strew status`."
      - alert: StrewNodesDead
        expr: strew_peers{state="dead"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Dead nodes: {{ $value }}. Start them, or run `strew forget all`."
      - alert: StrewDiskFilling
        expr: predict_linear(strew_store_free_bytes[6h], 4 * 3600) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "At this pace, the disk of {{ $labels.instance }} is full within 4 hours."

# docs/monitoring.md has a runbook entry for each alert. Each expression aggregates away the labels of the
# operator's pod, so that a change of leader does not reset the alert.
groups:
  - name: statestore
    rules:
      - alert: StateStoreDiskFilling
        expr: max by (node) (1 - statestore_disk_free_bytes / statestore_disk_capacity_bytes) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The state disk of {{ $labels.node }} is over 80% full"
      - alert: StateStoreBlockCacheMisses
        expr: |
          sum by (namespace, streaming_job) (rate(statestore_rocksdb_block_cache_misses_total[10m]))
            > sum by (namespace, streaming_job) (rate(statestore_rocksdb_block_cache_hits_total[10m])) / 4
          and sum by (namespace, streaming_job) (rate(statestore_rocksdb_block_cache_misses_total[10m])) > 10
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The block cache hit ratio of {{ $labels.namespace }}/{{ $labels.streaming_job }} is below 80%"
      - alert: StateStoreWriteStalls
        expr: sum by (namespace, streaming_job) (rate(statestore_rocksdb_stall_seconds_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "RocksDB stalls the writes of {{ $labels.namespace }}/{{ $labels.streaming_job }}"
      - alert: StateStoreCompactionBehind
        expr: sum by (namespace, streaming_job) (rate(statestore_rocksdb_compaction_seconds_total[10m])) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.streaming_job }} spends over 90% of its time on compaction"
      - alert: StateStoreFrequentFlushes
        expr: sum by (namespace, streaming_job) (rate(statestore_rocksdb_flush_seconds_total[10m])) > 0.3
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.streaming_job }} spends over 30% of its time on flushes"
      - alert: StateStoreKeysGrowing
        # Compares the daily minimum of the key count, so that a daily cycle does not count as growth.
        expr: |
          min by (namespace, streaming_job) (min_over_time(statestore_rocksdb_keys[1d]))
            > 1.05 * min by (namespace, streaming_job) (min_over_time(statestore_rocksdb_keys[1d] offset 1d))
          and min by (namespace, streaming_job) (min_over_time(statestore_rocksdb_keys[1d] offset 1d))
            > 1.05 * min by (namespace, streaming_job) (min_over_time(statestore_rocksdb_keys[1d] offset 2d))
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "The key count of {{ $labels.namespace }}/{{ $labels.streaming_job }} has grown by over 5% on two consecutive days"
      - alert: StateStoreMemoryNearLimit
        expr: |
          max by (namespace, streaming_job) (statestore_memory_peak_bytes / statestore_memory_limit_bytes) > 0.95
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.namespace }}/{{ $labels.streaming_job }} has used over 95% of its memory limit"
      - alert: StateStoreSnapshotStale
        expr: |
          min by (namespace, profile) (statestore_profile_condition{condition="Snapshots", reason!="NoSnapshotYet"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A snapshot of {{ $labels.namespace }}/{{ $labels.profile }} is failing or overdue"
      - alert: StateStoreStandbyCold
        expr: |
          min by (namespace, profile) (statestore_profile_condition{condition="Warm", reason!~"Off|NoJobs|StateOnHeap"}) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A job of {{ $labels.namespace }}/{{ $labels.profile }} has no warm standby node"
      - alert: StateStorePodsMissed
        expr: max by (namespace, profile) (statestore_missed_pods) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pods of {{ $labels.namespace }}/{{ $labels.profile }} run without the profile"
      - alert: StateStoreOperatorDown
        expr: absent(statestore_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica of the statestore operator is the leader, so the other alerts cannot fire

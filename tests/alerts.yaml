# Input for `promtool test rules`. In each case, the alert must fire only for the series labelled `bad`.
rule_files: [../charts/statestore/alerts.yaml]
evaluation_interval: 5m
tests:
  - name: StateStoreDiskFilling
    interval: 1m
    input_series:
      - {series: 'statestore_disk_free_bytes{node="bad"}', values: 19+0x20}
      - {series: 'statestore_disk_free_bytes{node="good"}', values: 21+0x20}
      - {series: 'statestore_disk_capacity_bytes{node="bad"}', values: 100+0x20}
      - {series: 'statestore_disk_capacity_bytes{node="good"}', values: 100+0x20}
    alert_rule_test:
      - alertname: StateStoreDiskFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: bad, severity: warning}
            exp_annotations:
              summary: The state disk of bad is over 80% full
  - name: StateStoreBlockCacheMisses
    interval: 1m
    input_series:
      - {series: 'statestore_rocksdb_block_cache_hits_total{namespace="shop", streaming_job="bad"}', values: 0+7900x45}
      - {series: 'statestore_rocksdb_block_cache_hits_total{namespace="shop", streaming_job="good"}', values: 0+8100x45}
      - {series: 'statestore_rocksdb_block_cache_misses_total{namespace="shop", streaming_job="bad"}', values: 0+2100x45}
      - {series: 'statestore_rocksdb_block_cache_misses_total{namespace="shop", streaming_job="good"}', values: 0+1900x45}
      - {series: 'statestore_rocksdb_block_cache_hits_total{namespace="shop", streaming_job="idle"}', values: 0+1x45}
      - {series: 'statestore_rocksdb_block_cache_misses_total{namespace="shop", streaming_job="idle"}', values: 0+5x45}
    alert_rule_test:
      - alertname: StateStoreBlockCacheMisses
        eval_time: 45m
        exp_alerts:
          - exp_labels: {namespace: shop, streaming_job: bad, severity: info}
            exp_annotations:
              summary: The block cache hit ratio of shop/bad is below 80%
  - name: StateStoreWriteStalls
    interval: 1m
    input_series:
      - {series: 'statestore_rocksdb_stall_seconds_total{namespace="shop", streaming_job="bad"}', values: 0+1x20}
      - {series: 'statestore_rocksdb_stall_seconds_total{namespace="shop", streaming_job="good"}', values: 0+30x2 60+0x17}
    alert_rule_test:
      - alertname: StateStoreWriteStalls
        eval_time: 20m
        exp_alerts:
          - exp_labels: {namespace: shop, streaming_job: bad, severity: warning}
            exp_annotations:
              summary: RocksDB stalls the writes of shop/bad
  - name: StateStoreCompactionBehind
    interval: 1m
    input_series:
      - {series: 'statestore_rocksdb_compaction_seconds_total{namespace="shop", streaming_job="bad"}', values: 0+60x45}
      - {series: 'statestore_rocksdb_compaction_seconds_total{namespace="shop", streaming_job="good"}', values: 0+50x45}
    alert_rule_test:
      - alertname: StateStoreCompactionBehind
        eval_time: 45m
        exp_alerts:
          - exp_labels: {namespace: shop, streaming_job: bad, severity: warning}
            exp_annotations:
              summary: shop/bad spends over 90% of its time on compaction
  - name: StateStoreFrequentFlushes
    interval: 1m
    input_series:
      - {series: 'statestore_rocksdb_flush_seconds_total{namespace="shop", streaming_job="bad"}', values: 0+20x45}
      - {series: 'statestore_rocksdb_flush_seconds_total{namespace="shop", streaming_job="good"}', values: 0+15x45}
    alert_rule_test:
      - alertname: StateStoreFrequentFlushes
        eval_time: 45m
        exp_alerts:
          - exp_labels: {namespace: shop, streaming_job: bad, severity: info}
            exp_annotations:
              summary: shop/bad spends over 30% of its time on flushes
  - name: StateStoreKeysGrowing
    interval: 1h
    input_series:
      - {series: 'statestore_rocksdb_keys{namespace="shop", streaming_job="bad"}', values: 1000+10x72}
      - {series: 'statestore_rocksdb_keys{namespace="shop", streaming_job="good"}', values: 1000+99x23 1000+99x23 1000+99x24}
      - {series: 'statestore_rocksdb_keys{namespace="shop", streaming_job="filled"}', values: 0+100x20 2000+0x51}
    alert_rule_test:
      - alertname: StateStoreKeysGrowing
        eval_time: 3d
        exp_alerts:
          - exp_labels: {namespace: shop, streaming_job: bad, severity: info}
            exp_annotations:
              summary: The key count of shop/bad has grown by over 5% on two consecutive days
  - name: StateStoreMemoryNearLimit
    interval: 1m
    input_series:
      - {series: 'statestore_memory_peak_bytes{namespace="shop", streaming_job="bad"}', values: 96+0x10}
      - {series: 'statestore_memory_peak_bytes{namespace="shop", streaming_job="good"}', values: 94+0x10}
      - {series: 'statestore_memory_limit_bytes{namespace="shop", streaming_job="bad"}', values: 100+0x10}
      - {series: 'statestore_memory_limit_bytes{namespace="shop", streaming_job="good"}', values: 100+0x10}
    alert_rule_test:
      - alertname: StateStoreMemoryNearLimit
        eval_time: 10m
        exp_alerts:
          - exp_labels: {namespace: shop, streaming_job: bad, severity: warning}
            exp_annotations:
              summary: A worker of shop/bad has used over 95% of its memory limit
  - name: StateStoreSnapshotStale
    interval: 1m
    input_series:
      - {series: 'statestore_profile_condition{namespace="shop", profile="bad", condition="Snapshots", reason="SnapshotFailing"}', values: 0+0x9 stale}
      - {series: 'statestore_profile_condition{namespace="shop", profile="bad", condition="Snapshots", reason="Overdue"}', values: _x10 0+0x10}
      - {series: 'statestore_profile_condition{namespace="shop", profile="good", condition="Snapshots", reason="OnTime"}', values: 1+0x20}
      - {series: 'statestore_profile_condition{namespace="shop", profile="new", condition="Snapshots", reason="NoSnapshotYet"}', values: 0+0x20}
    alert_rule_test:
      - alertname: StateStoreSnapshotStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {namespace: shop, profile: bad, severity: warning}
            exp_annotations:
              summary: A snapshot of shop/bad is failing or overdue
  - name: StateStoreStandbyCold
    interval: 1m
    input_series:
      - {series: 'statestore_profile_condition{namespace="shop", profile="bad", condition="Warm", reason="NoStandbyNode"}', values: 0+0x35}
      - {series: 'statestore_profile_condition{namespace="shop", profile="good", condition="Warm", reason="Filling"}', values: _x20 0+0x15}
      - {series: 'statestore_profile_condition{namespace="shop", profile="idle", condition="Warm", reason="NoJobs"}', values: 0+0x35}
    alert_rule_test:
      - alertname: StateStoreStandbyCold
        eval_time: 35m
        exp_alerts:
          - exp_labels: {namespace: shop, profile: bad, severity: warning}
            exp_annotations:
              summary: A job of shop/bad has no warm standby node
  - name: StateStorePodsMissed
    interval: 1m
    input_series:
      - {series: 'statestore_missed_pods{namespace="shop", profile="bad"}', values: 2+0x15}
      - {series: 'statestore_missed_pods{namespace="shop", profile="good"}', values: 2+0x4 0+0x10}
    alert_rule_test:
      - alertname: StateStorePodsMissed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {namespace: shop, profile: bad, severity: warning}
            exp_annotations:
              summary: Pods of shop/bad run without the profile
  - name: StateStoreOperatorDown
    interval: 1m
    input_series:
      - {series: 'statestore_leader{pod="a"}', values: 1+0x9 stale}
      - {series: 'statestore_leader{pod="b"}', values: 0+0x20}
    alert_rule_test:
      - alertname: StateStoreOperatorDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No replica of the statestore operator is the leader, so the other alerts cannot fire
      - {alertname: StateStoreOperatorDown, eval_time: 9m, exp_alerts: []}

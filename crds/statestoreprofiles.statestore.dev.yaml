# Generated from src/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: statestoreprofiles.statestore.dev
spec:
  group: statestore.dev
  names:
    categories:
    - statestore
    kind: StateStoreProfile
    plural: statestoreprofiles
    shortNames:
    - ssp
    singular: statestoreprofile
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.engine
      name: Engine
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.workers
      name: Workers
      type: integer
    - jsonPath: .status.conditions[?(@.type=="PodsCurrent")].reason
      name: Pods
      type: string
    - jsonPath: .status.conditions[?(@.type=="Warm")].reason
      name: Standby
      type: string
    - jsonPath: .spec.checkpoints.location
      name: Checkpoints
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A StateStoreProfile gives streaming jobs node-local disk, jemalloc, additional native memory, and recovery from prefetched state.
        properties:
          spec:
            description: |-
              The settings apply to every job whose pods have the label `statestore.dev/profile` set to the name of this
              profile.
            properties:
              checkpoints:
                description: Specifies where the jobs store their checkpoints, and the identity that reads them.
                properties:
                  caConfigMap:
                    description: |-
                      Names a ConfigMap whose `ca.crt` key contains the certificates of the private certificate authority that the
                      store uses.
                    maxLength: 253
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be the name of an object: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
                  endpoint:
                    description: |-
                      Specifies the URL of the object store if it is not the cloud's default endpoint, such as
                      `https://minio.storage:9000`.
                    maxLength: 253
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be an http:// or https:// URL without credentials or a query
                      rule: self.matches('^https?://[^@?#$[:space:]]+$')
                  hadoopConfigMap:
                    description: Names a ConfigMap that contains `core-site.xml` and `hdfs-site.xml`, which an HDFS name service requires.
                    maxLength: 253
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be the name of an object: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
                  instanceCredentials:
                    default: false
                    description: |-
                      If true, the cloud's metadata service is used when there are no other credentials. The node's role and
                      workload identity on GKE both require this.
                    type: boolean
                  location:
                    description: |-
                      Specifies the checkpoint directory of the jobs, or a parent of it, such as `s3://state/orders`. Only
                      checkpoints below this location are prefetched. The supported schemes are `s3`, `s3a`, `s3p`, `gs`, `abfs`,
                      `abfss`, `wasb`, `wasbs`, `hdfs` and `file`.
                    maxLength: 1024
                    type: string
                    x-kubernetes-validations:
                    - message: must be s3://BUCKET/PATH (or s3a, s3p, gs), abfss://CONTAINER@HOST/PATH (or abfs, wasbs), hdfs://HOST/PATH or file:///PATH, without credentials, a query, or empty, . or .. segments
                      rule: self.matches('^((s3[ap]?|gs)://[A-Za-z0-9][A-Za-z0-9._-]*|(abfss?|wasbs?)://[a-z0-9-]+@[a-z0-9.-]+|hdfs://[A-Za-z0-9._-]+(:[0-9]{1,5})?|file:(//)?/[^/?#]+)(/[^/?#]+)*/?$') && !self.matches('/[.][.]?(/|$)|[[:cntrl:]]')
                  region:
                    description: |-
                      Specifies the region of an S3 bucket. The default is `AWS_REGION` from the Secret, or `us-east-1` if that is
                      not set.
                    maxLength: 63
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be a region such as eu-west-1
                      rule: self.matches('^[A-Za-z0-9_-]+$')
                  secretName:
                    description: |-
                      Names a Secret in this namespace whose keys become environment variables: `AWS_*`, `GOOGLE_*`, `AZURE_*` or
                      `HADOOP_USER_NAME`. The credentials need only list and read access.
                    maxLength: 253
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be the name of an object: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
                  serviceAccountName:
                    description: |-
                      Names the service account that reads the checkpoints, for use with a cloud's workload identity. The default
                      is the service account of the workers.
                    maxLength: 253
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be the name of an object: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
                  volumeClaim:
                    description: Specifies the shared file system that contains a `file` location.
                    nullable: true
                    properties:
                      mountPath:
                        description: Specifies the path at which the job's pods mount the claim.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: must be an absolute path
                          rule: self.matches('^(/[A-Za-z0-9_][A-Za-z0-9._-]*)+/?$')
                      name:
                        description: Names a PersistentVolumeClaim that pods on several nodes can mount.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be the name of an object: lower-case letters, digits, ''-'' and ''.'''
                          rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
                      runAsUser:
                        description: |-
                          Specifies the user ID that owns the files in the volume. A restore uses it when the job has no worker to
                          copy the user ID from.
                        format: int64
                        maximum: 2147483647.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                    required:
                    - mountPath
                    - name
                    type: object
                required:
                - location
                type: object
                x-kubernetes-validations:
                - message: 'set secretName or serviceAccountName, not both: the Secret''s keys would hide the account''s identity'
                  rule: '!(has(self.secretName) && has(self.serviceAccountName))'
                - fieldPath: .volumeClaim
                  message: is required for a file location, which must lie below its mountPath
                  rule: '!self.location.startsWith(''file:'') || has(self.volumeClaim) && (self.location + ''/'').contains(self.volumeClaim.mountPath)'
              engine:
                description: Names the engine that the jobs run on.
                enum:
                - Flink
                - Spark
                type: string
              memory:
                default: {}
                description: Configures the native memory of each worker.
                properties:
                  headroom:
                    description: |-
                      Specifies the memory that is added to the pod's request and limit for native allocations outside RocksDB's
                      budget. The default is a tenth of the sum of the pod's memory and `rocksdb`, and at least 256Mi.
                    maxLength: 24
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi, 2Gi or 2G (the units are case-sensitive, and have no B)
                      rule: string(self).matches('^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$')
                  jemalloc:
                    description: |-
                      If true, jemalloc is preloaded into the workers. By default it is preloaded unless the pod sets
                      `DISABLE_JEMALLOC` or preloads another allocator.
                    nullable: true
                    type: boolean
                  rocksdb:
                    description: |-
                      Specifies the memory budget per worker for RocksDB's block cache and write buffers. The budget is added to
                      the pod's memory request and limit. By default, RocksDB uses the managed memory in Flink, and a quarter of
                      the heap size (at least 512Mi) in Spark. A job that keeps its state on the heap gets the budget as
                      additional heap.
                    maxLength: 24
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi, 2Gi or 2G (the units are case-sensitive, and have no B)
                      rule: string(self).matches('^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$')
                type: object
                x-kubernetes-validations:
                - fieldPath: .rocksdb
                  message: must be at least 64Mi; a number without a unit counts bytes
                  rule: '!has(self.rocksdb) || !string(self.rocksdb).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.rocksdb)).isLessThan(quantity(''64Mi''))'
                - fieldPath: .rocksdb
                  message: must be at most 4Ti
                  rule: '!has(self.rocksdb) || !string(self.rocksdb).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.rocksdb)).isGreaterThan(quantity(''4Ti''))'
                - fieldPath: .headroom
                  message: must be at most 4Ti
                  rule: '!has(self.headroom) || !string(self.headroom).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.headroom)).isGreaterThan(quantity(''4Ti''))'
              recovery:
                default:
                  standbyNodes: 1
                description: Configures the replicas, the takeover and the failure detection that shorten the recovery from a lost worker.
                properties:
                  bandwidth:
                    description: |-
                      Limits the download rate of a standby node for each job, in bytes per second. By default, the limit follows
                      the size of the replicas and the rate at which the job writes new files. No limit applies after a
                      termination notice, or while a restore waits for files.
                    maxLength: 24
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi, 2Gi or 2G (the units are case-sensitive, and have no B)
                      rule: string(self).matches('^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$')
                  cacheSize:
                    description: |-
                      Limits the size of one job's replicas on a node. By default, they may use the disk's free space, apart from
                      a margin for the workers.
                    maxLength: 24
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi, 2Gi or 2G (the units are case-sensitive, and have no B)
                      rule: string(self).matches('^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$')
                  detectionSeconds:
                    description: |-
                      Specifies how many seconds a worker's node may be unreachable before the worker is considered lost. A paused
                      JVM does not count as unreachable. The default is 10, unless the job configures its own heartbeats.
                    format: int32
                    maximum: 600.0
                    minimum: 5.0
                    nullable: true
                    type: integer
                  spareWorkers:
                    description: |-
                      Specifies how many idle TaskManagers run on the standby nodes, for Flink in native mode. Each one uses the
                      CPU and memory of a worker, and saves the startup time of a pod and a JVM in a recovery.
                    format: int32
                    maximum: 64.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  standbyNodes:
                    default: 1
                    description: |-
                      Specifies how many nodes hold a replica of each partition of a job's state. The nodes of the job's other
                      workers are used first.
                    format: int32
                    maximum: 8.0
                    minimum: 0.0
                    type: integer
                  takeover:
                    description: |-
                      If true, which is the default, the surviving TaskManagers of a Flink job run the partitions of a lost one in
                      reserve slots, which add up to 10% to their memory. If false, the job waits for a replacement pod.
                    nullable: true
                    type: boolean
                type: object
                x-kubernetes-validations:
                - fieldPath: .bandwidth
                  message: must be at least 1Mi; a number without a unit counts bytes
                  rule: '!has(self.bandwidth) || !string(self.bandwidth).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.bandwidth)).isLessThan(quantity(''1Mi''))'
                - fieldPath: .bandwidth
                  message: must be at most 1Ti
                  rule: '!has(self.bandwidth) || !string(self.bandwidth).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.bandwidth)).isGreaterThan(quantity(''1Ti''))'
                - fieldPath: .cacheSize
                  message: must be at least 64Mi; a number without a unit counts bytes
                  rule: '!has(self.cacheSize) || !string(self.cacheSize).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.cacheSize)).isLessThan(quantity(''64Mi''))'
                - fieldPath: .cacheSize
                  message: must be at most 1000Ti
                  rule: '!has(self.cacheSize) || !string(self.cacheSize).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.cacheSize)).isGreaterThan(quantity(''1000Ti''))'
              rocksdb:
                description: Configures RocksDB. The field names are the same for Flink and Spark.
                properties:
                  backgroundThreads:
                    description: Specifies how many flushes and compactions a RocksDB instance runs concurrently.
                    format: int32
                    maximum: 64.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  blockCacheSize:
                    description: |-
                      Specifies the part of a worker's memory budget that memtables cannot use. If `memory.rocksdb` is set, this
                      field determines `writeBufferRatio`. Otherwise it determines the budget.
                    maxLength: 24
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi, 2Gi or 2G (the units are case-sensitive, and have no B)
                      rule: string(self).matches('^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$')
                  blockSize:
                    description: Specifies the size of a data block before compression.
                    maxLength: 24
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi, 2Gi or 2G (the units are case-sensitive, and have no B)
                      rule: string(self).matches('^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$')
                  bloomFilterBits:
                    description: Specifies the number of Bloom filter bits per key. The value 0 disables the filter.
                    format: int32
                    maximum: 32.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  bytesPerSync:
                    description: Specifies how many bytes are written to a file between two syncs.
                    maxLength: 24
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi, 2Gi or 2G (the units are case-sensitive, and have no B)
                      rule: string(self).matches('^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$')
                  changelog:
                    description: |-
                      If true, checkpoints upload a changelog, and RocksDB's files are uploaded only in periodic snapshots. A
                      restore then replays the changelog.
                    nullable: true
                    type: boolean
                  compaction:
                    description: Selects the compaction style. `Universal` writes less than `Level`, but needs up to twice the disk space.
                    enum:
                    - Level
                    - Universal
                    - null
                    nullable: true
                    type: string
                  compactionRateLimit:
                    description: |-
                      Limits the total write rate of a worker's compactions and flushes, in bytes per second. Flushes have
                      priority.
                    maxLength: 24
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi, 2Gi or 2G (the units are case-sensitive, and have no B)
                      rule: string(self).matches('^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$')
                  compression:
                    description: Selects the compression algorithm for new files on every level.
                    enum:
                    - None
                    - Snappy
                    - Lz4
                    - Zstd
                    - null
                    nullable: true
                    type: string
                  highPriorityRatio:
                    description: |-
                      Specifies the fraction of the block cache in which index and filter blocks have priority over data blocks.
                      The default is 0.1.
                    format: double
                    maximum: 0.9
                    minimum: 0.01
                    nullable: true
                    type: number
                  incremental:
                    description: |-
                      If true, a checkpoint uploads only new files. Prefetching requires this, and Spark always does it. By
                      default, a Flink job keeps its own setting. If the value is `true`, no bucket lifecycle rule may expire the
                      job's checkpoint files.
                    nullable: true
                    type: boolean
                  indexes:
                    description: |-
                      Selects how indexes and filters are cached. With `Pinned`, the index and filter of a file are cached whole,
                      and those of level 0 are never evicted. With `Partitioned`, they are cached in small blocks, which suits
                      state that is much larger than memory.
                    enum:
                    - Pinned
                    - Partitioned
                    - null
                    nullable: true
                    type: string
                  metrics:
                    description: If true, the engine reports RocksDB's metrics for stalls, compactions and memory. Spark always reports them.
                    nullable: true
                    type: boolean
                  periodicCompactionSeconds:
                    description: |-
                      Specifies the age in seconds at which a file is compacted again. The value 0 disables periodic compaction.
                      In Flink, the field applies to state with a TTL and requires version 2.
                    format: int32
                    maximum: 315360000.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  preset:
                    description: |-
                      Selects a preset, which supplies values for the fields that are not set. Without a preset, the values of
                      `Balanced` apply to the settings that the job does not configure itself.
                    enum:
                    - Balanced
                    - PointLookup
                    - HeavyWrites
                    - LowMemory
                    - null
                    nullable: true
                    type: string
                  settings:
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                    description: Sets the engine's own configuration keys for state and checkpoints.
                    maxProperties: 128
                    type: object
                  snapshotBatches:
                    description: Specifies the minimum number of batches between RocksDB snapshots, for Spark with changelogs.
                    format: int32
                    maximum: 10000.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  snapshotSeconds:
                    description: |-
                      Specifies the number of seconds between RocksDB snapshots when changelogs are enabled. In Spark, this is the
                      maintenance interval.
                    format: int32
                    maximum: 86400.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  transferThreads:
                    description: Specifies how many files a RocksDB instance uploads or downloads concurrently, for Flink.
                    format: int32
                    maximum: 128.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  ttlFilterEntries:
                    description: Specifies after how many entries the TTL compaction filter reads the clock again, for Flink 2.
                    format: int32
                    maximum: 1000000000.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  writeBufferCount:
                    description: Specifies how many memtables a column family may have before its writes stall.
                    format: int32
                    maximum: 64.0
                    minimum: 2.0
                    nullable: true
                    type: integer
                  writeBufferRatio:
                    description: Specifies the fraction of RocksDB's memory budget that all memtables together may use. The default is 0.5.
                    format: double
                    maximum: 0.9
                    minimum: 0.05
                    nullable: true
                    type: number
                  writeBufferSize:
                    description: Specifies the size at which a memtable is flushed to disk.
                    maxLength: 24
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi, 2Gi or 2G (the units are case-sensitive, and have no B)
                      rule: string(self).matches('^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$')
                  writeBuffersToMerge:
                    description: Specifies how many full memtables are merged into one file.
                    format: int32
                    maximum: 63.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                type: object
                x-kubernetes-validations:
                - fieldPath: .writeBufferSize
                  message: must be at most 64Gi
                  rule: '!has(self.writeBufferSize) || !string(self.writeBufferSize).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.writeBufferSize)).isGreaterThan(quantity(''64Gi''))'
                - fieldPath: .blockCacheSize
                  message: must be at most 4Ti
                  rule: '!has(self.blockCacheSize) || !string(self.blockCacheSize).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.blockCacheSize)).isGreaterThan(quantity(''4Ti''))'
                - fieldPath: .blockSize
                  message: must be at most 16Mi
                  rule: '!has(self.blockSize) || !string(self.blockSize).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.blockSize)).isGreaterThan(quantity(''16Mi''))'
                - fieldPath: .bytesPerSync
                  message: must be at most 1Gi
                  rule: '!has(self.bytesPerSync) || !string(self.bytesPerSync).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.bytesPerSync)).isGreaterThan(quantity(''1Gi''))'
                - fieldPath: .compactionRateLimit
                  message: must be at most 64Gi
                  rule: '!has(self.compactionRateLimit) || !string(self.compactionRateLimit).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.compactionRateLimit)).isGreaterThan(quantity(''64Gi''))'
              snapshots:
                description: Configures the location, the schedule and the retention of durable snapshots.
                nullable: true
                properties:
                  deadlineSeconds:
                    default: 3600
                    description: Specifies how many seconds a snapshot may take, measured from the creation of its StateSnapshot.
                    format: int32
                    maximum: 86400.0
                    minimum: 10.0
                    type: integer
                  format:
                    description: Selects the format of Flink savepoints. The default is `Native`, which can be prefetched.
                    enum:
                    - Native
                    - Canonical
                    - null
                    nullable: true
                    type: string
                  location:
                    description: |-
                      Specifies the directory that stores the snapshots, such as `s3://backups/orders`. The archive of each job is
                      the subdirectory `NAMESPACE/JOB`.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be s3://BUCKET/PATH (or s3a, s3p, gs), abfss://CONTAINER@HOST/PATH (or abfs, wasbs), hdfs://HOST/PATH or file:///PATH, without credentials, a query, or empty, . or .. segments
                      rule: self.matches('^((s3[ap]?|gs)://[A-Za-z0-9][A-Za-z0-9._-]*|(abfss?|wasbs?)://[a-z0-9-]+@[a-z0-9.-]+|hdfs://[A-Za-z0-9._-]+(:[0-9]{1,5})?|file:(//)?/[^/?#]+)(/[^/?#]+)*/?$') && !self.matches('/[.][.]?(/|$)|[[:cntrl:]]')
                  retention:
                    default:
                      count: 10
                    description: Selects which snapshots of a job are retained. The newest snapshot is always retained.
                    properties:
                      count:
                        default: 10
                        description: Specifies the maximum number of snapshots to retain for each job.
                        format: int32
                        maximum: 1000.0
                        minimum: 1.0
                        type: integer
                      days:
                        description: Specifies the age in days after which a snapshot is deleted, even if fewer than `count` remain.
                        format: int32
                        maximum: 36500.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                    type: object
                  schedule:
                    description: |-
                      Specifies the schedule as a cron expression with five fields, such as `0 */6 * * *`. Without a schedule,
                      snapshots are taken only on request.
                    maxLength: 200
                    nullable: true
                    type: string
                  secretName:
                    description: |-
                      Names a Secret with credentials that can read the checkpoints and write the snapshots. For snapshots, it
                      replaces the identity in `checkpoints`.
                    maxLength: 253
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be the name of an object: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
                  serviceAccountName:
                    description: |-
                      Names a service account that can read the checkpoints and write the snapshots. For snapshots, it replaces
                      the identity in `checkpoints`.
                    maxLength: 253
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be the name of an object: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
                  suspend:
                    default: false
                    description: If true, the schedule and retention are paused.
                    type: boolean
                  timeZone:
                    description: Specifies the time zone of the schedule, such as `Europe/Berlin`. The default is UTC.
                    maxLength: 63
                    nullable: true
                    type: string
                  volumeClaim:
                    description: Specifies the shared file system that contains a `file` location.
                    nullable: true
                    properties:
                      mountPath:
                        description: Specifies the path at which the job's pods mount the claim.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: must be an absolute path
                          rule: self.matches('^(/[A-Za-z0-9_][A-Za-z0-9._-]*)+/?$')
                      name:
                        description: Names a PersistentVolumeClaim that pods on several nodes can mount.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be the name of an object: lower-case letters, digits, ''-'' and ''.'''
                          rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
                      runAsUser:
                        description: |-
                          Specifies the user ID that owns the files in the volume. A restore uses it when the job has no worker to
                          copy the user ID from.
                        format: int64
                        maximum: 2147483647.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                    required:
                    - mountPath
                    - name
                    type: object
                required:
                - location
                type: object
                x-kubernetes-validations:
                - message: 'set secretName or serviceAccountName, not both: the Secret''s keys would hide the account''s identity'
                  rule: '!(has(self.secretName) && has(self.serviceAccountName))'
                - fieldPath: .volumeClaim
                  message: is required for a file location, which must lie below its mountPath
                  rule: '!self.location.startsWith(''file:'') || has(self.volumeClaim) && (self.location + ''/'').contains(self.volumeClaim.mountPath)'
              volume:
                default:
                  localDisk: Preferred
                description: Configures the directory that each worker gets on a node-local disk.
                properties:
                  localDisk:
                    default: Preferred
                    description: |-
                      Selects the behavior on a node where the agent's path is not a dedicated disk. With `Preferred`, the worker
                      gets a directory on the root disk, and the status reports this. With `Required`, the mount is rejected, and
                      the worker is replaced on another node.
                    enum:
                    - Preferred
                    - Required
                    type: string
                  nodeSelector:
                    additionalProperties:
                      maxLength: 63
                      type: string
                    description: |-
                      Selects the nodes that have the disk by their labels. Workers and standby nodes are restricted to these
                      nodes.
                    maxProperties: 16
                    type: object
                    x-kubernetes-validations:
                    - message: must hold valid label keys and values
                      rule: self.all(key, key.matches('^([a-z0-9][a-z0-9.-]{0,252}/)?[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?$') && self[key].matches('^([A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?)?$'))
                  size:
                    description: |-
                      Specifies the disk space that each worker requests. A worker that uses more is replaced when the disk of its
                      node is almost full.
                    maxLength: 24
                    nullable: true
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi, 2Gi or 2G (the units are case-sensitive, and have no B)
                      rule: string(self).matches('^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$')
                type: object
                x-kubernetes-validations:
                - fieldPath: .size
                  message: must be at least 64Mi; a number without a unit counts bytes
                  rule: '!has(self.size) || !string(self.size).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.size)).isLessThan(quantity(''64Mi''))'
                - fieldPath: .size
                  message: must be at most 1000Ti
                  rule: '!has(self.size) || !string(self.size).matches(''^[0-9]{1,15}([.][0-9]{1,6})?([kMGT]|[KMGT]i)?$'') || !quantity(string(self.size)).isGreaterThan(quantity(''1000Ti''))'
            required:
            - checkpoints
            - engine
            type: object
            x-kubernetes-validations:
            - fieldPath: .recovery.spareWorkers
              message: is for Flink; in Spark, the other executors take over
              rule: self.engine == 'Flink' || !has(self.recovery) || !has(self.recovery.spareWorkers) || self.recovery.spareWorkers == 0
            - fieldPath: .recovery.takeover
              message: can be false only for Flink; in Spark, the other executors always take over
              rule: self.engine == 'Flink' || !has(self.recovery) || !has(self.recovery.takeover) || self.recovery.takeover
            - fieldPath: .snapshots.format
              message: is for Flink's savepoints
              rule: self.engine == 'Flink' || !has(self.snapshots) || !has(self.snapshots.format)
          status:
            description: The status reports what the operator observed.
            nullable: true
            properties:
              conditions:
                description: |-
                  Lists the conditions of the profile. `Ready` is true when new pods get the profile's settings. `PodsCurrent`
                  is true when every labelled pod runs the current version of the profile. `LocalDisk` is true when no worker
                  or replica is on a node's root disk. `JobsConfigured` is true when every job has the settings that
                  prefetching needs. `Warm` is true when every job has all of its standby nodes, each at least 90% filled.
                  `CoordinatorsRestart` is true when every job would continue after the loss of its JobManager or driver.
                  `MemoryFits` is true when no worker was denied its added memory, ran out of memory, or came near its limit.
                  `DiskFits` is true when `volume.size` is reserved and no worker exceeds it. `Snapshots` is true when no
                  snapshot is failing or overdue.
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              diskResource:
                description: Names the resource that new workers use to request `volume.size`.
                nullable: true
                type: string
              jobs:
                description: Lists the jobs that use the profile.
                items:
                  properties:
                    checkpointFolders:
                      description: Lists the checkpoint directories that the standby nodes prefetch from, as reported by the engine.
                      items:
                        type: string
                      type: array
                    copies:
                      default: 0
                      description: Gives the number of replicas that each part of the job's state has.
                      format: int32
                      type: integer
                    diskUsed:
                      description: Gives the highest disk usage of any worker of the job.
                      nullable: true
                      type: string
                    fullCheckpoints:
                      description: |-
                        Is true if every checkpoint uploads all state of the job. The job then has no standby node, because that
                        node would download all state for every checkpoint.
                      type: boolean
                    goneSince:
                      description: |-
                        Records when the last pod of the job disappeared. The standby nodes are kept for two more minutes, in case
                        the job is restarting.
                      format: date-time
                      nullable: true
                      type: string
                    landingNodes:
                      description: |-
                        Lists the standby nodes that hold the state of the workers that are being lost, if only some standby nodes
                        hold it. New workers prefer these nodes.
                      items:
                        type: string
                      type: array
                    memory:
                      description: Reports how the memory of the job's workers is allocated, and how much of it they used.
                      nullable: true
                      properties:
                        limit:
                          description: Gives the sum of `plan`, which is the container's memory limit, or its request if it has no limit.
                          type: string
                        oomKilled:
                          description: Names the last worker that the kernel killed because it ran out of memory.
                          nullable: true
                          type: string
                        peak:
                          description: Gives the highest anonymous memory usage that was observed in any worker, rounded up to a whole MiB.
                          nullable: true
                          type: string
                        plan:
                          description: Lists the parts of the newest worker's memory, each with its size.
                          items:
                            type: string
                          type: array
                        recommendation:
                          description: Recommends a change to the profile, based on these measurements.
                          nullable: true
                          type: string
                        since:
                          description: |-
                            Records when the workers first had this plan. `peak`, `oomKilled` and `recommendation` are reset when the
                            plan changes.
                          format: date-time
                          type: string
                      required:
                      - limit
                      - plan
                      - since
                      type: object
                    memoryShortageTime:
                      description: |-
                        Records the last time that added memory prevented a worker from starting. For five minutes after this time,
                        new workers get no added memory.
                      format: date-time
                      nullable: true
                      type: string
                    name:
                      description: Gives the name of the job, which is the cluster ID for Flink and the application name for Spark.
                      type: string
                    outlivesCoordinator:
                      description: |-
                        Is true if the job would continue after the loss of its JobManager or driver. The field is absent while this
                        is unknown.
                      nullable: true
                      type: boolean
                    problems:
                      description: Lists the problems that prevent a fast recovery of the job, each with the change that fixes it.
                      items:
                        type: string
                      type: array
                    reserveShortageTime:
                      description: |-
                        Records the last time that the memory of reserve slots prevented a worker from starting. For five minutes after
                        this time, new workers get no reserve slots.
                      format: date-time
                      nullable: true
                      type: string
                    restoreNodes:
                      description: Lists the nodes that prefetch the snapshot of a requested restore.
                      items:
                        type: string
                      type: array
                    restoredSavepoints:
                      description: |-
                        Lists the savepoints that a Flink job was restored from. The job's checkpoints share SST files with a
                        savepoint that it claimed.
                      items:
                        type: string
                      type: array
                    snapshots:
                      description: Describes the next scheduled snapshot and the last successful snapshot of the job.
                      nullable: true
                      properties:
                        heldBy:
                          description: Names the failed StateSnapshot that holds the schedule. The condition of that snapshot gives the cause.
                          nullable: true
                          type: string
                        lastSuccess:
                          description: Names the newest StateSnapshot that is ready.
                          nullable: true
                          type: string
                        nextRun:
                          description: |-
                            Gives the time at which the next snapshot is due. The time is in the past while the job is down, another
                            snapshot is in progress, or the schedule is held.
                          format: date-time
                          nullable: true
                          type: string
                        schedule:
                          description: Gives the schedule and the time zone from which `nextRun` was computed.
                          nullable: true
                          type: string
                        seconds:
                          description: Gives the number of seconds that the `lastSuccess` snapshot took.
                          format: int64
                          nullable: true
                          type: integer
                        size:
                          description: Gives the size of the `lastSuccess` snapshot.
                          nullable: true
                          type: string
                        takenAt:
                          description: Gives the time at which the `lastSuccess` snapshot was taken.
                          format: date-time
                          nullable: true
                          type: string
                      type: object
                    spareWorkers:
                      description: Lists the workers that run no task and are ready to take over.
                      items:
                        type: string
                      type: array
                    standbys:
                      description: Lists the standby nodes, which hold replicas of the job's state.
                      items:
                        properties:
                          checkpoint:
                            description: Gives the ID of the newest checkpoint that the node has read. For Spark, this is the batch ID.
                            format: int64
                            nullable: true
                            type: integer
                          lagSeconds:
                            description: Gives the number of seconds for which the node has been missing files of the newest checkpoint.
                            format: int64
                            nullable: true
                            type: integer
                          leftOut:
                            description: Gives the size of the files that are excluded because they do not fit in the cache.
                            nullable: true
                            type: string
                          node:
                            description: Gives the name of the node.
                            type: string
                          partitions:
                            description: Counts the state partitions that have a replica on the node.
                            format: int32
                            nullable: true
                            type: integer
                          percentWarm:
                            description: Gives the percentage of `size` that is present on the node.
                            format: int32
                            type: integer
                          problem:
                            description: Gives the error that prevents the node from prefetching.
                            nullable: true
                            type: string
                          size:
                            description: Gives the size of the RocksDB files of that checkpoint that the node caches.
                            nullable: true
                            type: string
                          traffic:
                            description: Gives the download rate over the last minute, in bytes per second.
                            nullable: true
                            type: string
                        required:
                        - node
                        - percentWarm
                        type: object
                      type: array
                    startedFrom:
                      description: Lists the IDs of the snapshots that the job was started from and may need again.
                      items:
                        type: string
                      type: array
                    stateOnHeap:
                      description: Is true if all state of the job is on the JVM heap, where it cannot be prefetched.
                      type: boolean
                    takeover:
                      description: |-
                        Says whether the surviving workers would take over the partitions of a lost worker. The field is absent while
                        this is unknown.
                      nullable: true
                      properties:
                        available:
                          description: Is true if the surviving workers take over, and false if the job waits for a replacement pod.
                          type: boolean
                        reason:
                          description: Explains why takeover is not available.
                          nullable: true
                          type: string
                        reserveSlotsInUse:
                          default: 0
                          description: Counts the partitions that run in a reserve slot until they can move to a replacement worker.
                          format: int32
                          type: integer
                      required:
                      - available
                      type: object
                    uncoveredNodes:
                      description: |-
                        Lists the worker nodes that run a partition whose replica does not fit in any cache, or for which no other
                        worker has a reserve slot.
                      items:
                        type: string
                      type: array
                    workers:
                      description: Counts the workers of the job.
                      format: int32
                      type: integer
                    workersWithJemalloc:
                      description: Counts the workers that have reported that jemalloc is loaded in their JVM.
                      format: int32
                      type: integer
                  required:
                  - name
                  - workers
                  - workersWithJemalloc
                  type: object
                type: array
              missedPods:
                description: Lists up to 500 labelled pods that were admitted without mutation. They run without the profile's settings.
                items:
                  type: string
                type: array
              nodes:
                description: |-
                  Describes the disks of up to 64 nodes. Unreachable and terminating nodes are listed first, then nodes in
                  use, then unusable nodes.
                items:
                  properties:
                    device:
                      description: Names the device that contains the agent's path. The field is absent when the agent does not respond.
                      nullable: true
                      type: string
                    doomedBy:
                      description: Names the node's signal if its severity is `Imminent` or `Gone`. New workers avoid such a node.
                      nullable: true
                      type: string
                    free:
                      description: Gives the free space of the disk, to within 5%.
                      nullable: true
                      type: string
                    localDisk:
                      description: Is true if the agent's path is a dedicated disk, and false if it is a directory on the root disk.
                      type: boolean
                    name:
                      description: Gives the name of the node.
                      type: string
                    usable:
                      description: |-
                        Is true if the node is reachable and a worker can mount its volume there. New workers avoid nodes that are
                        not usable.
                      type: boolean
                  required:
                  - localDisk
                  - name
                  - usable
                  type: object
                type: array
              observedGeneration:
                description: Gives the generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              outdatedPods:
                description: Lists up to 500 pods that run an older version of the profile. Their replacements get the current version.
                items:
                  type: string
                type: array
              templates:
                description: |-
                  Names the ConfigMap that contains the pod templates and engine settings for clusters without the webhook.
                  Spark drivers load the hook from it. The field is absent until the ConfigMap has been written.
                nullable: true
                type: string
              workers:
                default: 0
                description: Counts the workers that have the profile's label.
                format: int32
                type: integer
            type: object
        required:
        - spec
        title: StateStoreProfile
        type: object
        x-kubernetes-validations:
        - message: metadata.name must have at most 63 characters, because pods carry it as a label value
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}

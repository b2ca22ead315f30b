//! The StateStoreProfile resource and its spec.

use std::collections::BTreeMap;

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    ByteSize, JobStatus, MAX_BANDWIDTH, MAX_DISK_SIZE, MAX_MEMORY_SIZE, ProfileReason, ProfileStatus, Reason,
    RocksDb, Snapshots,
    byte_size::{build_max_rule, build_min_rule},
    field_error::FieldError,
    location::build_location_rule,
    names::compute_short_hash,
    store_access::{
        VolumeClaim, build_object_name_rule, build_single_identity_rule, build_volume_claim_rule,
    },
};

/// The settings apply to every job whose pods have the label `statestore.dev/profile` set to the name of this
/// profile.
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "statestore.dev",
    version = "v1alpha1",
    kind = "StateStoreProfile",
    namespaced,
    status = "ProfileStatus",
    shortname = "ssp",
    category = "statestore",
    doc = "A StateStoreProfile gives streaming jobs node-local disk, jemalloc, additional native memory, and recovery from prefetched state.",
    validation = Rule::new("size(self.metadata.name) <= 63")
        .message("metadata.name must have at most 63 characters, because pods carry it as a label value"),
    printcolumn = r#"{"name":"Engine","type":"string","jsonPath":".spec.engine"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Workers","type":"integer","jsonPath":".status.workers"}"#,
    printcolumn = r#"{"name":"Pods","type":"string","jsonPath":".status.conditions[?(@.type==\"PodsCurrent\")].reason"}"#,
    printcolumn = r#"{"name":"Standby","type":"string","jsonPath":".status.conditions[?(@.type==\"Warm\")].reason"}"#,
    printcolumn = r#"{"name":"Checkpoints","type":"string","priority":1,"jsonPath":".spec.checkpoints.location"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("self.engine == 'Flink' || !has(self.recovery) || !has(self.recovery.spareWorkers) || self.recovery.spareWorkers == 0")
    .message("is for Flink; in Spark, the other executors take over").field_path(".recovery.spareWorkers"))]
#[x_kube(validation = Rule::new("self.engine == 'Flink' || !has(self.recovery) || !has(self.recovery.takeover) || self.recovery.takeover")
    .message("can be false only for Flink; in Spark, the other executors always take over").field_path(".recovery.takeover"))]
#[x_kube(validation = Rule::new("self.engine == 'Flink' || !has(self.snapshots) || !has(self.snapshots.format)")
    .message("is for Flink's savepoints").field_path(".snapshots.format"))]
pub struct ProfileSpec {
    /// Names the engine that the jobs run on.
    pub engine: EngineKind,
    /// Specifies where the jobs store their checkpoints, and the identity that reads them.
    pub checkpoints: Checkpoints,
    /// Configures the directory that each worker gets on a node-local disk.
    #[serde(default)]
    pub volume: Volume,
    /// Configures the native memory of each worker.
    #[serde(default)]
    pub memory: Memory,
    /// Configures RocksDB. The field names are the same for Flink and Spark.
    #[serde(default, skip_serializing_if = "RocksDb::is_empty")]
    pub rocksdb: RocksDb,
    /// Configures the location, the schedule and the retention of durable snapshots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<Snapshots>,
    /// Configures the replicas, the takeover and the failure detection that shorten the recovery from a lost worker.
    #[serde(default)]
    pub recovery: Recovery,
}

impl ProfileSpec {
    /// Returns a hash of the fields that are applied at admission, so it changes exactly when pods must be replaced
    /// to get the profile's settings. A change to the hash input marks every running pod as outdated.
    pub fn compute_version(&self) -> String {
        let mut fields = serde_json::json!([self.engine, self.volume, self.memory]);
        if !self.rocksdb.is_empty() {
            fields = serde_json::json!([fields, self.rocksdb]);
        }
        // Reserve slots are part of a TaskManager's pod, so a pod from before them is outdated.
        if self.engine == EngineKind::Flink && self.recovery.is_takeover_enabled() {
            fields = serde_json::json!([fields, "takeover"]);
        }
        match (self.recovery.spare_workers, self.recovery.detection_seconds) {
            (None, None) => compute_short_hash(fields.to_string()),
            recovery => compute_short_hash(format!("{fields} {recovery:?}")),
        }
    }

    /// Returns the spec without the sizes that exceed their bounds, and an error for each of them. A stored
    /// profile can predate the bounds, so it must still deserialize. `Tuning` checks the sizes in `spec.rocksdb`.
    pub fn remove_sizes_above_limits(&self) -> (Self, Vec<FieldError>) {
        let mut spec = self.clone();
        let fields = [
            ("spec.memory.rocksdb", &mut spec.memory.rocksdb, MAX_MEMORY_SIZE),
            ("spec.memory.headroom", &mut spec.memory.headroom, MAX_MEMORY_SIZE),
            ("spec.volume.size", &mut spec.volume.size, MAX_DISK_SIZE),
            ("spec.recovery.cacheSize", &mut spec.recovery.cache_size, MAX_DISK_SIZE),
            ("spec.recovery.bandwidth", &mut spec.recovery.bandwidth, MAX_BANDWIDTH),
        ];
        let mut errors = Vec::new();
        for (field, size, max_size) in fields {
            if size.take_if(|size| *size > max_size).is_some() {
                errors.push(FieldError {
                    field: field.to_owned(),
                    cause: format!("must be at most {max_size}"),
                });
            }
        }
        (spec, errors)
    }
}

impl StateStoreProfile {
    pub fn is_missing_agents(&self) -> bool {
        self.status
            .iter()
            .flat_map(|status| &status.conditions)
            .any(|condition| ProfileReason::NoAgent.matches(condition))
    }

    pub fn find_job(&self, name: &str) -> Option<&JobStatus> {
        self.status.as_ref()?.jobs.iter().find(|job| job.name == name)
    }

    /// Returns the name of the ConfigMap that contains the pod templates and the hook.
    pub fn get_templates_name(&self) -> String {
        format!("{}-statestore-templates", self.metadata.name.as_deref().unwrap_or_default())
    }

    /// Returns whether admission must skip workers. Without an agent, a mutated worker cannot mount its volume and
    /// never starts, whereas an unmutated worker runs.
    pub fn leaves_workers_unchanged(&self) -> bool {
        self.spec.volume.local_disk == LocalDisk::Preferred && self.is_missing_agents()
    }
}

#[derive(
    JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray, strum::Display,
)]
pub enum EngineKind {
    Flink,
    Spark,
}

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = build_single_identity_rule())]
#[x_kube(validation = build_volume_claim_rule())]
pub struct Checkpoints {
    /// Specifies the checkpoint directory of the jobs, or a parent of it, such as `s3://state/orders`. Only
    /// checkpoints below this location are prefetched. The supported schemes are `s3`, `s3a`, `s3p`, `gs`, `abfs`,
    /// `abfss`, `wasb`, `wasbs`, `hdfs` and `file`.
    #[schemars(length(max = 1024))]
    #[x_kube(validation = build_location_rule())]
    pub location: String,
    /// Names a Secret in this namespace whose keys become environment variables: `AWS_*`, `GOOGLE_*`, `AZURE_*` or
    /// `HADOOP_USER_NAME`. The credentials need only list and read access.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = build_object_name_rule())]
    pub secret_name: Option<String>,
    /// Names the service account that reads the checkpoints, for use with a cloud's workload identity. The default
    /// is the service account of the workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = build_object_name_rule())]
    pub service_account_name: Option<String>,
    /// If true, the cloud's metadata service is used when there are no other credentials. The node's role and
    /// workload identity on GKE both require this.
    #[serde(default)]
    pub instance_credentials: bool,
    /// Specifies the URL of the object store if it is not the cloud's default endpoint, such as
    /// `https://minio.storage:9000`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = Rule::new("self.matches('^https?://[^@?#$[:space:]]+$')")
        .message("must be an http:// or https:// URL without credentials or a query"))]
    pub endpoint: Option<String>,
    /// Specifies the region of an S3 bucket. The default is `AWS_REGION` from the Secret, or `us-east-1` if that is
    /// not set.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    #[x_kube(validation = Rule::new("self.matches('^[A-Za-z0-9_-]+$')").message("must be a region such as eu-west-1"))]
    pub region: Option<String>,
    /// Names a ConfigMap whose `ca.crt` key contains the certificates of the private certificate authority that the
    /// store uses.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = build_object_name_rule())]
    pub ca_config_map: Option<String>,
    /// Names a ConfigMap that contains `core-site.xml` and `hdfs-site.xml`, which an HDFS name service requires.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    #[x_kube(validation = build_object_name_rule())]
    pub hadoop_config_map: Option<String>,
    /// Specifies the shared file system that contains a `file` location.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_claim: Option<VolumeClaim>,
}

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = build_min_rule("size", "64Mi"))]
#[x_kube(validation = build_max_rule("size", MAX_DISK_SIZE))]
pub struct Volume {
    /// Specifies the disk space that each worker requests. A worker that uses more is replaced when the disk of its
    /// node is almost full.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<ByteSize>,
    /// Selects the behavior on a node where the agent's path is not a dedicated disk. With `Preferred`, the worker
    /// gets a directory on the root disk, and the status reports this. With `Required`, the mount is rejected, and
    /// the worker is replaced on another node.
    #[serde(default)]
    pub local_disk: LocalDisk,
    /// Selects the nodes that have the disk by their labels. Workers and standby nodes are restricted to these
    /// nodes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 16, "additionalProperties" = {"type": "string", "maxLength": 63}))]
    #[x_kube(validation = Rule::new("self.all(key, key.matches('^([a-z0-9][a-z0-9.-]{0,252}/)?[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?$') && self[key].matches('^([A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?)?$'))")
        .message("must hold valid label keys and values"))]
    pub node_selector: BTreeMap<String, String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LocalDisk {
    #[default]
    Preferred,
    Required,
}

// No field has a schema default, because a field that is set overrides the job's value and a default must not.
#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = build_min_rule("rocksdb", "64Mi"))]
#[x_kube(validation = build_max_rule("rocksdb", MAX_MEMORY_SIZE))]
#[x_kube(validation = build_max_rule("headroom", MAX_MEMORY_SIZE))]
pub struct Memory {
    /// Specifies the memory budget per worker for RocksDB's block cache and write buffers. The budget is added to
    /// the pod's memory request and limit. By default, RocksDB uses the managed memory in Flink, and a quarter of
    /// the heap size (at least 512Mi) in Spark. A job that keeps its state on the heap gets the budget as
    /// additional heap.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rocksdb: Option<ByteSize>,
    /// Specifies the memory that is added to the pod's request and limit for native allocations outside RocksDB's
    /// budget. The default is a tenth of the sum of the pod's memory and `rocksdb`, and at least 256Mi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub headroom: Option<ByteSize>,
    /// If true, jemalloc is preloaded into the workers. By default it is preloaded unless the pod sets
    /// `DISABLE_JEMALLOC` or preloads another allocator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jemalloc: Option<bool>,
}

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = build_min_rule("bandwidth", "1Mi"))]
#[x_kube(validation = build_max_rule("bandwidth", MAX_BANDWIDTH))]
#[x_kube(validation = build_min_rule("cacheSize", "64Mi"))]
#[x_kube(validation = build_max_rule("cacheSize", MAX_DISK_SIZE))]
pub struct Recovery {
    /// Specifies how many nodes hold a replica of each partition of a job's state. The nodes of the job's other
    /// workers are used first.
    #[serde(default = "default_standby_nodes")]
    #[schemars(range(min = 0, max = 8))]
    pub standby_nodes: i32,
    /// If true, which is the default, the surviving TaskManagers of a Flink job run the partitions of a lost one in
    /// reserve slots, which add up to 10% to their memory. If false, the job waits for a replacement pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub takeover: Option<bool>,
    /// Specifies how many idle TaskManagers run on the standby nodes, for Flink in native mode. Each one uses the
    /// CPU and memory of a worker, and saves the startup time of a pod and a JVM in a recovery.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 64))]
    pub spare_workers: Option<i32>,
    /// Specifies how many seconds a worker's node may be unreachable before the worker is considered lost. A paused
    /// JVM does not count as unreachable. The default is 10, unless the job configures its own heartbeats.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 5, max = 600))]
    pub detection_seconds: Option<i32>,
    /// Limits the download rate of a standby node for each job, in bytes per second. By default, the limit follows
    /// the size of the replicas and the rate at which the job writes new files. No limit applies after a
    /// termination notice, or while a restore waits for files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<ByteSize>,
    /// Limits the size of one job's replicas on a node. By default, they may use the disk's free space, apart from
    /// a margin for the workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_size: Option<ByteSize>,
}

fn default_standby_nodes() -> i32 {
    1
}

impl Default for Recovery {
    fn default() -> Self {
        Self {
            standby_nodes: default_standby_nodes(),
            takeover: None,
            spare_workers: None,
            detection_seconds: None,
            bandwidth: None,
            cache_size: None,
        }
    }
}

impl Recovery {
    /// A partition is taken over only beside its replica, so takeover needs `standby_nodes`.
    pub fn is_takeover_enabled(&self) -> bool {
        self.takeover.unwrap_or(true) && self.standby_nodes > 0
    }

    /// Returns `detection_seconds`, or its default.
    pub fn get_detection_seconds(&self) -> i32 {
        self.detection_seconds.unwrap_or(10)
    }
}

//! Spark's implementation of `Engine`.

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use object_store::ObjectStore;
use serde_json::Value;

use super::{
    checkpoint::{self, QueryLocator},
    driver::DriverClient,
    layout, pod_detection, preview, rocksdb, settings, snapshot,
};
use crate::{
    api::{FileSink, Indexes, ProfileSpec, RocksDb},
    engine::{
        Checkpoint, CheckpointOrder, CheckpointReader, ConfigureInput, Engine, EngineCapabilities,
        EngineMutation, JobMember, JobView, PodPreview, RestoredPart, RocksDbMetrics, Role, SavepointRequest,
        SnapshotSources, SnapshotStrategy, Tuning, job_pods::JobPods, keys::KeyCatalog,
    },
};

const MAX_SNAPSHOT_QUERIES: usize = 256;

const CAPABILITIES: EngineCapabilities = EngineCapabilities {
    // The image passes every variable that starts with SPARK_JAVA_OPT_ to the JVM.
    worker_options_variable: "SPARK_JAVA_OPT_9751",
    coordinator_options_variable: "SPARK_SUBMIT_OPTS",
    disable_jemalloc_variable: None,
    has_standby_coordinators: false,
    // A query's directory is named after the query.
    has_user_named_checkpoint_directories: true,
    local_state_layout: None,
    application_kind: "SparkApplication",
    startup_file_patterns: "$SPARK_HOME/jars/spark-*.jar $SPARK_HOME/jars/scala-*.jar",
    coordinator_name: "driver",
    unrecognized_pod_message: "the pod is neither a driver nor an executor: no container starts one, and no \
                               `spark-role` label names one",
    unreachable_coordinator_hint: "its driver must have started under the profile, and the driver's port 9751 must \
                                   be reachable from the operator",
    unprotected_coordinator_hint: "the driver pod has no owner, so nothing would restart it; run the job as a \
                                   SparkApplication with a restart policy",
};

pub struct Spark;

#[async_trait]
impl Engine for Spark {
    fn capabilities(&self) -> &'static EngineCapabilities {
        &CAPABILITIES
    }

    fn detect_member(&self, pod: &Pod) -> Option<JobMember> {
        pod_detection::detect_member(pod)
    }

    fn build_mutation(&self, input: &ConfigureInput) -> EngineMutation {
        settings::build_mutation(input)
    }

    fn build_minimal_pod(&self, role: Role, profile: &str) -> Value {
        pod_detection::build_minimal_pod(role, profile)
    }

    fn build_settings_file(
        &self,
        _profile: &str,
        spec: &ProfileSpec,
        _tuning: &Tuning,
        _working_directory: &str,
    ) -> (&'static str, String) {
        ("spark-defaults.conf", settings::build_settings_file(spec))
    }

    fn preview_pods(&self, api_group: &str, name: &str, spec: &Value) -> Result<Vec<PodPreview>> {
        let pods = match api_group {
            "sparkoperator.k8s.io" => preview::preview_kubeflow_pods(name, spec)?,
            "spark.apache.org" => preview::preview_apache_pods(name, spec)?,
            _ => return Ok(Vec::new()),
        };
        Ok(pods.map(PodPreview::from_pod).into())
    }

    fn key_catalog(&self) -> KeyCatalog {
        KeyCatalog(include_str!("keys.txt"))
    }

    fn translate_rocksdb_fields(&self, spec: &ProfileSpec, tuning: &mut Tuning) {
        rocksdb::translate_fields(spec, tuning);
    }

    /// Spark already enables the Bloom filter, and since 4.0 also LZ4 compression.
    fn build_balanced_preset(&self, _user_fields: &RocksDb) -> RocksDb {
        RocksDb { indexes: Some(Indexes::Partitioned), ..RocksDb::default() }
    }

    fn has_rocksdb_metrics(&self, _spec: &ProfileSpec) -> bool {
        true
    }

    async fn fetch_job_view(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
        pods: &JobPods,
    ) -> Result<JobView> {
        DriverClient::new(http, coordinator)?.fetch_job_view(&pods.workers).await
    }

    async fn fetch_rocksdb_metrics(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
    ) -> Result<Option<RocksDbMetrics>> {
        DriverClient::new(http, coordinator)?.fetch_rocksdb_metrics().await
    }

    async fn poll_snapshot_sources(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
        _workers: &[Arc<Pod>],
        _request: &SavepointRequest<'_>,
    ) -> Result<SnapshotSources> {
        let queries = self.fetch_job_view(http, coordinator, &JobPods::default()).await?.query_directories;
        Ok(match queries.len() {
            0 => SnapshotSources::NotRunning("no query with state has run a batch yet"),
            1..=MAX_SNAPSHOT_QUERIES => SnapshotSources::Found(queries),
            _ => SnapshotSources::Failed(format!(
                "the job has more than {MAX_SNAPSHOT_QUERIES} queries with state"
            )),
        })
    }

    /// Spark resumes from the highest batch id, so `_order` does not apply.
    fn create_checkpoint_reader(&self, _order: CheckpointOrder) -> Box<dyn CheckpointReader> {
        Box::new(QueryLocator::default())
    }

    async fn is_latest_checkpoint(&self, store: &dyn ObjectStore, checkpoint: &Checkpoint) -> Result<bool> {
        checkpoint::is_latest_commit(store, checkpoint).await
    }

    fn find_partition_directory<'a>(&self, sst_uri: &'a str) -> Option<&'a str> {
        layout::find_partition_directory(sst_uri)
    }

    fn snapshot_strategy(&self) -> SnapshotStrategy {
        SnapshotStrategy::CheckpointCopy(&snapshot::SparkCheckpointLayout)
    }

    fn format_restore_instructions(&self, parts: &[RestoredPart], file_sinks: &[FileSink]) -> String {
        snapshot::format_restore_instructions(parts, file_sinks)
    }
}

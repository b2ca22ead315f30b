//! Flink's implementation of `Engine`.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::{
    checkpoint::MetadataLocator, job_view, layout, partition_name::SubtaskSet, pod_detection, preview,
    rest::RestClient, rocksdb, rocksdb_metrics, savepoint, settings, snapshot,
};
use crate::{
    api::{FileSink, ProfileSpec, RocksDb},
    engine::{
        CheckpointOrder, CheckpointProgress, CheckpointReader, ConfigureInput, Engine, EngineCapabilities,
        EngineMutation, JobMember, JobView, LocalStateLayout, PodPreview, RestoredPart, RocksDbMetrics, Role,
        SavepointRequest, SnapshotSources, SnapshotStrategy, Tuning, job_pods::JobPods, keys::KeyCatalog,
    },
    store::{DirectoryListing, Location},
};

const CAPABILITIES: EngineCapabilities = EngineCapabilities {
    worker_options_variable: "JVM_ARGS",
    coordinator_options_variable: "JVM_ARGS",
    disable_jemalloc_variable: Some("DISABLE_JEMALLOC"),
    has_standby_coordinators: true,
    // A job's directory is named by the job's hexadecimal id.
    has_user_named_checkpoint_directories: false,
    local_state_layout: Some(LocalStateLayout {
        directory_prefixes: &layout::LOCAL_STATE_PREFIXES,
        parse_subtask_index: layout::parse_subtask_index,
    }),
    application_kind: "FlinkDeployment",
    startup_file_patterns: "$FLINK_HOME/lib/*.jar $FLINK_HOME/plugins/*/*.jar",
    coordinator_name: "JobManager",
    unrecognized_pod_message: "the pod is neither a JobManager nor a TaskManager: no container starts one, and no \
                               `component` label names one",
    unreachable_coordinator_hint: "its REST API must be reachable from the operator over plain HTTP",
    unprotected_coordinator_hint: "a new JobManager would start the job without its state; add \
                                   `high-availability.type: kubernetes` and `high-availability.storageDir: s3://...`",
};

pub struct Flink;

#[async_trait]
impl Engine for Flink {
    fn capabilities(&self) -> &'static EngineCapabilities {
        &CAPABILITIES
    }

    fn detect_member(&self, pod: &Pod) -> Option<JobMember> {
        pod_detection::detect_member(pod)
    }

    fn find_config_map(&self, pod: &Pod, member: &JobMember) -> Option<String> {
        pod_detection::find_config_map(pod, member)
    }

    fn parse_job_name<'a>(&self, pod_name: &'a str) -> Option<&'a str> {
        pod_detection::parse_job_name(pod_name)
    }

    fn build_mutation(&self, input: &ConfigureInput) -> EngineMutation {
        settings::build_mutation(input)
    }

    fn build_minimal_pod(&self, role: Role, _profile: &str) -> Value {
        pod_detection::build_minimal_pod(role)
    }

    fn build_settings_file(
        &self,
        profile: &str,
        spec: &ProfileSpec,
        tuning: &Tuning,
        working_directory: &str,
    ) -> (&'static str, String) {
        ("config.yaml", settings::build_settings_file(profile, spec, tuning, working_directory))
    }

    fn preview_pods(&self, api_group: &str, name: &str, spec: &Value) -> Result<Vec<PodPreview>> {
        if api_group == "flink.apache.org" { preview::preview_pods(name, spec) } else { Ok(Vec::new()) }
    }

    fn key_catalog(&self) -> KeyCatalog {
        KeyCatalog(include_str!("keys.txt"))
    }

    fn translate_rocksdb_fields(&self, spec: &ProfileSpec, tuning: &mut Tuning) {
        rocksdb::translate_fields(spec, tuning);
    }

    fn build_balanced_preset(&self, user_fields: &RocksDb) -> RocksDb {
        rocksdb::build_balanced_preset(user_fields)
    }

    fn has_rocksdb_metrics(&self, spec: &ProfileSpec) -> bool {
        spec.rocksdb.metrics == Some(true)
    }

    async fn fetch_job_view(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
        pods: &JobPods,
    ) -> Result<JobView> {
        job_view::fetch_job_view(http, &RestClient::new(http, coordinator)?, pods).await
    }

    async fn fetch_idle_workers(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
        pods: &JobPods,
    ) -> Result<Option<BTreeSet<String>>> {
        job_view::fetch_idle_workers(http, &RestClient::new(http, coordinator)?, pods).await
    }

    async fn fetch_rocksdb_metrics(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
    ) -> Result<Option<RocksDbMetrics>> {
        rocksdb_metrics::fetch_rocksdb_metrics(&RestClient::new(http, coordinator)?).await
    }

    async fn trigger_checkpoint(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
        request_id: &str,
    ) -> Result<CheckpointProgress> {
        RestClient::new(http, coordinator)?.trigger_checkpoint(request_id).await
    }

    async fn poll_snapshot_sources(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
        workers: &[Arc<Pod>],
        request: &SavepointRequest<'_>,
    ) -> Result<SnapshotSources> {
        savepoint::poll_savepoints(http, &RestClient::new(http, coordinator)?, workers, request).await
    }

    fn create_checkpoint_reader(&self, order: CheckpointOrder) -> Box<dyn CheckpointReader> {
        Box::new(MetadataLocator::new(order))
    }

    fn is_metadata_file(&self, location: &Location) -> bool {
        location.path.filename() == Some(layout::METADATA_FILE)
    }

    fn is_checkpoint_directory(&self, uri: &str) -> bool {
        layout::get_job_directory(uri).is_some()
    }

    fn is_job_directory(&self, listing: &DirectoryListing) -> bool {
        let mut names = listing.directories.iter();
        names.any(|name| name == layout::SHARED_DIRECTORY || layout::parse_checkpoint_number(name).is_some())
    }

    fn has_subtask(&self, directory: &str, index: u32) -> bool {
        SubtaskSet::parse_directory(directory)
            .is_some_and(|(_, subtasks)| subtasks.iter_indexes().any(|other| other == index))
    }

    fn snapshot_strategy(&self) -> SnapshotStrategy {
        SnapshotStrategy::Savepoint(&snapshot::FlinkSavepointLayout)
    }

    fn format_restore_instructions(&self, parts: &[RestoredPart], _file_sinks: &[FileSink]) -> String {
        snapshot::format_restore_instructions(parts)
    }
}

//! The trait that each engine implements.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use object_store::ObjectStore;
use serde_json::Value;

use super::{
    capabilities::EngineCapabilities,
    checkpoint::{Checkpoint, CheckpointOrder, CheckpointReader},
    job_pods::JobPods,
    keys::KeyCatalog,
    pod::{ConfigureInput, EngineMutation, JobMember, Role},
    pod_template::PodPreview,
    snapshot::{RestoredPart, SavepointRequest, SnapshotSources, SnapshotStrategy},
    tuning::Tuning,
    view::{CheckpointProgress, JobView, RocksDbMetrics},
};
use crate::{
    api::{FileSink, ProfileSpec, RocksDb},
    store::{DirectoryListing, Location},
};

/// A stream processing engine. A method with a default covers a feature that an engine may lack.
#[async_trait]
pub trait Engine: Sync {
    fn capabilities(&self) -> &'static EngineCapabilities;

    // Pods

    /// Returns the job and role of `pod`, or `None` if `pod` does not run this engine.
    fn detect_member(&self, pod: &Pod) -> Option<JobMember>;

    /// Returns the name of the ConfigMap with the job's configuration, if that exists when `pod` is admitted.
    fn find_config_map(&self, _pod: &Pod, _member: &JobMember) -> Option<String> {
        None
    }

    /// Returns the job name that a worker's `pod_name` contains. A pod template cannot name the job.
    fn parse_job_name<'a>(&self, _pod_name: &'a str) -> Option<&'a str> {
        None
    }

    /// Returns the engine's settings for a pod. Callers use `configure_pod`.
    fn build_mutation(&self, input: &ConfigureInput) -> EngineMutation;

    /// Returns the result of `build_mutation`, with the hook and its RocksDB setters added.
    fn configure_pod(&self, input: &ConfigureInput) -> EngineMutation {
        let mut mutation = EngineMutation { needs_hook: true, ..self.build_mutation(input) };
        if input.member.role == Role::Worker {
            mutation.variables.extend(input.tuning.build_setters_variable());
        }
        mutation
    }

    /// Returns the smallest pod that `detect_member` accepts for `role`. Mutating it gives the pod template.
    fn build_minimal_pod(&self, role: Role, profile: &str) -> Value;

    /// Returns the name and content of the settings file that accompanies the pod templates.
    fn build_settings_file(
        &self,
        profile: &str,
        spec: &ProfileSpec,
        tuning: &Tuning,
        working_directory: &str,
    ) -> (&'static str, String);

    /// Returns the pods for the `spec` of a resource of `EngineCapabilities::application_kind`. Returns no pod
    /// if `api_group` belongs to none of the engine's operators.
    fn preview_pods(&self, api_group: &str, name: &str, spec: &Value) -> Result<Vec<PodPreview>>;

    // RocksDB

    /// Returns the keys that `rocksdb.settings` accepts.
    fn key_catalog(&self) -> KeyCatalog;

    /// Adds the settings and setters for the typed fields of `spec.rocksdb` to `tuning`, and an error for each
    /// field that the engine does not support.
    fn translate_rocksdb_fields(&self, spec: &ProfileSpec, tuning: &mut Tuning);

    /// Returns the fields of the `Balanced` preset, which the other presets extend. Omits the fields that
    /// conflict with `user_fields`.
    fn build_balanced_preset(&self, user_fields: &RocksDb) -> RocksDb;

    /// Returns whether the jobs of a profile with `spec` report RocksDB's metrics.
    fn has_rocksdb_metrics(&self, spec: &ProfileSpec) -> bool;

    // The coordinator's API

    /// `coordinator` is one of `pods`, which must contain only live pods.
    async fn fetch_job_view(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
        pods: &JobPods,
    ) -> Result<JobView>;

    /// Returns `JobView::idle_workers`. An engine overrides this if that takes fewer requests than the view.
    async fn fetch_idle_workers(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
        pods: &JobPods,
    ) -> Result<Option<BTreeSet<String>>> {
        Ok(self.fetch_job_view(http, coordinator, pods).await?.idle_workers)
    }

    /// Returns `None` while the job has reported no metrics.
    async fn fetch_rocksdb_metrics(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
    ) -> Result<Option<RocksDbMetrics>>;

    /// Triggers a regular checkpoint. Further calls with the same `request_id` only poll that checkpoint.
    async fn trigger_checkpoint(
        &self,
        _http: &reqwest::Client,
        _coordinator: &Pod,
        _request_id: &str,
    ) -> Result<CheckpointProgress> {
        Ok(CheckpointProgress::NotTaken)
    }

    /// Returns the state of a snapshot's sources. With `SnapshotStrategy::Savepoint`, this also triggers the
    /// savepoints of `request`.
    async fn poll_snapshot_sources(
        &self,
        http: &reqwest::Client,
        coordinator: &Pod,
        workers: &[Arc<Pod>],
        request: &SavepointRequest<'_>,
    ) -> Result<SnapshotSources>;

    // Checkpoints in a store

    fn create_checkpoint_reader(&self, order: CheckpointOrder) -> Box<dyn CheckpointReader>;

    /// Returns whether the name of `location` shows that it is a checkpoint's metadata file.
    fn is_metadata_file(&self, _location: &Location) -> bool {
        false
    }

    /// Returns whether the name of `uri` shows that it is the directory of one checkpoint, and not a savepoint.
    fn is_checkpoint_directory(&self, _uri: &str) -> bool {
        false
    }

    /// Returns whether `listing` is the directory of one job, which a recursive search need not enter.
    fn is_job_directory(&self, _listing: &DirectoryListing) -> bool {
        false
    }

    /// Returns true if one request shows that `checkpoint` is still the newest. The default suits an engine
    /// for which reading the checkpoint again is as cheap as any check.
    async fn is_latest_checkpoint(&self, _store: &dyn ObjectStore, _checkpoint: &Checkpoint) -> Result<bool> {
        Ok(false)
    }

    /// Returns the directory of the state partition that the SST at `sst_uri` belongs to.
    fn find_partition_directory<'a>(&self, _sst_uri: &'a str) -> Option<&'a str> {
        None
    }

    /// Returns whether the partition in `directory` has a subtask with the `index` that an agent reports.
    fn has_subtask(&self, _directory: &str, _index: u32) -> bool {
        false
    }

    // Snapshots

    fn snapshot_strategy(&self) -> SnapshotStrategy;

    /// Returns the text that tells the user how to start a job from a restored snapshot.
    fn format_restore_instructions(&self, parts: &[RestoredPart], file_sinks: &[FileSink]) -> String;
}

//! A client for the driver's hook, which reports the owner of each state partition.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    layout::parse_partition_directory,
    pod_detection::{self, get_executor_id},
    settings::MIN_SST_REUPLOAD_VERSION,
};
use crate::{
    api::truncate_message,
    engine::{BackgroundActivity, JobView, Partition, Partitions, RocksDbMetrics},
    protocol::{
        http,
        route_table::build_hook_url,
        spark_driver::{DriverReport, QueryProgress, ReportedPartition},
    },
    store::strip_credentials,
};

const MAX_QUERIES: usize = 32;
/// A query without new data loads no state, so its lost partitions can stay unassigned indefinitely. A
/// partition that is idle for this long does not make the job unstable.
const IDLE_THRESHOLD_SECONDS: u64 = 60;
const HDFS_BACKED_PROVIDER: &str = "HDFSBackedStateStoreProvider";
const ROCKSDB_PROVIDER: &str = "RocksDBStateStoreProvider";
const SST_REUPLOAD_WARNING: &str = "with changelogs, this Spark uploads all old state again in every snapshot, so standbys \
    cannot stay warm; set spark.sql.streaming.stateStore.rocksdb.changelogCheckpointing.enabled to false";

pub struct DriverClient<'a> {
    http: &'a reqwest::Client,
    driver: &'a Pod,
    url: String,
}

/// Returns a sum that grows with every committed batch of any stateful query. `None` before the first batch.
fn compute_revision(progress: &QueryProgress) -> Option<String> {
    progress.all_batches.get("numStateStoreInstances").map(f64::to_string)
}

fn build_rocksdb_metrics(progress: &QueryProgress) -> Option<RocksDbMetrics> {
    let get_total = |name: &str| progress.all_batches.get(name).copied().unwrap_or_default();
    let instance_count = progress.last_batches.get("numStateStoreInstances")?.max(1.0);
    let get_activity = |name| BackgroundActivity::Total(get_total(name) / 1e3 / instance_count);
    Some(RocksDbMetrics {
        key_count: *progress.last_batches.get("numRowsTotal")?,
        sst_bytes: *progress.last_batches.get("rocksdbSstFileSize")?,
        cache_hits: get_total("rocksdbReadBlockCacheHitCount"),
        cache_misses: get_total("rocksdbReadBlockCacheMissCount"),
        stalled_seconds: get_total("rocksdbWriterStallLatencyMs") / 1e3,
        compaction: get_activity("rocksdbTotalCompactionLatencyMs"),
        flush: get_activity("rocksdbCommitFlushLatency"),
    })
}

impl<'a> DriverClient<'a> {
    pub fn new(http: &'a reqwest::Client, driver: &'a Pod) -> Result<Self> {
        Ok(Self { http, driver, url: build_hook_url(driver)? })
    }

    pub async fn fetch_job_view(&self, workers: &[Arc<Pod>]) -> Result<JobView> {
        let report = self.fetch_report().await?;
        let mut report = report.with_context(|| {
            let (name, uid) = (self.driver.name_any(), self.driver.uid().unwrap_or_default());
            format!("the hook in driver pod {name} returned 404 for GET /{uid}")
        })?;
        let version = pod_detection::detect_member(self.driver)
            .and_then(|member| pod_detection::detect_version(self.driver, &member));
        report.checks_stale_files &= version >= Some(MIN_SST_REUPLOAD_VERSION);
        let get_id = |pod: &Arc<Pod>| Some((pod.name_any(), get_executor_id(self.driver, pod)?.to_owned()));
        let survives_coordinator_loss = Some(!self.driver.owner_references().is_empty());
        Ok(JobView {
            survives_coordinator_loss,
            version,
            ..build_job_view(report, workers.iter().filter_map(get_id).collect())
        })
    }

    pub async fn fetch_rocksdb_metrics(&self) -> Result<Option<RocksDbMetrics>> {
        let report = self.fetch_report().await?;
        Ok(report.and_then(|report| build_rocksdb_metrics(&report.progress)))
    }

    async fn fetch_report(&self) -> Result<Option<DriverReport>> {
        Ok(http::fetch_message(self.http.get(&self.url)).await?)
    }
}

fn build_job_view(report: DriverReport, worker_ids: BTreeMap<String, String>) -> JobView {
    let live_ids: BTreeSet<_> = worker_ids.values().collect();
    let is_waiting = |partition: &ReportedPartition| {
        !live_ids.contains(&partition.owner) && partition.idle_seconds < IDLE_THRESHOLD_SECONDS
    };
    let is_stable = !report.is_loading && !report.partitions.iter().any(is_waiting);

    let (mut operators, mut unsupported_providers) = (BTreeMap::<_, BTreeMap<_, _>>::new(), BTreeMap::new());
    for ReportedPartition { directory, owner, provider, .. } in &report.partitions {
        let Some((query, operator, index)) = parse_partition_directory(directory) else { continue };
        let partition = Partition { directory: directory.clone(), owner: owner.clone() };
        operators.entry((query, operator)).or_default().insert(index, partition);
        let provider =
            provider.rsplit('.').next().filter(|provider| ![ROCKSDB_PROVIDER, ""].contains(provider));
        unsupported_providers.extend(provider.map(|provider| (query, provider)));
    }
    let all_queries: BTreeSet<_> = operators.keys().map(|(query, _)| (*query).to_owned()).collect();
    operators.retain(|(query, _), _| !unsupported_providers.contains_key(query));
    let rocksdb_queries: BTreeSet<_> = operators.keys().map(|(query, _)| (*query).to_owned()).collect();
    let describe_unsupported = |(query, provider): (&&str, &&str)| {
        let query = strip_credentials(query);
        truncate_message(&format!(
            "{query} is not prefetched: its checkpoint pins {provider}, which has no RocksDB files; \
             only a new checkpoint location changes the provider"
        ))
    };
    let hook_error =
        report.error.iter().map(|error| truncate_message(&format!("the driver's hook: {error}")));
    let reupload_warning =
        (report.checks_stale_files && !rocksdb_queries.is_empty()).then(|| SST_REUPLOAD_WARNING.to_owned());
    let revision = compute_revision(&report.progress);
    let with_revision = |query: &String| Some((query.clone(), revision.clone()?));
    JobView {
        revisions: rocksdb_queries.iter().take(MAX_QUERIES).filter_map(with_revision).collect(),
        errors: unsupported_providers
            .iter()
            .take(MAX_QUERIES)
            .map(describe_unsupported)
            .chain(hook_error)
            .chain(reupload_warning)
            .collect(),
        is_state_on_heap: (!report.partitions.is_empty()).then(|| {
            rocksdb_queries.is_empty()
                && unsupported_providers.values().all(|provider| *provider == HDFS_BACKED_PROVIDER)
        }),
        checkpoint_directories: rocksdb_queries.into_iter().take(MAX_QUERIES).collect(),
        query_directories: all_queries.into_iter().collect(),
        idle_workers: is_stable.then(BTreeSet::new),
        partitions: Some(Partitions {
            operators: operators.into_values().map(|partitions| partitions.into_values().collect()).collect(),
            routes_version: report.routes_hash.clone(),
            is_stable,
            worker_ids,
            slots: None,
        }),
        ..JobView::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_partition(directory: &str, owner: &str, provider: &str, idle_seconds: u64) -> ReportedPartition {
        ReportedPartition {
            directory: format!("s3a://b/{directory}"),
            owner: owner.into(),
            provider: format!("a.{provider}"),
            idle_seconds,
        }
    }

    fn build_test_view(partitions: Vec<ReportedPartition>, is_loading: bool) -> JobView {
        build_job_view(
            DriverReport { partitions, is_loading, ..DriverReport::default() },
            [("pod".into(), "2".into())].into(),
        )
    }

    #[test]
    fn job_is_unstable_while_lost_partition_of_busy_query_waits_or_loads() {
        let is_stable = |owner, is_loading, idle_seconds| {
            let partitions = vec![
                build_partition("q/state/0/0", owner, ROCKSDB_PROVIDER, idle_seconds),
                build_partition("busy/state/0/0", "2", ROCKSDB_PROVIDER, 0),
            ];
            build_test_view(partitions, is_loading).partitions.unwrap().is_stable
        };
        assert!(is_stable("2", false, 0) && is_stable("1", false, 600));
        assert!(!is_stable("1", false, 0) && !is_stable("2", true, 600));
    }

    #[test]
    fn revision_changes_with_each_batch_and_is_absent_without_progress_reports() {
        let get_revision = |sums: &[(&str, f64)]| {
            let all_batches = sums.iter().map(|(name, sum)| ((*name).to_owned(), *sum)).collect();
            let report = DriverReport {
                partitions: vec![build_partition("q/state/0/0", "2", ROCKSDB_PROVIDER, 0)],
                progress: QueryProgress { all_batches, ..QueryProgress::default() },
                ..DriverReport::default()
            };
            build_job_view(report, BTreeMap::new()).revisions.remove("s3a://b/q")
        };
        let [first, second] = [200.0, 400.0].map(|sum| get_revision(&[("numStateStoreInstances", sum)]));
        assert!(first.is_some() && first != second);
        assert_eq!(get_revision(&[]), None);
    }

    #[test]
    fn only_rocksdb_queries_are_followed_and_state_is_on_heap_only_without_them() {
        let build_heap_query = || {
            vec![
                build_partition("old/state/0/0", "2", HDFS_BACKED_PROVIDER, 0),
                build_partition("old/state/1/0", "2", "", 0),
            ]
        };
        let mixed = build_test_view(
            build_heap_query()
                .into_iter()
                .chain([build_partition("new/state/0/0", "2", ROCKSDB_PROVIDER, 0)])
                .collect(),
            false,
        );
        assert_eq!(
            (mixed.checkpoint_directories, mixed.is_state_on_heap),
            (vec!["s3a://b/new".into()], Some(false))
        );
        assert!(mixed.errors[0].starts_with("s3a://b/old is not prefetched"));
        assert_eq!(build_test_view(build_heap_query(), false).is_state_on_heap, Some(true));
        assert_eq!(build_test_view(Vec::new(), false).is_state_on_heap, None);
    }
}

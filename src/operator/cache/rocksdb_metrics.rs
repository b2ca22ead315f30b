//! Collects RocksDB metrics from the coordinators in a separate loop, so that no reconcile waits for them.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use kube::ResourceExt;
use tokio::time::{sleep, timeout};

use super::{cluster::ClusterCache, ttl_cache::TtlCache};
use crate::{
    api::StateStoreProfile,
    engine::{RocksDbMetrics, job_pods::JobPods},
};

const COLLECT_INTERVAL: Duration = Duration::from_secs(15);
/// Long enough that a failover leaves no gap in the time series.
const MAX_EXPORTED_SAMPLE_AGE: Duration = Duration::from_secs(60);
/// A sample that is too old to export still holds the counters that the next sample continues from.
const SAMPLE_TTL: Duration = Duration::from_secs(300);
const MAX_CONCURRENT_PROFILES: usize = 8;

#[derive(Clone)]
pub struct MetricsSample {
    pub metrics: RocksDbMetrics,
    pub compaction_seconds: f64,
    pub flush_seconds: f64,
}

pub struct RocksDbMetricsCollector {
    http: reqwest::Client,
    /// Keyed by the profile's uid and the job name.
    samples: TtlCache<(Option<String>, String), MetricsSample>,
}

impl RocksDbMetricsCollector {
    pub fn new(http: reqwest::Client) -> Self {
        Self { http, samples: TtlCache::new(SAMPLE_TTL) }
    }

    pub fn find_sample(&self, profile: &StateStoreProfile, job_name: &str) -> Option<MetricsSample> {
        let entry = self.samples.get(&(profile.uid(), job_name.to_owned()))?;
        (entry.age() < MAX_EXPORTED_SAMPLE_AGE).then_some(entry.value)
    }

    pub async fn collect_forever(&self, cache: &ClusterCache) {
        loop {
            let mut profiles = cache.profiles.state();
            profiles
                .retain(|profile| profile.spec.engine.implementation().has_rocksdb_metrics(&profile.spec));
            let collect_profile = |profile| self.collect_profile(profile, cache);
            stream::iter(profiles).for_each_concurrent(MAX_CONCURRENT_PROFILES, collect_profile).await;
            sleep(COLLECT_INTERVAL).await;
        }
    }

    async fn collect_profile(&self, profile: Arc<StateStoreProfile>, cache: &ClusterCache) {
        for (job_name, pods) in JobPods::group_by_job(&profile, &cache.list_pods(&profile)) {
            let Some(coordinator) = pods.find_coordinator() else { continue };
            let request = profile.spec.engine.implementation().fetch_rocksdb_metrics(&self.http, coordinator);
            // The profile's status already reports a coordinator that does not respond.
            if let Ok(Ok(Some(metrics))) = timeout(COLLECT_INTERVAL, request).await {
                self.record_sample((profile.uid(), job_name), metrics);
            }
        }
    }

    fn record_sample(&self, key: (Option<String>, String), metrics: RocksDbMetrics) {
        let (compaction_seconds, flush_seconds, elapsed_seconds) =
            self.samples.get(&key).map_or((0.0, 0.0, 0.0), |previous| {
                (
                    previous.value.compaction_seconds,
                    previous.value.flush_seconds,
                    previous.age().min(MAX_EXPORTED_SAMPLE_AGE).as_secs_f64(),
                )
            });
        let sample = MetricsSample {
            compaction_seconds: metrics.compaction.accumulate_seconds(compaction_seconds, elapsed_seconds),
            flush_seconds: metrics.flush.accumulate_seconds(flush_seconds, elapsed_seconds),
            metrics,
        };
        self.samples.insert(key, sample);
    }
}

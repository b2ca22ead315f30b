//! Prometheus metrics. No label names a pod, a file or a restore, so the cardinality stays bounded.

use std::{collections::BTreeMap, fmt, sync::Arc};

use kube::ResourceExt;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet, text},
    metrics::{
        MetricType,
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::cache::{
    agents::AgentClient,
    cluster::ClusterCache,
    rocksdb_metrics::{MetricsSample, RocksDbMetricsCollector},
};
use crate::{
    api::{JobStatus, RestoreStatus, StateStoreProfile},
    protocol::DiskReport,
};

/// The metrics that a replica accumulates in memory. All others are read from the caches on each scrape.
pub struct Metrics {
    pub leader: Gauge,
    pub reconcile_failures: Counter,
    pub admission_seconds: Histogram,
    recoveries: Family<[(&'static str, String); 1], Counter>,
    recovery_seconds: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            leader: Gauge::default(),
            reconcile_failures: Counter::default(),
            admission_seconds: Histogram::new([
                0.001, 0.002, 0.003, 0.004, 0.005, 0.01, 0.025, 0.1, 0.5, 3.0,
            ]),
            recoveries: Family::default(),
            recovery_seconds: Histogram::new(exponential_buckets(1.0, 2.0, 10)),
        }
    }
}

impl Metrics {
    pub fn count_recovery(&self, status: &RestoreStatus) {
        self.recoveries.get_or_create(&[("phase", status.phase.to_string())]).inc();
        status.seconds.inspect(|seconds| self.recovery_seconds.observe(*seconds as f64));
    }

    /// Returns the metrics in the OpenMetrics text format. Only the leader includes those of disks and profiles.
    pub fn encode_text(
        &self,
        cache: &ClusterCache,
        agents: &AgentClient,
        rocksdb_metrics: &RocksDbMetricsCollector,
    ) -> Result<String, fmt::Error> {
        let mut registry = self.build_registry();
        if self.leader.get() == 1 {
            let mut samples = Samples::default();
            for (node, report) in agents.list_reports() {
                samples.add_disk(&node, &report.disk);
            }
            for profile in cache.profiles.state() {
                samples.add_profile(&profile, rocksdb_metrics);
            }
            registry.register_collector(Box::new(samples));
        }
        let mut body = String::new();
        text::encode(&mut body, &registry)?;
        Ok(body)
    }

    fn build_registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("statestore");
        registry.register("leader", "Whether this replica is the leader", self.leader.clone());
        registry.register("reconcile_failures", "Reconciles that failed", self.reconcile_failures.clone());
        registry.register(
            "admission_seconds",
            "The time taken to admit a pod",
            self.admission_seconds.clone(),
        );
        registry.register("recoveries", "Recoveries, by final phase", self.recoveries.clone());
        registry.register(
            "recovery_seconds",
            "The time from a worker's stop until its job ran again",
            self.recovery_seconds.clone(),
        );
        registry
    }
}

type Labels = Arc<Vec<(&'static str, String)>>;

/// Keyed by metric name and help text. A name that ends in `_total` is a counter, and any other is a gauge.
#[derive(Debug, Default)]
struct Samples(BTreeMap<(&'static str, &'static str), Vec<(Labels, f64)>>);

impl Samples {
    /// If `value` is `None`, the metric is declared without a sample.
    fn add_sample(&mut self, labels: &Labels, name: &'static str, help: &'static str, value: Option<f64>) {
        self.0.entry((name, help)).or_default().extend(value.map(|value| (labels.clone(), value)));
    }

    fn add_disk(&mut self, node: &str, disk: &DiskReport) {
        let labels = &Arc::new(vec![("node", node.to_owned())]);
        let mut add_bytes = |name, help, bytes: u64| self.add_sample(labels, name, help, Some(bytes as f64));
        add_bytes("disk_capacity_bytes", "The size of the agent's disk", disk.capacity_bytes);
        add_bytes("disk_free_bytes", "The free space on the agent's disk", disk.free_bytes);
    }

    fn add_profile(&mut self, profile: &StateStoreProfile, rocksdb_metrics: &RocksDbMetricsCollector) {
        let Some(status) = &profile.status else { return };
        let profile_labels =
            [("namespace", profile.namespace().unwrap_or_default()), ("profile", profile.name_any())];
        let build_labels = |extra_labels: &[(&'static str, &String)]| {
            let extra_labels = extra_labels.iter().map(|(key, value)| (*key, (*value).clone()));
            Arc::new(profile_labels.iter().cloned().chain(extra_labels).collect())
        };
        let labels = &build_labels(&[]);
        let mut add_count =
            |name, help, count: usize| self.add_sample(labels, name, help, Some(count as f64));
        add_count("missed_pods", "Pods that run without the profile", status.unmutated_pods.len());
        add_count(
            "outdated_pods",
            "Pods that run an older version of the profile",
            status.outdated_pods.len(),
        );
        for condition in &status.conditions {
            let labels = &build_labels(&[("condition", &condition.type_), ("reason", &condition.reason)]);
            let value = f64::from(condition.status == "True");
            self.add_sample(labels, "profile_condition", "Whether a condition is true", Some(value));
        }
        for job in status.jobs.iter().filter(|job| job.absent_since.is_none()) {
            // Prometheus reserves the label `job`.
            let labels = &build_labels(&[("streaming_job", &job.name)]);
            self.add_job(labels, job);
            if let Some(sample) = rocksdb_metrics.find_sample(profile, &job.name) {
                self.add_rocksdb(labels, &sample);
            }
        }
    }

    fn add_job(&mut self, labels: &Labels, job: &JobStatus) {
        let mut add_value = |name, help, value| self.add_sample(labels, name, help, value);
        add_value("workers", "The number of the job's workers", Some(job.workers.into()));
        let warm_ratio = job.get_min_percent_warm().map(|percent| f64::from(percent) / 100.0);
        add_value("standby_warm_ratio", "The lowest cached fraction among the job's standbys", warm_ratio);
        let max_lag = job.standbys.iter().filter_map(|standby| standby.lag_seconds).max();
        let max_lag = max_lag.map(|seconds| seconds as f64);
        add_value(
            "standby_lag_seconds",
            "The longest time for which a standby has been missing files",
            max_lag,
        );
        let limit = job.memory.as_ref().map(|memory| memory.limit.0 as f64);
        add_value("memory_limit_bytes", "The total of a worker's memory plan", limit);
        let peak = job.memory.as_ref().and_then(|memory| memory.peak).map(|peak| peak.0 as f64);
        add_value("memory_peak_bytes", "The peak anonymous memory of a worker under that plan", peak);
        let taken_at = job.snapshots.as_ref().and_then(|snapshots| snapshots.taken_at.as_ref());
        let taken_at = taken_at.map(|time| time.0.as_second() as f64);
        add_value("snapshot_timestamp_seconds", "The time of the job's last successful snapshot", taken_at);
    }

    fn add_rocksdb(&mut self, labels: &Labels, sample: &MetricsSample) {
        let MetricsSample { metrics, compaction_seconds, flush_seconds } = sample;
        for (name, help, value) in [
            ("rocksdb_keys", "Keys in the job's state; an estimate in Flink", metrics.key_count),
            ("rocksdb_sst_bytes", "The size of the job's SST files", metrics.sst_bytes),
            ("rocksdb_block_cache_hits_total", "Blocks found in the cache", metrics.cache_hits),
            ("rocksdb_block_cache_misses_total", "Blocks read from files", metrics.cache_misses),
            ("rocksdb_stall_seconds_total", "Time spent in write stalls", metrics.stalled_seconds),
            ("rocksdb_compaction_seconds_total", "Mean compaction time per instance", *compaction_seconds),
            ("rocksdb_flush_seconds_total", "Mean flush time per instance", *flush_seconds),
        ] {
            self.add_sample(labels, name, help, Some(value));
        }
    }
}

impl Collector for Samples {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for ((name, help), samples) in &self.0 {
            let counter_name = name.strip_suffix("_total");
            let metric_type = if counter_name.is_some() { MetricType::Counter } else { MetricType::Gauge };
            let mut metric =
                encoder.encode_descriptor(counter_name.unwrap_or(name), help, None, metric_type)?;
            for (labels, value) in samples {
                let mut sample = metric.encode_family(&**labels)?;
                match counter_name {
                    Some(_) => sample.encode_counter::<NoLabelSet, _, f64>(value, None)?,
                    None => sample.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}

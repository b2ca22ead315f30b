//! Reads RocksDB's native metrics through a JobManager.

use anyhow::Result;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::rest::{RestClient, is_hex_id};
use crate::engine::{BackgroundActivity, RocksDbMetrics};

const MAX_VERTICES: usize = 64;
const MAX_METRICS: usize = 256;
/// Flink limits the request line to 4 KiB.
const METRICS_PER_REQUEST: usize = 8;
const METRIC_NAMES: [&str; 7] =
    [KEY_COUNT, SST_BYTES, CACHE_HITS, CACHE_MISSES, STALL_MICROS, RUNNING_COMPACTIONS, RUNNING_FLUSHES];
const KEY_COUNT: &str = "rocksdb_estimate_num_keys";
const SST_BYTES: &str = "rocksdb_live_sst_files_size";
const CACHE_HITS: &str = "rocksdb_block_cache_hit";
const CACHE_MISSES: &str = "rocksdb_block_cache_miss";
const STALL_MICROS: &str = "rocksdb_stall_micros";
const RUNNING_COMPACTIONS: &str = "rocksdb_num_running_compactions";
const RUNNING_FLUSHES: &str = "rocksdb_num_running_flushes";

#[derive(Deserialize)]
struct JobDetails {
    vertices: Vec<Metric>,
}

/// A metric, aggregated over a vertex's subtasks.
#[derive(Deserialize, Default)]
#[serde(default)]
struct Metric {
    id: String,
    sum: f64,
    avg: f64,
}

impl Metric {
    /// Only the suffix is compared, because `id` starts with the names of the operator and the state.
    fn has_name(&self, name: &str) -> bool {
        self.id.replace(['-', '.'], "_").ends_with(name)
    }
}

pub async fn fetch_rocksdb_metrics(api: &RestClient<'_>) -> Result<Option<RocksDbMetrics>> {
    let mut metrics: Vec<Metric> = Vec::new();
    for job in api.fetch_running_job_ids().await? {
        let details: Option<JobDetails> = api.get(&format!("jobs/{job}")).await?;
        let vertices =
            details.into_iter().flat_map(|details| details.vertices).filter(|vertex| is_hex_id(&vertex.id));
        for vertex in vertices.take(MAX_VERTICES) {
            let path = format!("jobs/{job}/vertices/{}/subtasks/metrics", vertex.id);
            let available: Vec<Metric> = api.get(&path).await?.unwrap_or_default();
            let ids: Vec<_> = available
                .iter()
                .filter(|metric| METRIC_NAMES.iter().any(|name| metric.has_name(name)))
                .take(MAX_METRICS.saturating_sub(metrics.len()))
                .map(|metric| utf8_percent_encode(&metric.id, NON_ALPHANUMERIC).to_string())
                .collect();
            for ids in ids.chunks(METRICS_PER_REQUEST) {
                let values: Option<Vec<_>> =
                    api.get(&format!("{path}?agg=sum,avg&get={}", ids.join(","))).await?;
                metrics.extend(values.into_iter().flatten().take(ids.len()));
            }
        }
    }
    Ok((!metrics.is_empty()).then(|| aggregate_metrics(&metrics)))
}

fn aggregate_metrics(metrics: &[Metric]) -> RocksDbMetrics {
    let select_metrics = |name: &'static str| metrics.iter().filter(move |metric| metric.has_name(name));
    let sum = |name| select_metrics(name).fold(0.0, |sum, metric| sum + metric.sum);
    // Every state of an operator reports the value of their shared instance, so the maximum is used and not the
    // sum.
    let sample_activity =
        |name| BackgroundActivity::Sample(select_metrics(name).map(|metric| metric.avg).fold(0.0, f64::max));
    RocksDbMetrics {
        key_count: sum(KEY_COUNT),
        sst_bytes: sum(SST_BYTES),
        cache_hits: sum(CACHE_HITS),
        cache_misses: sum(CACHE_MISSES),
        stalled_seconds: sum(STALL_MICROS) / 1e6,
        compaction: sample_activity(RUNNING_COMPACTIONS),
        flush: sample_activity(RUNNING_FLUSHES),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_counts_are_summed_over_states_but_compactions_are_not() {
        let metrics = [
            ("join.left.rocksdb_estimate-num-keys", 10.0, 5.0),
            ("join.right.rocksdb_estimate-num-keys", 4.0, 2.0),
            ("join.left.rocksdb_num-running-compactions", 1.0, 0.5),
            ("join.right.rocksdb_num-running-compactions", 1.0, 0.5),
            ("join.rocksdb_stall_micros", 3e6, 1.5e6),
        ];
        let aggregated = aggregate_metrics(&metrics.map(|(id, sum, avg)| Metric { id: id.into(), sum, avg }));
        assert_eq!((aggregated.key_count, aggregated.stalled_seconds), (14.0, 3.0));
        assert_eq!(aggregated.compaction.accumulate_seconds(7.0, 10.0), 12.0);
    }
}

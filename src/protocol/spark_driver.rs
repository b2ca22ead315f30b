//! The report of the hook in a Spark driver.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Deserialize, Debug, Default)]
#[serde(rename_all = "camelCase", default)]
pub struct DriverReport {
    /// Whether a stage is running in which a partition has changed its executor.
    #[serde(rename = "loading")]
    pub is_loading: bool,
    /// The `EncodedRouteTable::hash` of the routes that the hook enforces.
    #[serde(rename = "routes")]
    pub routes_hash: String,
    #[serde(rename = "problem")]
    pub error: Option<String>,
    /// Whether a query has changelogs enabled, and has not disabled the check for stale files.
    pub checks_stale_files: bool,
    pub partitions: Vec<ReportedPartition>,
    pub progress: QueryProgress,
}

/// The hook writes this as a JSON array, so the field order is part of the format.
#[derive(Deserialize, Debug)]
pub struct ReportedPartition {
    pub directory: String,
    /// The id of the executor that loaded the partition last.
    pub owner: String,
    /// The state store provider's class. Empty for all but the last stateful operator of a stage.
    pub provider: String,
    /// The time since Spark last planned a task for the partition.
    pub idle_seconds: u64,
}

/// Sums of the metrics in the queries' progress reports, by metric name.
#[derive(Deserialize, Debug, Default)]
#[serde(default)]
pub struct QueryProgress {
    #[serde(rename = "all")]
    pub all_batches: BTreeMap<String, f64>,
    /// Over the last batch of each query.
    #[serde(rename = "last")]
    pub last_batches: BTreeMap<String, f64>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::decode_message;

    #[test]
    fn report_of_an_unversioned_hook_is_decoded() {
        let json = br#"{"loading":true,"checksStaleFiles":true,"routes":"1f","problem":"failed",
            "progress":{"all":{"rows":9},"last":{"rows":4}},"partitions":[["s3://b/q/state/0/1","2","a.B",7]]}"#;
        let report: DriverReport = decode_message(json).unwrap();
        assert!(report.is_loading && report.checks_stale_files);
        assert_eq!((report.routes_hash.as_str(), report.error.as_deref()), ("1f", Some("failed")));
        assert_eq!((report.progress.all_batches["rows"], report.progress.last_batches["rows"]), (9.0, 4.0));
        let ReportedPartition { directory, owner, provider, idle_seconds } = &report.partitions[0];
        assert_eq!([directory, owner, provider], ["s3://b/q/state/0/1", "2", "a.B"]);
        assert_eq!(*idle_seconds, 7);
    }
}

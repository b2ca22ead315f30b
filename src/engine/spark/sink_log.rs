//! The metadata log of a file sink that is empty up to a given batch. No I/O.

use crate::engine::FileSinkLog;

pub const FILE_SINK_LOG: FileSinkLog =
    FileSinkLog { directory: "_spark_metadata", empty_entry: b"v1", list_entry_names };
/// Spark's default for `spark.sql.streaming.fileSink.log.compactInterval`.
const COMPACT_INTERVAL: i64 = 10;

/// Returns the entries that Spark reads to compact the log after `batch`, oldest first.
///
/// Spark takes the interval from the distance between the two newest compacted entries. Writing two keeps
/// the log valid whatever interval the job configures. Below batch 19 that needs negative ids, which Spark
/// parses and never reads.
fn list_entry_names(batch: i64) -> Vec<String> {
    let last_compacted = batch - (batch % COMPACT_INTERVAL + 1) % COMPACT_INTERVAL;
    let compacted = [last_compacted - COMPACT_INTERVAL, last_compacted].map(|id| format!("{id}.compact"));
    compacted.into_iter().chain((last_compacted..=batch).skip(1).map(|id| id.to_string())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_has_two_compacted_entries_and_every_later_batch() {
        for (batch, expected) in [
            (0, "-11.compact -1.compact 0"),
            (9, "-1.compact 9.compact"),
            (11, "-1.compact 9.compact 10 11"),
            (1001, "989.compact 999.compact 1000 1001"),
        ] {
            assert_eq!(list_entry_names(batch).join(" "), expected);
        }
    }
}

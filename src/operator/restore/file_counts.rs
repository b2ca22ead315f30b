//! Sums the bytes that the hooks served from the cache during a restore. No I/O.

use crate::{
    api::FileCounts,
    protocol::{ActivityPeriod, compute_percent},
};

/// Pods report the counts, so each is capped at a value at which the sum of all three still fits in an `i64`.
const MAX_BYTE_COUNT: u64 = 1 << 60;

/// Returns `None` if `periods` contain no bytes.
pub fn count_files(periods: &[&ActivityPeriod]) -> Option<FileCounts> {
    let sum_bytes = |get_bytes: fn(&ActivityPeriod) -> u64| {
        periods.iter().map(|period| get_bytes(period)).fold(0, u64::saturating_add).min(MAX_BYTE_COUNT)
    };
    let linked = sum_bytes(|period| period.linked_bytes);
    let awaited = sum_bytes(|period| period.awaited_bytes);
    let missed = sum_bytes(|period| period.missed_bytes);
    (linked + awaited + missed > 0).then(|| FileCounts {
        linked_bytes: linked as i64,
        awaited_bytes: awaited as i64,
        missed_bytes: missed as i64,
        percent_from_cache: compute_percent(linked + awaited, linked + awaited + missed),
    })
}

pub fn format_completion_message(files: Option<&FileCounts>) -> String {
    let Some(files) = files else {
        return "every task is running again; no hook reported any file".to_owned();
    };
    let (percent, sizes) = (files.percent_from_cache, files.format_sizes());
    format!("every task is running again; {percent}% of the files came from the cache ({sizes})")
}

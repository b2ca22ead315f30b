//! Tracks the files and partitions that hooks have requested outside the plan. No I/O.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use super::cache::CacheKey;

/// A requested partition stays in the plan for this long, which is enough for a worker to load it.
const PARTITION_REQUEST_TTL: Duration = Duration::from_secs(30);
/// After a scan that did not find a requested file, further unplanned requests are rejected without a scan for
/// this period. The period doubles while such requests continue, to limit the requests to the store.
const MIN_REJECTION_PERIOD: Duration = Duration::from_millis(500);
const MAX_REJECTION_PERIOD: Duration = Duration::from_secs(8);
/// A request is kept alive for this long while it waits for a scan. A scan of many state stores over a busy
/// link takes longer than the hook's stall timeout.
const SCAN_WAIT_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct OnDemandTracker {
    /// The requests for files outside the plan, and when each was first observed.
    unplanned_requests: HashMap<CacheKey, Instant>,
    /// The directories of partitions, and when each was last requested.
    requested_partitions: HashMap<String, Instant>,
    rejected_at: Option<Instant>,
    rejection_period: Duration,
}

impl OnDemandTracker {
    pub fn record_partition_request(&mut self, partition: &str, now: Instant) {
        if self.requested_partitions.insert(partition.to_owned(), now).is_none() {
            self.reset_rejection_period();
        }
    }

    /// Lets the next request for an unplanned file start a scan.
    pub fn reset_rejection_period(&mut self) {
        self.rejected_at = None;
    }

    pub fn list_requested_partitions(&mut self, now: Instant) -> BTreeSet<String> {
        self.requested_partitions.retain(|_, requested_at| now - *requested_at < PARTITION_REQUEST_TTL);
        self.requested_partitions.keys().cloned().collect()
    }

    /// Returns those of the unplanned `requests` that will not be served. A requested file may be newer than the
    /// plan, so only a scan that started after the request can show that it is not in a checkpoint.
    pub fn reject_requests(
        &mut self,
        requests: Vec<CacheKey>,
        scan_started_at: Option<Instant>,
        now: Instant,
    ) -> Vec<CacheKey> {
        let add_observation_time = |key| (key, self.unplanned_requests.get(&key).copied().unwrap_or(now));
        self.unplanned_requests = requests.into_iter().map(add_observation_time).collect();
        let not_found =
            self.unplanned_requests.extract_if(|_, observed_at| Some(*observed_at) <= scan_started_at);
        let mut rejected: Vec<_> = not_found.map(|(key, _)| key).collect();
        if !rejected.is_empty() {
            let is_repeated =
                self.rejected_at.zip(scan_started_at).is_some_and(|(rejected_at, started_at)| {
                    started_at - rejected_at < 2 * self.rejection_period
                });
            self.rejection_period = if is_repeated {
                MAX_REJECTION_PERIOD.min(2 * self.rejection_period)
            } else {
                MIN_REJECTION_PERIOD
            };
            self.rejected_at = Some(now);
        } else if self.rejected_at.is_some_and(|rejected_at| now - rejected_at < self.rejection_period) {
            rejected.extend(self.unplanned_requests.drain().map(|(key, _)| key));
        }
        rejected
    }

    /// Returns the requests that should continue to wait for a scan.
    pub fn list_pending_requests(&self, now: Instant) -> impl Iterator<Item = CacheKey> {
        let requests = self.unplanned_requests.iter();
        requests.filter(move |(_, observed_at)| now - **observed_at < SCAN_WAIT_TIMEOUT).map(|(key, _)| *key)
    }

    /// Whether an unplanned request was first observed after `scan_started_at`.
    pub fn needs_scan(&self, scan_started_at: Option<Instant>) -> bool {
        self.unplanned_requests.values().any(|observed_at| Some(*observed_at) > scan_started_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_is_rejected_only_after_a_scan_that_could_have_found_its_file() {
        let (start, mut tracker) = (Instant::now(), OnDemandTracker::default());
        let to_instant = |milliseconds| start + Duration::from_millis(milliseconds);
        let [first, second, third] = ["a", "b", "c"].map(CacheKey::from_name);
        assert_eq!(tracker.reject_requests(vec![first], Some(to_instant(0)), to_instant(10)), []);
        assert!(tracker.needs_scan(Some(to_instant(0))));
        assert_eq!(tracker.reject_requests(vec![first], Some(to_instant(20)), to_instant(60)), [first]);
        assert_eq!(tracker.reject_requests(vec![second], Some(to_instant(20)), to_instant(110)), [second]);

        tracker.record_partition_request("another partition", to_instant(160));
        assert_eq!(tracker.reject_requests(vec![third], Some(to_instant(20)), to_instant(160)), []);
        assert_eq!(tracker.list_requested_partitions(to_instant(1000)).len(), 1);
        assert_eq!(tracker.list_requested_partitions(to_instant(60_000)).len(), 0);
    }

    #[test]
    fn scans_back_off_under_continuous_requests_for_unplanned_files() {
        let (start, mut tracker) = (Instant::now(), OnDemandTracker::default());
        let (mut scan_started_at, mut scan_count) = (None, 0);
        for now in (0..3000).map(|tick| start + Duration::from_millis(20 * tick)) {
            tracker.reject_requests(vec![CacheKey::from_name("unknown")], scan_started_at, now);
            if tracker.needs_scan(scan_started_at) {
                (scan_started_at, scan_count) = (Some(now), scan_count + 1);
            }
        }
        assert!((5..15).contains(&scan_count), "{scan_count} scans in a minute");
    }
}

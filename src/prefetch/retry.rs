//! Decides when failed downloads are retried. No I/O.

use std::{collections::HashMap, sync::Arc, time::Instant};

use super::{
    backoff::{compute_retry_delay, sample_jitter},
    cache::CacheKey,
    counting_store::REQUESTS_PER_FAILURE,
    error::PrefetchError,
};

/// After this many failures without a success, files that were never attempted are not started either.
const CIRCUIT_BREAKER_THRESHOLD: u32 = 16;

/// Failed files are retried through one trial download at a time, with an exponential delay between trials.
#[derive(Default)]
pub struct DownloadRetries {
    errors: HashMap<CacheKey, Arc<PrefetchError>>,
    consecutive_failure_count: u32,
    failed_trial_count: u32,
    running_trial: Option<CacheKey>,
    next_trial_at: Option<Instant>,
    pub follower_count: u32,
}

impl DownloadRetries {
    pub fn has_failed(&self, key: CacheKey) -> bool {
        self.errors.contains_key(&key)
    }

    pub fn has_failures(&self) -> bool {
        !self.errors.is_empty()
    }

    pub fn is_circuit_open(&self) -> bool {
        self.consecutive_failure_count >= CIRCUIT_BREAKER_THRESHOLD
    }

    /// Returns the error whose message sorts first, so that the status does not alternate between errors.
    pub fn find_error(&self) -> Option<Arc<PrefetchError>> {
        self.errors.values().min_by_key(|error| error.to_string()).cloned()
    }

    /// A first failure is not reported, because the engine deletes the files of a superseded checkpoint.
    pub fn find_persistent_error(&self) -> Option<Arc<PrefetchError>> {
        self.find_error().filter(|_| self.failed_trial_count > 0)
    }

    /// Returns the file to try now. The choice is random, so that no permanent failure starves other files.
    pub fn start_due_trial(&mut self, queue: &[CacheKey], now: Instant) -> Option<CacheKey> {
        if self.running_trial.is_some() || self.next_trial_at.is_none_or(|due_at| now < due_at) {
            return None;
        }
        let blocked_keys = queue.iter().filter(|_| self.is_circuit_open());
        self.running_trial =
            fastrand::choice(self.errors.keys().chain(blocked_keys).collect::<Vec<_>>()).copied();
        self.running_trial
    }

    pub fn cancel_trial(&mut self, key: CacheKey) {
        self.running_trial.take_if(|trial| *trial == key);
    }

    /// Returns whether the other failed files should be queued again.
    pub fn record_success(&mut self, key: CacheKey) -> bool {
        self.consecutive_failure_count = 0;
        self.cancel_trial(key);
        let has_recovered = self.has_failed(key);
        if has_recovered {
            self.reset();
        }
        has_recovered
    }

    pub fn record_failure(&mut self, key: CacheKey, error: PrefetchError, now: Instant) {
        self.errors.insert(key, Arc::new(error));
        self.consecutive_failure_count = self.consecutive_failure_count.saturating_add(1);
        let was_trial = self.running_trial.take_if(|trial| *trial == key).is_some();
        self.failed_trial_count = self.failed_trial_count.saturating_add(was_trial.into());
        if was_trial || self.next_trial_at.is_none() {
            let failure_count = self.failed_trial_count.saturating_add(1);
            let delay = compute_retry_delay(failure_count, REQUESTS_PER_FAILURE, self.follower_count.max(1));
            self.next_trial_at = Some(now + delay.mul_f64(sample_jitter()));
        }
    }

    /// Discards the failures of files for which `is_planned` is false.
    pub fn retain_planned(&mut self, is_planned: impl Fn(CacheKey) -> bool) {
        self.errors.retain(|key, _| is_planned(*key));
        if self.errors.is_empty() {
            self.reset();
        }
    }

    pub fn reset(&mut self) {
        *self = Self { follower_count: self.follower_count, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn build_error() -> PrefetchError {
        PrefetchError::DiskFull { headroom_percent: 15 }
    }

    fn fail_files(file_count: u32, now: Instant) -> DownloadRetries {
        let mut retries = DownloadRetries { follower_count: 50, ..DownloadRetries::default() };
        (0..file_count).for_each(|index| {
            retries.record_failure(CacheKey::from_name(&index.to_string()), build_error(), now)
        });
        retries
    }

    #[test]
    fn trials_back_off_however_many_files_fail() {
        let start = Instant::now();
        let mut retries = fail_files(1000, start);
        assert!(retries.is_circuit_open() && retries.find_persistent_error().is_none());
        let mut trial_count = 0;
        for now in (0..3600).map(|second| start + Duration::from_secs(second)) {
            if let Some(key) = retries.start_due_trial(&[], now) {
                assert_eq!(retries.start_due_trial(&[], now), None);
                retries.record_failure(key, build_error(), now);
                trial_count += 1;
            }
        }
        assert!((10..=15).contains(&trial_count), "{trial_count}");
        assert!(retries.find_persistent_error().is_some());
    }

    #[test]
    fn successful_trial_releases_every_failed_file() {
        let start = Instant::now();
        let mut retries = fail_files(20, start);
        let key = retries.start_due_trial(&[], start + Duration::from_secs(2)).unwrap();
        assert!(retries.record_success(key));
        assert!(!retries.has_failures() && !retries.is_circuit_open());
    }

    #[test]
    fn plan_without_the_failed_files_closes_the_circuit() {
        let mut retries = fail_files(20, Instant::now());
        retries.retain_planned(|key| key == CacheKey::from_name("3"));
        assert!(retries.is_circuit_open());
        retries.retain_planned(|_| false);
        assert!(!retries.is_circuit_open());
    }
}

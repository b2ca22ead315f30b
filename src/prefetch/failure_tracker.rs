//! Decides whether an error ends the process, or is reported in the status while retries continue.

use std::{sync::Arc, time::Instant};

use tracing::warn;

use super::{error::PrefetchError, options::PrefetchOptions};

pub struct FailureTracker {
    is_following: bool,
    unreadable_timeout_seconds: Option<u64>,
    /// Since when every poll has had an unreadable location.
    unreadable_since: Option<Instant>,
    message: Option<String>,
}

impl FailureTracker {
    pub fn new(options: &PrefetchOptions) -> Self {
        Self {
            is_following: options.follow,
            unreadable_timeout_seconds: options.unreadable_timeout_seconds,
            unreadable_since: None,
            message: None,
        }
    }

    /// The message of the last poll's error.
    pub fn message(&self) -> Option<&str> {
        self.message.as_deref()
    }

    /// Records the `error` of a poll, and returns it if it is fatal. `has_new_error` is whether a request
    /// failed in this poll, as opposed to an earlier one whose retry is not due yet.
    pub fn record_poll(
        &mut self,
        error: Option<Arc<PrefetchError>>,
        has_new_error: bool,
        now: Instant,
    ) -> Result<(), Arc<PrefetchError>> {
        let unreadable_since = self.unreadable_since.take().unwrap_or(now);
        let Some(error) = error else {
            self.message = None;
            return Ok(());
        };
        let has_timed_out = match *error {
            PrefetchError::CheckpointUnreadable(_) => {
                self.unreadable_since = Some(unreadable_since);
                // A restarted process polls immediately, so exiting between retries would shorten their delay.
                let unreadable_seconds = (now - unreadable_since).as_secs();
                has_new_error
                    && self.unreadable_timeout_seconds.is_some_and(|timeout| unreadable_seconds > timeout)
            }
            PrefetchError::CacheUnusable(_)
            | PrefetchError::DiskFull { .. }
            | PrefetchError::Download { .. } => false,
        };
        if !self.is_following || has_timed_out {
            return Err(error);
        }
        let message = Some(error.to_string());
        if message != self.message {
            warn!(error = message, "cannot fill the cache");
        }
        self.message = message;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn build_tracker(is_following: bool) -> FailureTracker {
        FailureTracker {
            is_following,
            unreadable_timeout_seconds: Some(300),
            unreadable_since: None,
            message: None,
        }
    }

    fn build_disk_error() -> Option<Arc<PrefetchError>> {
        Some(Arc::new(PrefetchError::DiskFull { headroom_percent: 15 }))
    }

    #[test]
    fn follower_exits_only_on_a_new_error_after_the_checkpoints_were_unreadable_for_the_timeout() {
        let (mut tracker, start) = (build_tracker(true), Instant::now());
        let unreadable = Some(Arc::new(PrefetchError::CheckpointUnreadable(anyhow::anyhow!("403"))));
        let mut is_fatal = |error, has_new_error, seconds| {
            tracker.record_poll(error, has_new_error, start + Duration::from_secs(seconds)).is_err()
        };
        assert!(!is_fatal(unreadable.clone(), true, 0));
        // Any other error means that the checkpoints were readable, which restarts the timeout.
        assert!(!is_fatal(build_disk_error(), false, 400));
        assert!(!is_fatal(unreadable.clone(), true, 500));
        assert!(!is_fatal(unreadable.clone(), false, 801));
        assert!(is_fatal(unreadable, true, 802));
    }

    #[test]
    fn single_run_exits_on_any_error() {
        assert!(build_tracker(false).record_poll(build_disk_error(), false, Instant::now()).is_err());
    }
}

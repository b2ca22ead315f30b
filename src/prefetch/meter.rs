//! Measures a follower's lag and download rate. No I/O.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// The download rate is averaged over this time, which spans the bursts of several checkpoints.
const RATE_WINDOW: Duration = Duration::from_secs(60);

pub struct ProgressMeter {
    /// When the cache was last complete, or else when the follower started.
    complete_at: Instant,
    /// Times and the total bytes received by then, oldest first.
    samples: VecDeque<(Instant, u64)>,
}

#[derive(Debug, PartialEq)]
pub struct ProgressMetrics {
    pub lag_seconds: u64,
    pub bytes_per_second: u64,
}

impl ProgressMeter {
    pub fn new(now: Instant) -> Self {
        Self { complete_at: now, samples: [(now, 0)].into() }
    }

    pub fn record_sample(&mut self, is_complete: bool, received_bytes: u64, now: Instant) -> ProgressMetrics {
        if is_complete {
            self.complete_at = now;
        }
        self.samples.retain(|(time, _)| now - *time <= RATE_WINDOW);
        self.samples.push_back((now, received_bytes));
        let (oldest_time, oldest_bytes) = self.samples[0];
        ProgressMetrics {
            lag_seconds: (now - self.complete_at).as_secs(),
            bytes_per_second: (received_bytes - oldest_bytes) / (now - oldest_time).as_secs().max(1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_counts_from_the_last_complete_cache_and_rate_covers_the_last_minute() {
        let start = Instant::now();
        let mut meter = ProgressMeter::new(start);
        let mut record_sample = |second, is_complete, received_bytes| {
            let metrics =
                meter.record_sample(is_complete, received_bytes, start + Duration::from_secs(second));
            (metrics.lag_seconds, metrics.bytes_per_second)
        };
        assert_eq!(record_sample(10, false, 5000), (10, 500));
        assert_eq!(record_sample(20, true, 9000), (0, 450));
        assert_eq!(record_sample(80, false, 9600), (60, 10));
    }
}

//! Computes the download limit of a follower whose profile has no `recovery.bandwidth`. No I/O.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// In bytes per second. Leaves bandwidth for the running job even on a link of 1 Gbit/s.
pub const MIN_ADAPTIVE_BANDWIDTH: u64 = 100 << 20;
/// Less than half of a link of 10 Gbit/s, and enough to refill 300 GiB in `REFILL_TIME`.
const MAX_ADAPTIVE_BANDWIDTH: u64 = 512 << 20;
const REFILL_TIME: Duration = Duration::from_mins(10);
/// A delta then takes at most half of the checkpoint interval, and a backlog shrinks as fast as it grew.
const NEW_FILE_RATE_FACTOR: u64 = 2;
/// Spans several checkpoints, so that one compaction does not set the rate.
const RATE_WINDOW: Duration = Duration::from_mins(5);
/// The first two checkpoints may be observed much closer together than they were written.
const MIN_RATE_PERIOD: Duration = Duration::from_secs(10);

/// Returns the limit in bytes per second for a follower that caches `share_bytes`.
pub fn compute_adaptive_bandwidth(share_bytes: u64, new_bytes_per_second: u64) -> u64 {
    let refill_rate = share_bytes.div_ceil(REFILL_TIME.as_secs());
    let required_rate = refill_rate.max(new_bytes_per_second.saturating_mul(NEW_FILE_RATE_FACTOR));
    required_rate.clamp(MIN_ADAPTIVE_BANDWIDTH, MAX_ADAPTIVE_BANDWIDTH)
}

/// Measures the rate at which the job adds files to a follower's share.
#[derive(Default)]
pub struct NewFileMeter {
    /// The time of each plan and the size of its new files, oldest first. The first only starts the period.
    samples: VecDeque<(Instant, u64)>,
}

impl NewFileMeter {
    /// Returns the rate in bytes per second, over `RATE_WINDOW` or the last checkpoint interval if that is longer.
    pub fn record_plan(&mut self, new_bytes: u64, now: Instant) -> u64 {
        self.samples.push_back((now, new_bytes));
        while self.samples.get(1).is_some_and(|(time, _)| now - *time >= RATE_WINDOW) {
            self.samples.pop_front();
        }
        let period = (now - self.samples[0].0).max(MIN_RATE_PERIOD);
        self.samples.iter().skip(1).map(|(_, bytes)| bytes).sum::<u64>() / period.as_secs()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn rate_covers_the_window_or_one_longer_checkpoint_interval() {
        let (start, mut meter) = (Instant::now(), NewFileMeter::default());
        let rates = [(0, 0), (1, 1000), (100, 9000), (1000, 1800)]
            .map(|(second, new_bytes)| meter.record_plan(new_bytes, start + Duration::from_secs(second)));
        assert_eq!(rates, [0, 100, 100, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(17), ..ProptestConfig::default() })]

        #[test]
        fn limit_keeps_up_and_refills_in_ten_minutes_unless_it_is_at_the_ceiling(
            share_bytes in 0..400u64 << 30,
            new_bytes_per_second in 0..400u64 << 20,
        ) {
            let limit = compute_adaptive_bandwidth(share_bytes, new_bytes_per_second);
            prop_assert!((100 << 20..=512 << 20).contains(&limit));
            prop_assert!(limit == 512 << 20 || limit >= 2 * new_bytes_per_second && limit * 600 >= share_bytes);
        }
    }
}

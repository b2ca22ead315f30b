//! Delays that bound a job's request rate. No I/O.

use std::time::Duration;

const INITIAL_DELAY: Duration = Duration::from_secs(1);
/// The cap on the delay is at least this value, however few requests an attempt sends.
const MIN_DELAY_CAP: Duration = Duration::from_secs(10);
/// The total rate of all of a job's followers, once their delays have reached the cap.
const FAILING_REQUESTS_PER_SECOND: f64 = 0.4;

/// Returns a random factor for a delay, so that followers which fail together retry at different times.
pub fn sample_jitter() -> f64 {
    0.8 + 0.4 * fastrand::f64()
}

/// Returns the interval at which `poller_count` pollers, which each send `request_count` requests per poll,
/// send `requests_per_second` in total.
pub fn compute_interval(request_count: u32, poller_count: u32, requests_per_second: f64) -> Duration {
    Duration::from_secs_f64(f64::from(request_count) * f64::from(poller_count) / requests_per_second)
}

/// Returns the delay, without jitter, after `failure_count` consecutive failures of an attempt that sends
/// `request_count` requests.
pub fn compute_retry_delay(failure_count: u32, request_count: u32, poller_count: u32) -> Duration {
    let cap = compute_interval(request_count, poller_count, FAILING_REQUESTS_PER_SECOND).max(MIN_DELAY_CAP);
    (INITIAL_DELAY * 2u32.saturating_pow(failure_count.saturating_sub(1))).min(cap)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_delay_doubles_up_to_a_cap_that_grows_with_the_cost() {
        let delays =
            [1, 2, 3, 5, u32::MAX].map(|failure_count| compute_retry_delay(failure_count, 1, 1).as_secs());
        assert_eq!(delays, [1, 2, 4, 10, 10]);
        assert_eq!(compute_retry_delay(u32::MAX, 6, 50).as_secs(), 750);
    }
}

//! Limits the download rate, so that a running job has the remaining network bandwidth.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep_until},
};

/// Up to this much unused time is credited to later requests, because timers are too coarse for small files.
const MAX_BURST: Duration = Duration::from_millis(100);

pub struct RateLimiter {
    bytes_per_second: Option<AtomicU64>,
    /// The earliest time at which the next request may start.
    next_start: Mutex<Instant>,
    is_unthrottled: watch::Sender<bool>,
}

impl RateLimiter {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self {
            bytes_per_second: bytes_per_second.map(AtomicU64::new),
            next_start: Mutex::new(Instant::now()),
            is_unthrottled: watch::Sender::new(false),
        }
    }

    /// Has no effect on a limiter that was created without a limit.
    pub fn set_limit(&self, bytes_per_second: u64) {
        if let Some(limit) = &self.bytes_per_second {
            limit.store(bytes_per_second, Relaxed);
        }
    }

    /// While `is_unthrottled` is true, `acquire_bytes` returns immediately, including calls that are waiting.
    pub fn set_unthrottled(&self, is_unthrottled: bool) {
        self.is_unthrottled
            .send_if_modified(|current| std::mem::replace(current, is_unthrottled) != is_unthrottled);
    }

    /// Waits until a request for `byte_count` bytes may start.
    pub async fn acquire_bytes(&self, byte_count: u64) {
        let Some(bytes_per_second) = &self.bytes_per_second else { return };
        let wait_for_start = async {
            let mut next_start = self.next_start.lock().await;
            sleep_until(*next_start).await;
            let transfer_time =
                Duration::from_secs_f64(byte_count as f64 / bytes_per_second.load(Relaxed) as f64);
            *next_start = (*next_start).max(Instant::now() - MAX_BURST) + transfer_time;
        };
        let wait_for_unthrottle = async {
            self.is_unthrottled.subscribe().wait_for(|is_unthrottled| *is_unthrottled).await.is_ok()
        };
        tokio::select! {
            biased;
            _ = wait_for_unthrottle => {}
            () = wait_for_start => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn requests_are_rate_limited_until_unthrottled() {
        let (limiter, start) = (RateLimiter::new(Some(100)), Instant::now());
        let measure_wait = async |byte_count| {
            limiter.acquire_bytes(byte_count).await;
            start.elapsed().as_secs()
        };
        let unthrottle = async {
            sleep_until(start + Duration::from_secs(4)).await;
            limiter.set_unthrottled(true);
        };
        let (wait_seconds, ()) =
            tokio::join!(join_all([100, 200, 500, 100, 100].map(measure_wait)), unthrottle);
        assert_eq!(wait_seconds, [0, 1, 3, 4, 4]);
    }
}

//! Delays profile plans and status writes while recoveries are being opened, so that those of a terminating node
//! are opened first.

use std::time::Duration;

use tokio::{sync::watch, time::timeout};

/// An eviction waits for its status write, so a slow guard holder must not delay that write for long.
const WAIT_TIMEOUT: Duration = Duration::from_millis(250);

/// Each guard is a receiver of the channel, so the channel is closed exactly when no guard exists.
#[derive(Default)]
pub struct PriorityGate(watch::Sender<()>);

impl PriorityGate {
    /// Blocks `wait_until_idle` until the returned guard is dropped.
    pub fn acquire_guard(&self) -> impl Sized + use<> {
        self.0.subscribe()
    }

    /// Waits until no guard exists, or for at most `WAIT_TIMEOUT`.
    pub async fn wait_until_idle(&self) {
        timeout(WAIT_TIMEOUT, self.0.closed()).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    /// Returns the duration of `wait_until_idle` in milliseconds, with one guard for each of `hold_millis`.
    async fn measure_wait(hold_millis: &[u64]) -> u128 {
        let (gate, start) = (PriorityGate::default(), Instant::now());
        for &millis in hold_millis {
            let guard = gate.acquire_guard();
            tokio::spawn(async move {
                sleep(Duration::from_millis(millis)).await;
                drop(guard);
            });
        }
        gate.wait_until_idle().await;
        start.elapsed().as_millis()
    }

    #[tokio::test(start_paused = true)]
    async fn wait_ends_when_the_last_guard_is_dropped_or_at_the_timeout() {
        assert_eq!(measure_wait(&[]).await, 0);
        assert_eq!(measure_wait(&[20, 70]).await, 70);
        assert_eq!(measure_wait(&[5000]).await, 250);
    }
}

//! Decides when a follower sends requests for one checkpoint location. No I/O.

use std::time::{Duration, Instant};

use super::{
    backoff::{compute_interval, compute_retry_delay},
    counting_store::PollCost,
};

const MIN_PROBE_INTERVAL: Duration = Duration::from_secs(2);
const MIN_UNTHROTTLED_PROBE_INTERVAL: Duration = Duration::from_millis(300);
/// Limits a busy follower to 10 LIST requests a second.
const DELAY_PER_LIST: Duration = Duration::from_millis(100);
/// An announcement arrives several seconds late, so a job that wrote state this recently is also probed.
const ACTIVE_PERIOD: Duration = Duration::from_secs(30);
/// Without announcements, the total request rates of all of an idle job's followers.
const IDLE_PROBE_REQUESTS_PER_SECOND: f64 = 0.5;
const IDLE_SCAN_REQUESTS_PER_SECOND: f64 = 0.2;
/// With announcements, a scan only guards against a change that did not alter the revision.
const ANNOUNCED_SCAN_INTERVAL: Duration = Duration::from_hours(1);
/// Spark's maintenance task uploads a snapshot after the commit, by default within 60 s.
const FIRST_MAINTENANCE_SCAN_DELAY: Duration = Duration::from_secs(10);
const MAINTENANCE_PERIOD: Duration = Duration::from_secs(70);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PollKind {
    /// Checks for a new checkpoint with the fewest requests, and scans only if there may be one.
    Probe,
    /// Reads the newest checkpoint.
    Scan,
    /// A scan for a restore that is imminent or in progress.
    UrgentScan,
}

#[derive(Clone, Debug, Default)]
pub struct PollSignals {
    /// The revision that the operator announces for the location. None without a recent announcement.
    pub revision: Option<String>,
    /// The job's follower count times this follower's location count. They share the idle request rates.
    pub poller_count: u32,
    /// Whether the operator has recently sent `AgentCommand::Unthrottle`.
    pub is_unthrottled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PollOutcome {
    /// A probe found no new checkpoint, and did not scan.
    Unchanged,
    Scanned {
        has_new_state: bool,
        /// Whether a snapshot that is uploaded later can replace files of this checkpoint.
        has_changelogs: bool,
    },
    Failed,
}

#[derive(Clone, Copy)]
struct CompletedPoll {
    finished_at: Instant,
    cost: PollCost,
    jitter: f64,
}

pub struct PollSchedule {
    signals: PollSignals,
    /// The revision at the start of the last poll that had one.
    polled_revision: Option<String>,
    requested_scan: Option<PollKind>,
    /// When a poll last found new state, or else when the follower started.
    changed_at: Instant,
    unthrottled_since: Option<Instant>,
    last_poll: Option<CompletedPoll>,
    last_scan: Option<CompletedPoll>,
    /// The request count of the last probe that found no new state. Flink's probes are scans.
    probe_request_count: u32,
    has_changelogs: bool,
    failure_count: u32,
    /// Whether an earlier process was failing, and no poll has succeeded since.
    is_still_failing: bool,
}

impl PollSchedule {
    /// With `was_failing`, retries start at their longest delay, so that restarts do not undo the backoff.
    pub fn new(was_failing: bool, now: Instant) -> Self {
        Self {
            signals: PollSignals::default(),
            polled_revision: None,
            requested_scan: None,
            changed_at: now,
            unthrottled_since: None,
            last_poll: None,
            last_scan: None,
            probe_request_count: 1,
            has_changelogs: false,
            failure_count: 0,
            is_still_failing: was_failing,
        }
    }

    pub fn update_signals(&mut self, signals: PollSignals, now: Instant) {
        if signals.is_unthrottled && self.unthrottled_since.is_none() {
            // A restore must not wait for the retry delay of an outage that may have ended.
            (self.requested_scan, self.failure_count) = (Some(PollKind::UrgentScan), 0);
        }
        self.unthrottled_since = signals.is_unthrottled.then(|| self.unthrottled_since.unwrap_or(now));
        self.signals = signals;
    }

    /// Makes a scan due now, or after the retry delay if the location is failing.
    pub fn request_scan(&mut self, kind: PollKind) {
        if self.requested_scan != Some(PollKind::UrgentScan) {
            self.requested_scan = Some(kind);
        }
    }

    pub fn find_due_poll(&self, now: Instant) -> Option<PollKind> {
        let Some(poll) = self.last_poll else { return Some(PollKind::UrgentScan) };
        let has_elapsed =
            |since: CompletedPoll, delay: Duration| now - since.finished_at >= delay.mul_f64(since.jitter);
        let min_delay = DELAY_PER_LIST * poll.cost.list_count;
        let Some(scan) = self.last_scan.filter(|_| self.failure_count == 0) else {
            let delay =
                compute_retry_delay(self.failure_count, poll.cost.request_count, self.get_poller_count());
            let is_due = self.failure_count == 0 || has_elapsed(poll, delay.max(min_delay));
            return is_due.then_some(PollKind::UrgentScan);
        };
        let has_new_revision =
            self.signals.revision.is_some() && self.signals.revision != self.polled_revision;
        if self.requested_scan.is_some() {
            self.requested_scan
        } else if !has_elapsed(poll, min_delay) {
            None
        } else if has_elapsed(scan, self.compute_scan_interval(scan)) {
            Some(PollKind::Scan)
        } else if has_new_revision
            || self.compute_probe_interval(poll).is_some_and(|delay| has_elapsed(poll, delay))
        {
            Some(PollKind::Probe)
        } else {
            None
        }
    }

    /// Whether no restore is expected to read the checkpoint that a poll of `kind` finds.
    pub fn may_defer_files(&self, kind: PollKind) -> bool {
        kind != PollKind::UrgentScan && self.unthrottled_since.is_none()
    }

    /// Call this with the signals unchanged since the poll started.
    pub fn record_poll(
        &mut self,
        kind: PollKind,
        outcome: PollOutcome,
        cost: PollCost,
        jitter: f64,
        now: Instant,
    ) {
        let poll = CompletedPoll { finished_at: now, cost, jitter };
        (self.last_poll, self.requested_scan) = (Some(poll), None);
        self.polled_revision = self.signals.revision.clone().or(self.polled_revision.take());
        self.is_still_failing &= outcome == PollOutcome::Failed;
        self.failure_count = match outcome {
            PollOutcome::Failed if self.is_still_failing => u32::MAX,
            PollOutcome::Failed => self.failure_count.saturating_add(1),
            _ => 0,
        };
        match outcome {
            PollOutcome::Failed => {}
            PollOutcome::Unchanged => self.probe_request_count = cost.request_count,
            PollOutcome::Scanned { has_new_state, has_changelogs } => {
                (self.last_scan, self.has_changelogs) = (Some(poll), has_changelogs);
                if has_new_state {
                    self.changed_at = now;
                } else if kind == PollKind::Probe {
                    self.probe_request_count = cost.request_count;
                }
            }
        }
    }

    fn get_poller_count(&self) -> u32 {
        self.signals.poller_count.max(1)
    }

    /// Returns None if the announcements make probes unnecessary.
    fn compute_probe_interval(&self, poll: CompletedPoll) -> Option<Duration> {
        let idle_interval = compute_interval(
            self.probe_request_count,
            self.get_poller_count(),
            IDLE_PROBE_REQUESTS_PER_SECOND,
        )
        .max(MIN_PROBE_INTERVAL);
        let idle_time = poll.finished_at - self.changed_at;
        let interval = match self.signals.revision {
            Some(_) => (idle_time < ACTIVE_PERIOD).then(|| MIN_PROBE_INTERVAL * self.get_poller_count()),
            None => Some((idle_time / 4).clamp(MIN_PROBE_INTERVAL, idle_interval)),
        };
        // A follower stays unthrottled for as long as a coordinator is absent, so this interval grows too.
        let unthrottled_interval = self.unthrottled_since.map(|since| {
            ((poll.finished_at - since.max(self.changed_at)) / 16)
                .clamp(MIN_UNTHROTTLED_PROBE_INTERVAL, idle_interval)
        });
        interval.into_iter().chain(unthrottled_interval).min()
    }

    fn compute_scan_interval(&self, scan: CompletedPoll) -> Duration {
        let idle_interval =
            compute_interval(scan.cost.request_count, self.get_poller_count(), IDLE_SCAN_REQUESTS_PER_SECOND);
        let interval = match self.signals.revision {
            Some(_) => idle_interval.max(ANNOUNCED_SCAN_INTERVAL),
            None => idle_interval.max(MIN_PROBE_INTERVAL),
        };
        match scan.finished_at - self.changed_at {
            _ if !self.has_changelogs => interval,
            idle_time if idle_time < MAINTENANCE_PERIOD => {
                interval.min(idle_time.max(FIRST_MAINTENANCE_SCAN_DELAY))
            }
            idle_time => interval.min(idle_time * 4),
        }
    }
}

#[cfg(test)]
mod tests;

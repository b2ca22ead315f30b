//! Runs schedules against a model of the store, in simulated time.

use super::*;

const STEP: Duration = Duration::from_millis(250);
const HOUR: u64 = 3600;

/// One of `signals.poller_count` identical followers of a job.
struct Simulation {
    schedule: PollSchedule,
    signals: PollSignals,
    now: Instant,
    rng: fastrand::Rng,
    scan_request_count: u32,
    /// False for Flink, whose probes are scans.
    has_cheap_probe: bool,
    has_changelogs: bool,
    is_failing: bool,
    /// The newest commit and the newest snapshot.
    stored: (u32, u32),
    cached: (u32, u32),
}

impl Simulation {
    fn new_spark(follower_count: u32, partition_count: u32, is_announced: bool) -> Self {
        let now = Instant::now();
        Self {
            schedule: PollSchedule::new(false, now),
            signals: PollSignals {
                revision: is_announced.then(String::new),
                poller_count: follower_count,
                is_unthrottled: false,
            },
            now,
            rng: fastrand::Rng::with_seed(1),
            scan_request_count: 4 + partition_count / follower_count,
            has_cheap_probe: true,
            has_changelogs: true,
            is_failing: false,
            stored: (1, 1),
            cached: (0, 0),
        }
    }

    fn new_flink(follower_count: u32, is_announced: bool) -> Self {
        let spark = Self::new_spark(follower_count, 0, is_announced);
        Self { scan_request_count: 2, has_cheap_probe: false, has_changelogs: false, ..spark }
    }

    /// Returns the follower's request count.
    fn run_step(&mut self) -> u32 {
        self.now += STEP;
        self.schedule.update_signals(self.signals.clone(), self.now);
        let Some(kind) = self.schedule.find_due_poll(self.now) else { return 0 };
        let (outcome, request_count) = if self.is_failing {
            (PollOutcome::Failed, 3 * self.scan_request_count)
        } else if kind == PollKind::Probe && self.has_cheap_probe && self.stored.0 == self.cached.0 {
            (PollOutcome::Unchanged, 1)
        } else {
            let has_new_state = std::mem::replace(&mut self.cached, self.stored) != self.stored;
            (
                PollOutcome::Scanned { has_new_state, has_changelogs: self.has_changelogs },
                self.scan_request_count,
            )
        };
        let cost = PollCost { request_count, list_count: request_count };
        self.schedule.record_poll(kind, outcome, cost, 0.8 + 0.4 * self.rng.f64(), self.now);
        request_count
    }

    /// Returns the requests per second of all followers together.
    fn run_for(&mut self, seconds: u64) -> f64 {
        let request_count: u32 = (0..seconds * 4).map(|_| self.run_step()).sum();
        f64::from(request_count * self.signals.poller_count) / seconds as f64
    }

    fn commit_batch(&mut self) {
        self.stored.0 += 1;
        self.signals.revision = self.signals.revision.as_ref().map(|_| self.stored.0.to_string());
    }

    /// Returns the seconds until the follower has read the newest state.
    fn measure_lag(&mut self) -> f64 {
        let start = self.now;
        while self.cached != self.stored {
            self.run_step();
        }
        (self.now - start).as_secs_f64()
    }
}

fn list_simulations(is_announced: bool) -> Vec<Simulation> {
    let spark =
        [(1, 4), (1, 200), (3, 200), (50, 200), (50, 2000)].map(|(follower_count, partition_count)| {
            Simulation::new_spark(follower_count, partition_count, is_announced)
        });
    spark
        .into_iter()
        .chain([1, 50].map(|follower_count| Simulation::new_flink(follower_count, is_announced)))
        .collect()
}

#[test]
fn idle_job_costs_under_one_request_per_second_with_or_without_announcements_or_unthrottling() {
    for (is_announced, is_unthrottled) in [(true, false), (false, false), (true, true), (false, true)] {
        for (index, mut simulation) in list_simulations(is_announced).into_iter().enumerate() {
            simulation.signals.is_unthrottled = is_unthrottled;
            simulation.run_for(HOUR);
            let rate = simulation.run_for(6 * HOUR);
            assert!(rate < 0.8, "simulation {index}, {is_announced}, {is_unthrottled}: {rate}");
        }
    }
}

#[test]
fn announced_job_without_changelogs_sends_no_request_between_hourly_scans() {
    let mut simulation = Simulation { has_changelogs: false, ..Simulation::new_spark(50, 200, true) };
    simulation.run_for(130);
    assert_eq!(simulation.run_for(2400), 0.0);
}

#[test]
fn announced_commit_is_read_immediately_after_a_day_of_idleness() {
    for mut simulation in list_simulations(true) {
        simulation.run_for(24 * HOUR);
        simulation.commit_batch();
        assert_eq!(simulation.measure_lag(), 0.25);
    }
}

#[test]
fn single_follower_without_announcements_reads_a_commit_within_five_seconds() {
    for mut simulation in [Simulation::new_spark(1, 4, false), Simulation::new_flink(1, false)] {
        simulation.run_for(HOUR);
        simulation.commit_batch();
        assert!(simulation.measure_lag() <= 5.0);
    }
}

#[test]
fn active_job_is_probed_before_its_announcement_arrives() {
    let mut simulation = Simulation::new_flink(1, true);
    for _ in 0..10 {
        simulation.run_for(10);
        simulation.stored.0 += 1;
        assert!(simulation.measure_lag() <= 2.5);
    }
}

#[test]
fn snapshot_that_maintenance_uploads_after_the_commit_is_found() {
    for (upload_delay, max_lag) in [(5, 8.0), (15, 15.0), (60, 60.0), (600, 3000.0)] {
        let mut simulation = Simulation::new_spark(50, 200, true);
        simulation.run_for(upload_delay);
        simulation.stored.1 += 1;
        assert!(simulation.measure_lag() <= max_lag, "upload after {upload_delay} s");
    }
}

#[test]
fn unthrottling_scans_immediately_even_after_failures_and_then_probes_quickly() {
    let mut simulation = Simulation { is_failing: true, ..Simulation::new_spark(50, 200, false) };
    simulation.run_for(HOUR);
    (simulation.is_failing, simulation.signals.is_unthrottled) = (false, true);
    assert_eq!(simulation.measure_lag(), 0.25);
    simulation.run_for(4);
    simulation.commit_batch();
    assert!(simulation.measure_lag() <= 0.5);
}

#[test]
fn restarted_follower_that_still_fails_keeps_its_max_delay() {
    let mut simulation = Simulation { is_failing: true, ..Simulation::new_spark(50, 200, true) };
    simulation.schedule = PollSchedule::new(true, simulation.now);
    assert!(simulation.run_step() > 0);
    assert_eq!(simulation.run_for(1800), 0.0);
}

#[test]
fn failing_job_backs_off_despite_new_revisions_and_hook_requests() {
    for (index, mut simulation) in list_simulations(true).into_iter().enumerate() {
        simulation.is_failing = true;
        simulation.run_for(8 * HOUR);
        let run_minute = |_| {
            simulation.commit_batch();
            simulation.schedule.request_scan(PollKind::UrgentScan);
            simulation.run_for(60)
        };
        let rate = (0..1440).map(run_minute).sum::<f64>() / 1440.0;
        assert!(rate < 0.6, "simulation {index}: {rate}");
    }
}

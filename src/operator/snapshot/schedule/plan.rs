//! Combines the scheduled runs and the pruning of all jobs of a profile into one plan. No I/O.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;

use super::{
    input::{JobInput, SchedulerInput},
    prune, runs,
};
use crate::{
    api::{
        ConditionType, JobStatus, ProfileReason, Schedule, StateSnapshot, StateStoreProfile,
        condition::ConditionUpdate, truncate_message,
    },
    jobs::JobSettings,
};

#[derive(Default)]
pub struct SnapshotPlan {
    pub snapshots_to_create: Vec<StateSnapshot>,
    pub snapshots_to_expire: Vec<StateSnapshot>,
    pub snapshots_to_delete: Vec<StateSnapshot>,
    pub prune_jobs_to_create: Vec<Job>,
    pub prune_jobs_to_delete: Vec<Arc<Job>>,
    /// The `Snapshots` condition. `None` if the profile has no `snapshots` section.
    pub condition: Option<ConditionUpdate>,
}

/// Returns the plan, and sets the `snapshots` field of each of `statuses`.
pub fn plan_snapshots(
    profile: &StateStoreProfile,
    input: &SchedulerInput,
    statuses: &mut [JobStatus],
    settings: &JobSettings,
    now: Timestamp,
) -> SnapshotPlan {
    let (mut plan, mut current_prune_jobs) = (SnapshotPlan::default(), BTreeSet::new());
    if let Some(spec) = &profile.spec.snapshots {
        let mut failures = Vec::new();
        let schedule = Schedule::from_spec(spec).unwrap_or_else(|error| {
            failures.push((ProfileReason::Invalid, truncate_message(&error.to_string())));
            None
        });
        let schedule = schedule.as_ref().filter(|_| !spec.suspend);
        for name in &list_job_names(statuses, input) {
            let snapshots =
                input.snapshots.iter().map(Arc::as_ref).filter(|snapshot| snapshot.spec.job == *name);
            let job = JobInput { profile, spec, scheduler: input, name, snapshots: snapshots.collect(), now };

            let pruning = prune::plan_pruning(&job, statuses, settings);
            plan.snapshots_to_expire.extend(pruning.snapshots_to_expire);
            plan.snapshots_to_delete.extend(pruning.snapshots_to_delete);
            plan.prune_jobs_to_create.extend(pruning.job_to_create);
            plan.prune_jobs_to_delete.extend(pruning.job_to_delete);
            current_prune_jobs.insert(pruning.job_name);
            failures
                .extend(pruning.error.map(|error| (ProfileReason::StoreFailing, format!("{name}: {error}"))));

            if let Some(status) = statuses.iter_mut().find(|status| status.name == *name) {
                let (snapshots_status, due_snapshot) = runs::plan_run(&job, schedule);
                status.snapshots = Some(snapshots_status);
                plan.snapshots_to_create.extend(due_snapshot);
                failures.extend(runs::check_health(&job, schedule));
            }
        }
        plan.condition = Some(build_condition(failures));
    }
    let prune_jobs = input.prune_jobs.iter().map(|prune| prune.job.clone());
    plan.prune_jobs_to_delete.extend(prune_jobs.filter(|job| !current_prune_jobs.contains(&job.name_any())));
    plan
}

/// Includes the jobs that no longer run but still have snapshots.
fn list_job_names(statuses: &[JobStatus], input: &SchedulerInput) -> BTreeSet<String> {
    let snapshot_jobs = input.snapshots.iter().map(|snapshot| &snapshot.spec.job);
    statuses.iter().map(|status| &status.name).chain(snapshot_jobs).cloned().collect()
}

/// Reports the first of `failures`. `NoSnapshotYet` is reported only if there is no other reason.
fn build_condition(failures: Vec<(ProfileReason, String)>) -> ConditionUpdate {
    match failures.into_iter().min_by_key(|(reason, _)| *reason == ProfileReason::NoSnapshotYet) {
        Some((reason, message)) => ConditionUpdate::new_false(ConditionType::Snapshots, reason, message),
        None => ConditionUpdate::new_true(
            ConditionType::Snapshots,
            ProfileReason::OnTime,
            "no snapshot is failing or overdue",
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::json;

    use super::{super::retention, *};
    use crate::{
        api::SnapshotReason,
        engine::{JobView, job_pods::JobPods},
        fixtures::{build_job_pods, build_profile, build_snapshot, build_timestamp},
    };

    #[derive(Default)]
    struct InputFixture {
        pods_by_job: BTreeMap<String, JobPods>,
        views: BTreeMap<String, Result<JobView, String>>,
        snapshots: Vec<Arc<StateSnapshot>>,
        snapshots_in_use: BTreeSet<String>,
    }

    impl InputFixture {
        fn as_input(&self) -> SchedulerInput<'_> {
            let Self { pods_by_job, views, snapshots, snapshots_in_use } = self;
            SchedulerInput {
                pods_by_job,
                views,
                snapshots,
                snapshots_in_use,
                restore_requests: &[],
                prune_jobs: &[],
            }
        }
    }

    /// Returns the next run of an hourly schedule, and the snapshots to create. Second 0 is on the hour.
    fn plan_hourly_run(
        next_run: Option<i64>,
        snapshots: &[StateSnapshot],
        now: i64,
    ) -> (Option<Timestamp>, Vec<StateSnapshot>) {
        let stored = json!({"schedule": "0 * * * * in UTC", "nextRun": next_run.map(build_timestamp)});
        let profile = build_profile(json!({
            "spec": {"snapshots": {"location": "s3://backups", "schedule": "0 * * * *"}},
            "status": {"jobs": [{"name": "web", "workers": 1, "workersWithJemalloc": 0, "snapshots": stored}]},
        }));
        let fixture = InputFixture {
            pods_by_job: [("web".into(), build_job_pods(Vec::new()))].into(),
            ..InputFixture::default()
        };
        let (spec, scheduler) = (profile.spec.snapshots.as_ref().unwrap(), &fixture.as_input());
        let (snapshots, now) = (snapshots.iter().collect(), build_timestamp(now));
        let job = JobInput { profile: &profile, spec, scheduler, name: "web", snapshots, now };
        let (status, due_snapshot) = runs::plan_run(&job, Schedule::from_spec(spec).unwrap().as_ref());
        (status.next_run.map(|time| time.0), due_snapshot.into_iter().collect())
    }

    #[test]
    fn new_schedule_waits_for_its_first_slot() {
        assert_eq!(plan_hourly_run(None, &[], 10), (Some(build_timestamp(3600)), Vec::new()));
    }

    #[test]
    fn run_stays_due_with_the_same_name_until_its_snapshot_is_observed() {
        let (next_run, created) = plan_hourly_run(Some(3600), &[], 3601);
        assert_eq!((next_run, created.len()), (Some(build_timestamp(3600)), 1));
        assert_eq!(plan_hourly_run(Some(3600), &[], 3700).1, created);
        assert_eq!(
            plan_hourly_run(Some(3600), &[build_snapshot("a", 3600, json!({}))], 3701),
            (Some(build_timestamp(7200)), Vec::new())
        );
    }

    #[test]
    fn stopped_flink_job_keeps_its_snapshots_and_runs_the_missed_slot_after_a_restart() {
        let spec = json!({"location": "s3://backups", "schedule": "0 * * * *", "retention": {"count": 1}});
        let profile = build_profile(json!({"spec": {"snapshots": spec}}));
        let snapshots = [("a", 0), ("b", 3600)]
            .map(|(name, second)| build_snapshot(name, second, json!({})).into())
            .into();
        let mut fixture = InputFixture { snapshots, ..InputFixture::default() };
        assert!(
            plan_snapshots(
                &profile,
                &fixture.as_input(),
                &mut [],
                &JobSettings::default(),
                build_timestamp(7300)
            )
            .snapshots_to_expire
            .is_empty()
        );

        fixture.pods_by_job.insert("web".into(), build_job_pods(Vec::new()));
        let restarted_job = JobStatus {
            name: "web".into(),
            checkpoint_directories: vec!["s3://state/1".into()],
            ..JobStatus::default()
        };
        let plan = plan_snapshots(
            &profile,
            &fixture.as_input(),
            &mut [restarted_job],
            &JobSettings::default(),
            build_timestamp(7300),
        );
        assert_eq!((plan.snapshots_to_expire.len(), plan.snapshots_to_create.len()), (1, 1));
    }

    fn build_failed_snapshot(name: &str, second: i64, holds_schedule: bool) -> StateSnapshot {
        let condition =
            ConditionUpdate::new_false(ConditionType::Ready, SnapshotReason::SavepointFailed, "root cause")
                .into_condition(&[], None, build_timestamp(second));
        let status = json!({"phase": "Failed", "holdsSchedule": holds_schedule, "conditions": [condition]});
        build_snapshot(name, second, json!({"status": status}))
    }

    /// Plans an hourly schedule after `snapshots`, at a time when a run is due.
    fn plan_due_run(location: &str, snapshots: &[StateSnapshot]) -> (SnapshotPlan, Option<String>) {
        let profile =
            build_profile(json!({"spec": {"snapshots": {"location": location, "schedule": "0 * * * *"}}}));
        let fixture = InputFixture {
            pods_by_job: [("web".into(), build_job_pods(Vec::new()))].into(),
            snapshots: snapshots.iter().cloned().map(Arc::new).collect(),
            ..InputFixture::default()
        };
        let mut jobs = [JobStatus { name: "web".into(), ..JobStatus::default() }];
        let plan = plan_snapshots(
            &profile,
            &fixture.as_input(),
            &mut jobs,
            &JobSettings::default(),
            build_timestamp(7300),
        );
        (plan, jobs[0].snapshots.take().unwrap().held_by)
    }

    #[test]
    fn held_schedule_takes_no_snapshot_and_reports_the_cause() {
        let snapshots = [("a", 0, true), ("b", 1, false), ("c", 2, false), ("d", 3, false)]
            .map(|(name, second, holds_schedule)| build_failed_snapshot(name, second, holds_schedule));
        let (plan, held_by) = plan_due_run("s3://backups", &snapshots);
        let condition = plan.condition.unwrap();
        assert_eq!(
            (plan.snapshots_to_create.len(), held_by.as_deref(), condition.reason),
            (0, Some("a"), ProfileReason::ScheduleHeld)
        );
        assert!(condition.message.ends_with("a: root cause"));
        assert!(!retention::can_delete_object(&snapshots[0], &snapshots.each_ref()));
    }

    #[test]
    fn later_success_or_new_location_releases_the_hold() {
        let failed = build_failed_snapshot("a", 0, true);
        let manual = build_snapshot("manual", 60, json!({"spec": {"keep": true, "scheduledFor": null}}));
        for (location, snapshots) in
            [("s3://backups", vec![failed.clone(), manual]), ("s3://new", vec![failed])]
        {
            let (plan, held_by) = plan_due_run(location, &snapshots);
            assert_eq!((plan.snapshots_to_create.len(), held_by), (1, None), "{location}");
        }
    }

    #[test]
    fn missed_slots_cause_one_run_after_the_active_snapshot_ends() {
        let running = build_snapshot("a", 0, json!({"status": {"phase": "Running"}}));
        assert_eq!(
            plan_hourly_run(Some(3600), &[running], 11_000),
            (Some(build_timestamp(3600)), Vec::new())
        );
        let created = plan_hourly_run(Some(3600), &[build_snapshot("a", 0, json!({}))], 11_000).1;
        assert_eq!(
            created.iter().map(|snapshot| snapshot.spec.scheduled_for.clone().unwrap().0).collect::<Vec<_>>(),
            [build_timestamp(10_800)]
        );
    }
}

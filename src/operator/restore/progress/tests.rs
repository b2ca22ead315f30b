use std::{collections::BTreeSet, sync::Arc};

use serde_json::{Value, json};

use super::*;
use crate::{
    api::{Reason, RestorePhase::*},
    engine::JobView,
    fixtures::{build_profile, build_timestamp, build_worker},
    protocol::{ActivityPeriod, HookStatus, JobReport, NodeReport},
};

const REQUESTED_SECOND: i64 = 100;
const SAVEPOINT: &str = "s3://backups/shop/web/snapshots/nightly-1/savepoint-1";
const SPARK_DESTINATION: &str = "s3://state/orders/new";

/// A requested restore of the job `web`, and its next observation.
struct RestoreFixture {
    restore: StateRestore,
    observation: RestoreObservation,
    job_arguments: Option<Vec<String>>,
    second: i64,
}

impl RestoreFixture {
    fn new(request: Value, profile_patch: Value) -> Self {
        let created_at = build_timestamp(REQUESTED_SECOND);
        let metadata = json!({"name": "rollback", "namespace": "shop", "creationTimestamp": created_at});
        let restore =
            json!({"metadata": metadata, "spec": {"profile": "orders", "job": "web", "snapshot": request}});
        let mut fixture = Self {
            restore: serde_json::from_value(restore).unwrap(),
            observation: RestoreObservation::default(),
            job_arguments: None,
            second: REQUESTED_SECOND + 10,
        };
        fixture.set_profile(profile_patch);
        fixture
    }

    /// Returns a Flink restore whose snapshot is verified, and is being prefetched on `n1`.
    fn new_verified() -> Self {
        let mut fixture = Self::new(json!({}), build_status_patch(json!({"restoreNodes": ["n1"]})));
        fixture.verify_snapshot("Flink", true);
        fixture
    }

    fn set_profile(&mut self, patch: Value) {
        let mut profile = json!({"spec": {"snapshots": {"location": "s3://backups"}}});
        json_patch::merge(&mut profile, &patch);
        self.observation.profile = Some(Arc::new(build_profile(profile)));
    }

    fn verify_snapshot(&mut self, engine: &str, has_rocksdb_files: bool) -> (RestorePhase, RestoreReason) {
        let report = json!({
            "id": "nightly-1", "name": "nightly", "engine": engine, "takenAt": build_timestamp(0), "nodes": 3,
            "hasRocksdbFiles": has_rocksdb_files, "parts": [["savepoint-1", 7]], "files": 1,
            "bytes": 2048, "copiedBytes": 0,
        });
        self.observation.outcome = Some(JobOutcome::Succeeded(serde_json::from_value(report).unwrap()));
        self.reconcile()
    }

    /// Sets the report of the agent on `n1`.
    fn set_report(&mut self, report: JobReport) {
        let job =
            JobReport { namespace: "shop".into(), profile: "orders".into(), job: "web".into(), ..report };
        self.observation
            .reports
            .insert("n1".into(), Arc::new(NodeReport { jobs: vec![job], ..NodeReport::default() }));
    }

    fn set_follower(&mut self, directory: &str, cached_percent: u64, error: Option<&str>) {
        let follower = FollowerStatus {
            restore_locations_hash: Some(hash_directories(&[directory.to_owned()].into())),
            checkpoint: Some(7),
            cached_bytes: cached_percent,
            total_bytes: 100,
            error: error.map(str::to_owned),
            ..FollowerStatus::default()
        };
        self.set_report(JobReport { follower: Some(follower), ..JobReport::default() });
    }

    /// Stores the planned status, and returns its phase and reason.
    fn reconcile(&mut self) -> (RestorePhase, RestoreReason) {
        let request = self.restore.spec.snapshot.as_ref().unwrap();
        let plan = plan_restore(&self.restore, request, &self.observation, build_timestamp(self.second));
        let (phase, condition) = (plan.status.phase, &plan.status.conditions[0]);
        assert_eq!(condition.status == "True", phase == Completed);
        let reason = RestoreReason::from_condition(condition).unwrap();
        (self.restore.status, self.job_arguments) = (Some(plan.status), plan.archive_job_arguments);
        (phase, reason)
    }

    fn status(&self) -> &RestoreStatus {
        self.restore.status.as_ref().unwrap()
    }

    fn message(&self) -> &str {
        &self.status().conditions[0].message
    }
}

fn build_status_patch(mut job: Value) -> Value {
    json_patch::merge(&mut job, &json!({"name": "web", "workers": 1, "workersWithJemalloc": 0}));
    json!({"status": {"jobs": [job]}})
}

fn build_running_view(restored_uri: &str, restored_second: i64) -> JobView {
    JobView {
        restored_checkpoints: vec![(restored_uri.into(), build_timestamp(restored_second))],
        idle_workers: Some(BTreeSet::new()),
        ..JobView::default()
    }
}

#[test]
fn archive_job_is_created_only_while_none_exists() {
    let mut fixture = RestoreFixture::new(json!({"name": "nightly"}), json!({}));
    assert_eq!(fixture.reconcile(), (Verifying, RestoreReason::Verifying));
    assert_eq!(fixture.job_arguments.take().unwrap(), ["restore", "s3://backups/shop/web", "--name=nightly"]);
    for outcome in [JobOutcome::Running(None), JobOutcome::ReportLost] {
        fixture.observation.outcome = Some(outcome);
        assert_eq!(
            (fixture.reconcile(), fixture.job_arguments.take()),
            ((Verifying, RestoreReason::Verifying), None)
        );
    }
}

#[test]
fn archive_job_is_deleted_only_after_its_report_is_recorded_or_lost() {
    let mut fixture = RestoreFixture::new(json!({}), json!({}));
    let unverified = fixture.restore.clone();
    fixture.verify_snapshot("Flink", true);
    let outcome = fixture.observation.outcome.as_ref();
    assert!(!is_archive_job_obsolete(&unverified, outcome));
    assert!(is_archive_job_obsolete(&fixture.restore, outcome));
    assert!(is_archive_job_obsolete(&unverified, Some(&JobOutcome::ReportLost)));
}

#[test]
fn missing_profile_does_not_fail_the_restore() {
    let fixtures =
        [(RestoreFixture::new(json!({}), json!({})), Verifying), (RestoreFixture::new_verified(), Warming)];
    for (mut fixture, expected_phase) in fixtures {
        fixture.observation.profile = None;
        assert_eq!(fixture.reconcile(), (expected_phase, RestoreReason::ProfileNotFound));
    }
}

#[test]
fn later_restore_of_a_job_is_queued_without_an_archive_job() {
    let mut fixture = RestoreFixture::new(json!({}), json!({}));
    fixture.observation.blocking_restore = Some("earlier-restore".into());
    assert_eq!(fixture.reconcile(), (Verifying, RestoreReason::Queued));
    assert!(fixture.job_arguments.is_none() && fixture.message().contains("earlier-restore"));
}

#[test]
fn failed_attempt_is_reported_and_a_failed_job_fails_the_restore() {
    let mut fixture = RestoreFixture::new(json!({}), json!({}));
    fixture.observation.outcome = Some(JobOutcome::Running(Some("503".into())));
    assert_eq!((fixture.reconcile(), fixture.message()), ((Verifying, RestoreReason::StoreFailing), "503"));
    fixture.observation.outcome = Some(JobOutcome::Failed("no manifest".into()));
    assert_eq!(
        (fixture.reconcile(), fixture.message()),
        ((Failed, RestoreReason::NotRestorable), "no manifest")
    );
}

#[test]
fn invalid_location_fails_the_restore_without_an_archive_job() {
    let mut spark = build_status_patch(json!({"checkpointFolders": ["s3://state/orders/live/query"]}));
    spark["spec"] = json!({"engine": "Spark"});
    let without_snapshots = json!({"spec": {"snapshots": null}});
    for (destination, profile_patch, expected_message) in [
        (None, &without_snapshots, "archive is required"),
        (Some(SPARK_DESTINATION), &json!({}), "is for Spark"),
        (None, &spark, "is required for Spark"),
        (Some("s3://state/other"), &spark, "must be below"),
        (Some("s3://state/orders/live"), &spark, "overlaps"),
        (Some("s3://state/orders/live/query/nested"), &spark, "overlaps"),
    ] {
        let mut fixture =
            RestoreFixture::new(json!({"checkpointLocation": destination}), profile_patch.clone());
        assert_eq!(fixture.reconcile(), (Failed, RestoreReason::Invalid), "{destination:?}");
        assert!(fixture.message().contains(expected_message), "{}", fixture.message());
        assert_eq!(fixture.job_arguments, None);
    }
}

#[test]
fn verified_snapshot_is_recorded_with_its_node_count() {
    for (requested_nodes, has_rocksdb_files, expected_nodes) in
        [(None, true, 3), (Some(5), true, 5), (Some(5), false, 0)]
    {
        let mut fixture = RestoreFixture::new(json!({"nodes": requested_nodes}), json!({}));
        assert_eq!(fixture.verify_snapshot("Flink", has_rocksdb_files), (Warming, RestoreReason::Verified));
        let snapshot = fixture.restore.selected_snapshot().unwrap();
        assert_eq!((snapshot.id.as_str(), snapshot.nodes), ("nightly-1", expected_nodes));
        assert_eq!(snapshot.directories, [SAVEPOINT]);
    }
}

#[test]
fn restore_waits_for_a_node_only_if_one_is_usable_and_there_are_files_to_prefetch() {
    for (is_usable, has_rocksdb_files, expected) in [
        (true, true, (Warming, RestoreReason::NoNode)),
        (false, true, (Ready, RestoreReason::AwaitingJob)),
        (true, false, (Ready, RestoreReason::AwaitingJob)),
    ] {
        let node = json!({"name": "n1", "usable": is_usable, "localDisk": true});
        let mut fixture = RestoreFixture::new(json!({}), json!({"status": {"nodes": [node]}}));
        fixture.verify_snapshot("Flink", has_rocksdb_files);
        assert_eq!(fixture.reconcile(), expected);
    }
}

#[test]
fn restore_is_warming_until_the_follower_has_cached_this_snapshot() {
    let mut fixture = RestoreFixture::new_verified();
    assert_eq!(
        (fixture.reconcile(), fixture.message()),
        ((Warming, RestoreReason::Prefetching), "n1 is 0% warm")
    );
    fixture.set_follower("s3://backups/other", 100, None);
    assert_eq!(
        (fixture.reconcile(), fixture.message()),
        ((Warming, RestoreReason::Prefetching), "n1 is 0% warm")
    );
    fixture.set_follower(SAVEPOINT, 40, None);
    assert_eq!(
        (fixture.reconcile(), fixture.message()),
        ((Warming, RestoreReason::Prefetching), "n1 is 40% warm")
    );
    fixture.set_follower(SAVEPOINT, 40, Some("403"));
    assert_eq!(
        (fixture.reconcile(), fixture.message()),
        ((Warming, RestoreReason::PrefetchFailing), "on n1: 403")
    );
    fixture.set_follower(SAVEPOINT, 100, None);
    assert_eq!(fixture.reconcile(), (Ready, RestoreReason::AwaitingJob));
}

#[test]
fn ready_restore_stays_ready_while_its_followers_restart() {
    let mut fixture = RestoreFixture::new_verified();
    fixture.set_follower(SAVEPOINT, 100, None);
    fixture.reconcile();
    fixture.observation.reports.clear();
    assert_eq!(fixture.reconcile(), (Ready, RestoreReason::AwaitingJob));
}

#[test]
fn flink_restore_completes_when_the_running_job_has_restored_the_savepoint_since_the_request() {
    let mut fixture = RestoreFixture::new_verified();
    for view in [
        build_running_view(SAVEPOINT, REQUESTED_SECOND - 1),
        build_running_view("s3://state/orders/1a/chk-7", REQUESTED_SECOND),
        JobView { idle_workers: None, ..build_running_view(SAVEPOINT, REQUESTED_SECOND) },
    ] {
        fixture.observation.view = Some(view);
        assert_eq!(fixture.reconcile().0, Warming);
    }
    fixture.observation.view = Some(build_running_view(SAVEPOINT, REQUESTED_SECOND));
    assert_eq!(fixture.reconcile(), (Completed, RestoreReason::Restored));
    assert_eq!(fixture.status().timeline.restored, Some(to_stored_time(build_timestamp(fixture.second))));
}

#[test]
fn spark_restore_completes_when_a_query_runs_in_the_new_checkpoint_location() {
    let mut fixture = RestoreFixture::new(
        json!({"checkpointLocation": SPARK_DESTINATION}),
        json!({"spec": {"engine": "Spark"}}),
    );
    fixture.verify_snapshot("Spark", true);
    for (directory, expected_phase) in [("s3://state/orders/old", Ready), (SPARK_DESTINATION, Completed)] {
        let (query_directories, idle_workers) = (vec![directory.to_owned()], Some(BTreeSet::new()));
        fixture.observation.view = Some(JobView { query_directories, idle_workers, ..JobView::default() });
        assert_eq!(fixture.reconcile().0, expected_phase);
    }
}

#[test]
fn completed_restore_counts_only_the_files_since_the_request() {
    let build_period = |second, linked_bytes, missed_bytes| ActivityPeriod {
        last_file_at_ms: build_timestamp(second).as_millisecond(),
        linked_bytes,
        awaited_bytes: 0,
        missed_bytes,
    };
    let periods =
        vec![build_period(REQUESTED_SECOND - 1, 0, 900), build_period(REQUESTED_SECOND + 5, 75, 25)];
    let hooks = [("a".to_owned(), HookStatus { periods, ..HookStatus::default() })].into();
    let mut fixture = RestoreFixture::new_verified();
    fixture.set_report(JobReport { hooks, ..JobReport::default() });
    fixture.observation.workers = vec![build_worker("a", "n1")];
    fixture.observation.view = Some(build_running_view(SAVEPOINT, REQUESTED_SECOND));
    fixture.reconcile();
    assert_eq!(fixture.status().files.as_ref().unwrap().percent_from_cache, 75);
}

#[test]
fn restore_times_out_after_24_hours() {
    let mut fixture = RestoreFixture::new_verified();
    fixture.second = REQUESTED_SECOND + 24 * 3600;
    assert_eq!(fixture.reconcile().0, Warming);
    fixture.second += 1;
    assert_eq!(fixture.reconcile(), (Failed, RestoreReason::TimedOut));
}

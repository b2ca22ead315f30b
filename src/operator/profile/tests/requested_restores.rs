//! Tests for the followers that prefetch the snapshot of a requested restore.

use super::*;
use crate::api::SelectedSnapshot;

const SNAPSHOT_DIRECTORY: &str = "s3://state/orders/restored/1";

fn request_restore(cluster: &mut ClusterFixture, node_count: i32) {
    let snapshot = SelectedSnapshot {
        id: "nightly-1".into(),
        taken_at: to_stored_time(build_timestamp(0)),
        size: "1Gi".into(),
        directories: vec![SNAPSHOT_DIRECTORY.into()],
        nodes: node_count,
        manifest_change: String::new(),
    };
    let status = Some(RestoreStatus { snapshot: Some(snapshot), ..RestoreStatus::default() });
    cluster.observed.restore_requests =
        vec![Arc::new(StateRestore { status, ..build_restore("r", "a", Cause::Evicted, 0) })];
}

fn stop_job(cluster: &mut ClusterFixture) {
    (cluster.observed.pods, cluster.observed.jobs, cluster.observed.views) = Default::default();
}

#[test]
fn restore_of_a_job_without_pods_is_prefetched_unthrottled_on_the_nodes_with_most_free_space() {
    let mut cluster = ClusterFixture::new(Vec::new());
    stop_job(&mut cluster);
    request_restore(&mut cluster, 2);
    assert_eq!(cluster.reconcile(0), ["n3", "n4"]);
    assert!(follower_job::has_restore_directories(
        &cluster.observed.followers[0],
        &[SNAPSHOT_DIRECTORY.into()]
    ));
    let commands = cluster.compute_plan(5).commands.into_iter();
    let unthrottle_commands = commands.filter(|message| message.command == AgentCommand::Unthrottle);
    assert_eq!(unthrottle_commands.map(|message| message.node).collect::<Vec<_>>(), ["n3", "n4"]);
}

#[test]
fn follower_of_a_restore_is_not_replaced_when_the_job_stops() {
    let patch = with_volume(json!({"spec": {"serviceAccountName": "flink"}}));
    let mut cluster = ClusterFixture::new(vec![build_worker_with("a", "n1", patch)]);
    request_restore(&mut cluster, 1);
    assert_eq!(cluster.reconcile(0), ["n1", "n3"]);
    stop_job(&mut cluster);
    let plan = cluster.compute_plan(5);
    assert_eq!((list_new_followers(&plan).len(), plan.jobs_to_delete.len()), (0, 0));
}

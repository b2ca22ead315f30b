//! Tests for partition replicas on a job's own nodes.

use super::*;

/// Returns a cluster with Spark executors 1 and 2, on n1 and n2, that own one partition each.
pub fn build_spark_cluster() -> ClusterFixture {
    let build_pod = |name, node, role| {
        let labels = json!({"spark-app-name": "web", "spark-role": role});
        let container = json!({"name": "spark"});
        build_worker_with(
            name,
            node,
            with_volume(json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}})),
        )
    };
    let mut cluster = ClusterFixture::new(Vec::new());
    cluster.profile.spec.engine = EngineKind::Spark;
    cluster.observed.pods = vec![
        build_pod("driver", "n0", "driver"),
        build_pod("1", "n1", "executor"),
        build_pod("2", "n2", "executor"),
    ];
    cluster.observed.jobs = JobPods::group_by_job(&cluster.profile, &cluster.observed.pods);
    let build_partition =
        |id: &str| Partition { directory: format!("{CHECKPOINT_DIRECTORY}/state/0/{id}"), owner: id.into() };
    cluster.view_mut().partitions = Some(Partitions {
        operators: vec![vec![build_partition("1"), build_partition("2")]],
        worker_ids: ["1", "2"].map(|id| (id.into(), id.into())).into(),
        is_stable: true,
        ..Partitions::default()
    });
    cluster
}

#[test]
fn executor_nodes_replicate_each_other_and_the_driver_gets_routes() {
    let mut cluster = build_spark_cluster();
    assert_eq!(cluster.reconcile(0), ["n1", "n2"]);
    assert_eq!(
        follower_job::get_assignment(&cluster.observed.followers[0]),
        Some([format!("{CHECKPOINT_DIRECTORY}/state/0/2")].into())
    );
    let plan = cluster.compute_plan(5);
    assert_eq!(count_follower_writes(&plan), [0; 3]);
    assert_eq!(plan.routes["web"][1].workers, ["2", "1"]);

    cluster.profile.spec.recovery.standby_nodes = 2;
    assert_eq!(cluster.reconcile(10), ["n1", "n2", "n3"]);
    assert_eq!(cluster.status().jobs[0].replica_count, 2);
}

#[test]
fn no_follower_is_restarted_while_a_lost_partition_waits() {
    let mut cluster = build_spark_cluster();
    cluster.reconcile(0);
    cluster.observed.jobs.get_mut("web").unwrap().workers.remove(0);
    cluster.view_mut().partitions.as_mut().unwrap().is_stable = false;
    let survivor_follower = cluster.observed.followers[1].clone();
    cluster.reconcile(5);
    assert!(cluster.observed.followers.contains(&survivor_follower));
}

#[test]
fn no_follower_is_restarted_during_a_restore_while_the_driver_is_slow() {
    let mut cluster = build_spark_cluster();
    cluster.reconcile(0);
    let worker = cluster.observed.jobs.get_mut("web").unwrap().workers.remove(0);
    cluster.observed.recoveries.push(build_restore("r", "a", Cause::Evicted, 0).into());
    cluster.view_mut().partitions = None;
    cluster.reconcile(5);
    // The replacement starts on the node of the follower that attracted it.
    cluster.observed.jobs.get_mut("web").unwrap().workers.insert(0, worker);
    let plan = cluster.compute_plan(10);
    assert_eq!((list_new_followers(&plan).len(), plan.jobs_to_delete.len()), (0, 0));
}

#[test]
fn restarted_driver_gets_routes_to_the_replica_nodes() {
    let mut cluster = build_spark_cluster();
    cluster.reconcile(0);
    cluster.view_mut().partitions.as_mut().unwrap().operators.clear();
    let routes = &cluster.compute_plan(5).routes["web"];
    assert_eq!([&routes[0].workers[..], &routes[1].workers[..]], [["2"], ["1"]]);
}

#[test]
fn job_with_state_on_the_heap_has_no_followers_and_reports_the_reason() {
    let mut cluster = build_spark_cluster();
    cluster.reconcile(0);
    *cluster.view_mut() = JobView { is_state_on_heap: Some(true), ..JobView::default() };
    assert_eq!(cluster.reconcile(5), [""; 0]);
    assert_eq!(cluster.get_reason("Warm"), "StateOnHeap");
}

#[test]
fn follower_without_readable_arguments_is_replaced_only_once_partitions_are_known() {
    let mut cluster = build_spark_cluster();
    cluster.reconcile(0);
    for follower in &mut cluster.observed.followers {
        let follower = Arc::make_mut(follower);
        follower.annotations_mut().remove("statestore.dev/follower-arguments").unwrap();
        follower.metadata.name = Some(format!("old-{}", follower.name_any()));
    }
    let count_changes = |plan: ProfilePlan| (list_new_followers(&plan).len(), plan.jobs_to_delete.len());
    assert_eq!(count_changes(cluster.compute_plan(5)), (2, 2));
    cluster.view_mut().partitions = None;
    assert_eq!(count_changes(cluster.compute_plan(5)), (0, 0));
}

//! Tests for nodes that are new, unreachable or lost.

use super::*;

#[test]
fn worker_that_waited_for_a_new_node_is_kept_while_the_agent_starts() {
    let status = json!({"status": {"containerStatuses": null, "startTime": build_timestamp(600)}});
    let mut cluster = ClusterFixture::new(vec![build_worker_with("waited", "n1", with_volume(status))]);
    cluster.observed.reports.remove("n1");
    assert_eq!(
        [605, 715, 725].map(|second| cluster.compute_plan(second).mount_blocked_workers.len()),
        [0, 0, 1]
    );

    let ready = json!([{"type": "Ready", "status": "True", "lastTransitionTime": build_timestamp(600)}]);
    let node =
        json!({"metadata": {"creationTimestamp": build_timestamp(400)}, "status": {"conditions": ready}});
    (cluster.observed.nodes, cluster.observed.has_agent_grace_period_elapsed) =
        (vec![build_node_with("n1", node)], true);
    assert_eq!(
        [605, 725].map(|second| cluster.observed.is_missing_agents(false, build_timestamp(second))),
        [false, true]
    );
}

#[test]
fn silent_node_is_avoided_immediately_and_loses_its_standby_later() {
    let mut cluster = ClusterFixture::new(build_two_workers());
    cluster.reconcile(0);
    cluster.observed.unreachable_nodes.insert("n3".into(), Unreachability::Recent);
    assert_eq!(cluster.reconcile(3), ["n3"]);
    let avoided = cluster.status().nodes.iter().filter(|node| node.is_avoided());
    assert_eq!(avoided.map(|node| &node.name).collect::<Vec<_>>(), ["n3"]);
    assert!(cluster.compute_plan(3).nodes_to_label.is_empty());
    cluster.observed.has_karpenter = Some(true);
    assert_eq!(cluster.compute_plan(3).nodes_to_label, ["n3"]);

    cluster.observed.unreachable_nodes.insert("n3".into(), Unreachability::Prolonged);
    assert_eq!(cluster.reconcile(10), ["n4"]);
}

#[test]
fn only_a_worker_that_no_kubelet_acknowledged_is_force_deleted() {
    let pending = json!({"phase": "Pending", "containerStatuses": null});
    let mut cluster = ClusterFixture::new(vec![
        build_worker("running", "n3"),
        build_worker_with(
            "acknowledged",
            "n3",
            json!({"status": {"containerStatuses": null, "startTime": build_timestamp(0)}}),
        ),
        build_worker_with("elsewhere", "n1", json!({"status": pending})),
        build_worker_with("stranded", "n3", json!({"status": pending})),
        build_worker_with(
            "terminating",
            "n3",
            json!({"metadata": {"deletionTimestamp": build_timestamp(1)}, "status": pending}),
        ),
    ]);
    let list_names =
        |plan: ProfilePlan| plan.stranded_workers.iter().map(|pod| pod.name_any()).collect::<Vec<_>>();
    cluster.reconcile(0);
    cluster.observed.unreachable_nodes.insert("n3".into(), Unreachability::Recent);
    assert!(list_names(cluster.compute_plan(5)).is_empty(), "the stored status does not name n3 yet");
    cluster.reconcile(5);
    assert_eq!(list_names(cluster.compute_plan(10)), ["stranded", "terminating"]);

    cluster.observed.unreachable_nodes.clear();
    assert!(list_names(cluster.compute_plan(10)).is_empty());
    cluster.observed.signals.insert("n3".into(), build_signal(Severity::Gone, 50));
    assert_eq!(list_names(cluster.compute_plan(50)), ["stranded", "terminating"]);
}

#[test]
fn only_an_unstarted_worker_that_could_mount_elsewhere_is_deleted() {
    let unstarted = build_worker_with(
        "stuck",
        "n1",
        with_volume(json!({"status": {"containerStatuses": null, "startTime": build_timestamp(0)}})),
    );
    let mut cluster =
        ClusterFixture::new(vec![unstarted, build_worker_with("running", "n1", with_volume(json!({})))]);
    assert!(cluster.compute_plan(600).mount_blocked_workers.is_empty());

    cluster.observed.reports.remove("n1");
    assert!(cluster.compute_plan(60).mount_blocked_workers.is_empty());
    assert_eq!(
        cluster.compute_plan(600).mount_blocked_workers.iter().map(|pod| pod.name_any()).collect::<Vec<_>>(),
        ["stuck"]
    );

    cluster.observed.reports.clear();
    assert!(cluster.compute_plan(600).mount_blocked_workers.is_empty());
}

#[test]
fn blocked_worker_is_replaced_by_an_unmutated_one_if_no_node_has_an_agent() {
    let unstarted = build_worker_with(
        "stuck",
        "n1",
        with_volume(json!({"status": {"containerStatuses": null, "startTime": build_timestamp(0)}})),
    );
    let mut cluster = ClusterFixture::new(vec![unstarted]);
    cluster.observed.nodes =
        vec![build_node_with("n1", json!({"metadata": {"creationTimestamp": build_timestamp(0)}}))];
    (cluster.observed.reports, cluster.observed.has_agent_grace_period_elapsed) = (NodeReports::new(), true);
    let admit_worker = |cluster: &ClusterFixture| {
        crate::mutation::mutate_pod_unconstrained(
            &cluster.profile,
            &json!(*build_worker("next", "n1")),
            None,
            &Default::default(),
        )
    };

    cluster.reconcile(60);
    assert!(admit_worker(&cluster).is_ok(), "a new node's agent may still be starting");
    cluster.reconcile(600);
    assert_eq!(
        (cluster.get_reason("Ready"), cluster.compute_plan(605).mount_blocked_workers.len()),
        ("NoAgent", 1)
    );
    assert!(matches!(admit_worker(&cluster), Err(crate::mutation::MutationError::NoAgent)));

    cluster.profile.spec.volume.local_disk = LocalDisk::Required;
    assert!(admit_worker(&cluster).is_ok() && cluster.compute_plan(605).mount_blocked_workers.is_empty());
}

#[test]
fn node_pool_without_agents_is_reported_despite_agents_on_other_nodes() {
    let mut cluster = ClusterFixture::new(vec![build_worker_with(
        "a",
        "n1",
        json!({"spec": {"nodeSelector": {"pool": "flink"}}}),
    )]);
    cluster.observed.nodes[0] = build_node_with(
        "n1",
        json!({"metadata": {"creationTimestamp": build_timestamp(0), "labels": {"pool": "flink"}}}),
    );
    cluster.observed.has_agent_grace_period_elapsed = true;
    let report = cluster.observed.reports.remove("n1").unwrap();
    cluster.reconcile(600);
    assert_eq!(cluster.get_reason("Ready"), "NoAgent");
    cluster.set_workers(Vec::new());
    cluster.reconcile(605);
    assert_eq!(cluster.get_reason("Ready"), "NoAgent");
    cluster.observed.reports.insert("n1".into(), report);
    cluster.reconcile(610);
    assert_eq!(cluster.get_reason("Ready"), "InForce");
}

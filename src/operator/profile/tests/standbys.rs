//! Tests for standby nodes of a job without takeover, and for spare workers.

use super::*;

#[test]
fn restored_savepoint_reaches_the_follower_and_stays_in_use_after_a_failover() {
    let savepoint = "s3://backups/shop/web/snapshots/nightly-1/savepoint-1f";
    let mut cluster = ClusterFixture::new(vec![build_worker("a", "n1")]);
    for (second, restored) in [(0, savepoint.to_owned()), (5, format!("{CHECKPOINT_DIRECTORY}/chk-9"))] {
        cluster.view_mut().restored_checkpoints = vec![(restored, build_timestamp(second))];
        cluster.view_mut().idle_workers = Some(BTreeSet::new());
        assert_eq!(cluster.reconcile(second).len(), 1);
        assert_eq!(cluster.status().jobs[0].started_from, ["nightly-1"]);
        let follower = json!(cluster.observed.followers[0].spec).to_string();
        assert!(follower.contains(&format!("--claimed-savepoint={savepoint}")), "{follower}");
    }
}

#[test]
fn standby_moves_off_a_cordoned_node() {
    let mut cluster = ClusterFixture::new(build_two_workers());
    cluster.reconcile(0);
    cluster.observed.nodes[2] = build_node_with("n3", json!({"spec": {"unschedulable": true}}));
    assert_eq!(cluster.reconcile(1), ["n4"]);
}

#[test]
fn node_with_an_advisory_is_selected_last_and_a_terminating_node_never() {
    let mut cluster = ClusterFixture::new(vec![build_worker("a", "n1")]);
    cluster.observed.nodes.remove(1);
    let mut reconcile_with_signal = |node: &str, severity| {
        cluster.observed.signals.insert(node.into(), build_signal(severity, 0));
        cluster.reconcile(0)
    };
    assert_eq!(reconcile_with_signal("n3", Severity::Advisory), ["n4"]);
    assert_eq!(reconcile_with_signal("n4", Severity::Imminent), ["n3"]);
    assert_eq!(reconcile_with_signal("n3", Severity::Gone), [""; 0]);
}

#[test]
fn job_without_standbys_gets_one_while_a_signal_predicts_a_loss() {
    let mut cluster = ClusterFixture::new(build_two_workers());
    cluster.profile.spec.recovery.standby_nodes = 0;
    assert_eq!(cluster.reconcile(0), [""; 0]);
    let status =
        Some(RestoreStatus { signal: Some(build_signal(Severity::Advisory, 1)), ..RestoreStatus::default() });
    cluster.observed.recoveries =
        vec![Arc::new(StateRestore { status, ..build_restore("r", "a", Cause::NodeCordoned, 1) })];
    assert_eq!(cluster.reconcile(2), ["n3"]);
}

#[test]
fn standby_needs_capacity_for_one_worker_and_prefers_capacity_for_all() {
    let one_cpu_patch = json!({"spec": {"containers": [{"name": "flink", "args": ["taskmanager"], "resources": {"requests": {"cpu": "1"}}}]}});
    let select_standby = |cores: [&str; 3]| {
        let mut cluster = ClusterFixture::new(
            ["a", "b"].map(|name| build_worker_with(name, "n1", one_cpu_patch.clone())).into(),
        );
        let build_node =
            |(name, cpu)| build_node_with(name, json!({"status": {"allocatable": {"cpu": cpu}}}));
        cluster.observed.nodes = ["n2", "n3", "n4"].into_iter().zip(cores).map(build_node).collect();
        cluster.reconcile(0).concat()
    };
    assert_eq!([["2", "1", "0"], ["0", "0", "1"], ["0"; 3]].map(select_standby), ["n2", "n4", ""]);
}

#[test]
fn follower_receives_revisions_only_while_the_coordinator_responds() {
    let mut cluster = ClusterFixture::new(build_two_workers());
    let get_announcements = |cluster: &ClusterFixture| -> Vec<Value> {
        let commands = cluster.compute_plan(5).commands.into_iter();
        commands
            .filter_map(|message| match message.command {
                AgentCommand::Announce(announcement) => Some(json!(announcement)),
                _ => None,
            })
            .collect()
    };
    cluster.view_mut().revisions.insert(CHECKPOINT_DIRECTORY.into(), "7".into());
    cluster.reconcile(0);
    assert_eq!(
        get_announcements(&cluster),
        [json!({"followerCount": 1, "revisions": {CHECKPOINT_DIRECTORY: "7"}})]
    );
    cluster.observed.views.insert("web".into(), Err("timeout".into()));
    assert_eq!(get_announcements(&cluster), [json!({"followerCount": 1, "revisions": {}})]);
}

fn build_cluster_with_spare(node: &str, created: i64) -> ClusterFixture {
    let spare = build_worker_with(
        "spare",
        node,
        json!({"metadata": {"creationTimestamp": build_timestamp(created)}}),
    );
    let mut cluster = ClusterFixture::new([build_two_workers(), vec![spare]].concat());
    cluster.profile.spec.recovery.spare_workers = Some(1);
    cluster.view_mut().idle_workers = Some(["spare".into()].into());
    cluster
}

#[test]
fn standby_is_on_the_node_of_the_spare_unless_that_node_is_terminating() {
    let mut cluster = build_cluster_with_spare("n4", 0);
    assert_eq!(cluster.reconcile(0), ["n4"]);
    cluster.report_followers(&[]);
    assert!(cluster.compute_plan(60).misplaced_spares.is_empty());
    cluster.observed.signals.insert("n4".into(), build_signal(Severity::Imminent, 60));
    assert_eq!(
        (cluster.reconcile(60), cluster.compute_plan(60).misplaced_spares.len()),
        (vec!["n3".into()], 1)
    );
}

#[test]
fn spare_on_a_worker_node_is_replaced_once_and_not_during_a_recovery() {
    let count_misplaced = |created, recoveries: Vec<_>| {
        let mut cluster = build_cluster_with_spare("n1", created);
        assert_eq!(cluster.reconcile(10), ["n3"]);
        cluster.report_followers(&[]);
        cluster.observed.recoveries = recoveries;
        cluster.compute_plan(60).misplaced_spares.len()
    };
    assert_eq!(count_misplaced(0, Vec::new()), 1);
    assert_eq!(count_misplaced(20, Vec::new()), 0);
    assert_eq!(count_misplaced(0, vec![Arc::new(build_restore("r", "b", Cause::Evicted, 59))]), 0);
}

#[test]
fn recovery_keeps_the_standby_and_adds_a_follower_on_the_replacement_node() {
    let mut cluster = ClusterFixture::new(build_two_workers());
    cluster.reconcile(0);
    let mut restore = build_restore("r", "a", Cause::Evicted, 1);
    let replacements = vec![Replacement { name: "c".into(), uid: "c".into(), node: Some("n4".into()) }];
    restore.status =
        Some(RestoreStatus { phase: RestorePhase::Restoring, replacements, ..RestoreStatus::default() });
    cluster.observed.recoveries = vec![Arc::new(restore)];
    cluster.set_workers(vec![build_worker("b", "n2"), build_worker_with("c", "n4", with_volume(json!({})))]);
    assert_eq!(cluster.reconcile(2), ["n3", "n4"]);

    cluster.observed.recoveries.clear();
    cluster.schedule_partitions();
    cluster.reconcile(3);
    assert_eq!(cluster.format_assignments(), "n3:0,1 n4:");
}

#[test]
fn standby_is_kept_while_the_coordinator_is_unreachable_or_the_job_is_briefly_absent() {
    let mut cluster = ClusterFixture::new(build_two_workers());
    cluster.reconcile(0);
    cluster.observed.views.insert("web".into(), Err("connection refused".into()));
    assert_eq!(cluster.reconcile(200), ["n3"]);
    assert_eq!(cluster.get_reason("JobsConfigured"), "JobNeedsChange");

    (cluster.observed.pods, cluster.observed.jobs, cluster.observed.views) = Default::default();
    assert_eq!(cluster.reconcile(300), ["n3"]);
    assert_eq!(cluster.reconcile(400), ["n3"]);
    assert_eq!(cluster.reconcile(430), [""; 0]);
    assert_eq!(cluster.status().jobs, []);
}

#[test]
fn checkpoints_outside_the_profiles_location_are_not_followed() {
    let mut cluster = ClusterFixture::new(build_two_workers());
    cluster.set_checkpoint_directory("s3://key:hunter2@state/payroll/1f");
    assert_eq!(cluster.reconcile(0), [""; 0]);
    let error = &cluster.status().jobs[0].errors[0];
    assert!(error.contains("checkpoints.location") && !error.contains("hunter2"), "{error}");
}

#[test]
fn follower_copies_the_worker_identity_and_escapes_variable_references() {
    let spec = json!({"spec": {
        "serviceAccountName": "flink", "securityContext": {"runAsUser": 9999},
        "tolerations": [{"key": "spot", "operator": "Exists"}], "imagePullSecrets": [{"name": "pull"}],
    }});
    let mut cluster = ClusterFixture::new(vec![build_worker_with("a", "n1", spec.clone())]);
    cluster.set_checkpoint_directory("s3://state/orders/$(AWS_SECRET_ACCESS_KEY)");
    let pod = json!(list_new_followers(&cluster.compute_plan(0))[0].spec)["template"]["spec"].take();
    for field in ["serviceAccountName", "tolerations", "imagePullSecrets"] {
        assert_eq!(pod[field], spec["spec"][field]);
    }
    assert_eq!(pod["securityContext"]["runAsUser"], 9999);
    let directory = pod["containers"][0]["args"].as_array().unwrap().last().unwrap();
    assert_eq!(directory, "s3://state/orders/$$(AWS_SECRET_ACCESS_KEY)");
}

#[test]
fn job_with_full_checkpoints_has_no_follower_until_they_are_incremental() {
    let mut cluster = ClusterFixture::new(vec![build_worker("a", "n1")]);
    for (second, full_checkpoints, expected_count) in [(0, Some(true), 0), (5, None, 0), (10, Some(false), 1)]
    {
        cluster.view_mut().has_full_checkpoints = full_checkpoints;
        assert_eq!(cluster.reconcile(second).len(), expected_count, "{full_checkpoints:?}");
        assert_eq!(cluster.get_reason("Warm") == "FullCheckpoints", expected_count == 0);
    }
}

//! Tests for a Flink job whose surviving workers take over, and for its fallback to standby nodes.

use super::*;
use crate::{
    api::{
        ByteSize, JobStatus, TakeoverStatus,
        names::{NODE_ID_LABEL, compute_short_hash},
    },
    engine::{FreeSlot, RestartingJob, RouteKey},
    protocol::flink_job_manager::ReportedCheckpoint,
};

fn build_cached_worker(name: &str, node: &str) -> Arc<Pod> {
    build_worker_with(name, node, with_volume(json!({})))
}

fn format_directory(index: usize) -> String {
    format!("{CHECKPOINT_DIRECTORY}/slots/{index}")
}

/// Returns a cluster with the workers `a`, `b`, ... on `nodes`. Each has one partition and one reserve slot.
fn build_cluster(nodes: &[&str]) -> ClusterFixture {
    let workers = ["a", "b", "c", "d"].into_iter().zip(nodes);
    let mut cluster =
        ClusterFixture::new(workers.map(|(name, node)| build_cached_worker(name, node)).collect());
    cluster.add_reserve_slots();
    cluster
}

/// Returns a job on `n1` to `n3` that has lost `a` and `n1`. Partition 0 runs in a reserve slot of `b`.
fn build_cluster_after_takeover() -> ClusterFixture {
    let mut cluster = build_cluster(&["n1", "n2", "n3"]);
    cluster.reconcile_until_warm(0);
    cluster.observed.nodes.remove(0);
    cluster.remove_worker("a");
    cluster.partitions_mut().operators[0][0].owner = "b".into();
    cluster.slots_mut().displaced_partitions.insert(format_directory(0));
    cluster.reconcile_until_warm(10);
    cluster
}

/// Returns the job of `build_cluster_after_takeover`, whose replacement `new` on `n4` is registered and warm.
fn build_cluster_before_rebalance() -> ClusterFixture {
    let mut cluster = build_cluster_after_takeover();
    cluster.start_worker("new", "n4");
    cluster.register_replacement("new");
    cluster.reconcile_until_warm(20);
    cluster
}

impl ClusterFixture {
    fn partitions_mut(&mut self) -> &mut Partitions {
        self.view_mut().partitions.as_mut().unwrap()
    }

    fn slots_mut(&mut self) -> &mut Slots {
        self.partitions_mut().slots.as_mut().unwrap()
    }

    fn add_reserve_slots(&mut self) {
        let reserve_counts = self.partitions_mut().worker_ids.values().map(|id| (id.clone(), 1)).collect();
        *self.slots_mut() = Slots { reserve_counts, ..Slots::default() };
    }

    /// Adds a pod that has not registered with the coordinator.
    fn start_worker(&mut self, name: &str, node: &str) {
        let workers = self.observed.iter_live_workers().cloned();
        self.set_workers(workers.chain([build_cached_worker(name, node)]).collect());
    }

    /// Registers the pod `name` with one free regular slot and one reserve slot.
    fn register_replacement(&mut self, name: &str) {
        self.partitions_mut().worker_ids.insert(name.into(), name.into());
        self.slots_mut().reserve_counts.insert(name.into(), 1);
        let directory_prefix = format!("{CHECKPOINT_DIRECTORY}/");
        self.slots_mut().free_slots.push(FreeSlot { worker: name.into(), directory_prefix });
    }

    /// Deletes the pod `name`, and leaves the coordinator's view unchanged.
    fn remove_worker(&mut self, name: &str) {
        self.set_workers(
            self.observed.iter_live_workers().filter(|pod| pod.name_any() != name).cloned().collect(),
        );
    }

    fn restart_job(&mut self) {
        self.partitions_mut().operators[0].clear();
        self.partitions_mut().is_stable = false;
    }

    /// Reconciles until every follower has reported its final assignment as warm.
    fn reconcile_until_warm(&mut self, second: i64) {
        for _ in 0..4 {
            self.reconcile(second);
            self.report_followers(&[]);
        }
        assert_eq!(count_follower_writes(&self.compute_plan(second)), [0; 3], "the plan did not converge");
    }

    fn get_job_status(&self) -> &JobStatus {
        &self.status().jobs[0]
    }

    /// Returns the workers of each route, as in `a,b b,a`.
    fn format_routes(&self, second: i64) -> String {
        let routes = &self.compute_plan(second).routes["web"];
        routes.iter().map(|route| route.workers.join(",")).collect::<Vec<_>>().join(" ")
    }

    /// Returns the first worker in the route of partition 0.
    fn get_next_owner(&self, second: i64) -> String {
        self.compute_plan(second).routes["web"][0].workers[0].clone()
    }

    fn list_affinity_nodes(&self) -> Vec<&str> {
        let targets = self.observed.followers.iter().filter(|job| follower_job::is_affinity_target(job));
        targets.filter_map(|job| follower_job::get_node_name(job)).collect()
    }

    fn has_assigned_partition(&self, node: &str, index: usize) -> bool {
        self.observed.followers.iter().any(|job| {
            follower_job::get_node_name(job) == Some(node)
                && follower_job::get_assignment(job).unwrap().contains(&format_directory(index))
        })
    }
}

#[test]
fn replicas_are_on_the_nodes_of_the_job_and_steady_state_needs_no_write() {
    let mut cluster = build_cluster(&["n1", "n2", "n3"]);
    cluster.reconcile_until_warm(0);
    assert_eq!(cluster.format_assignments(), "n1:2 n2:0 n3:1");
    assert_eq!(cluster.format_routes(0), "a,b b,c c,a");
    assert_eq!((cluster.list_affinity_nodes(), cluster.get_reason("Warm")), (Vec::new(), "Warm"));
    let expected = TakeoverStatus { available: true, reason: None, reserve_slots_in_use: 0 };
    assert_eq!(cluster.get_job_status().takeover, Some(expected));

    let (status, plan) = (cluster.status().clone(), cluster.compute_plan(600));
    assert_eq!((count_follower_writes(&plan), plan.jobs_to_create.len()), ([0; 3], 0));
    cluster.reconcile(600);
    assert_eq!(*cluster.status(), status);
}

#[test]
fn changed_assignment_is_patched_and_resent_until_the_follower_reports_it() {
    let count_commands = |cluster: &ClusterFixture| {
        let commands = cluster.compute_plan(5).commands.into_iter();
        commands
            .filter(|message| matches!(&message.command, AgentCommand::AssignPartitions(names) if names.len() == 2))
            .count()
    };
    let mut cluster = build_cluster(&["n1", "n2", "n3"]);
    cluster.reconcile_until_warm(0);
    cluster.profile.spec.recovery.standby_nodes = 2;
    assert_eq!((count_follower_writes(&cluster.compute_plan(5)), count_commands(&cluster)), ([0, 3, 0], 3));
    cluster.reconcile(5);
    assert_eq!(cluster.format_assignments(), "n1:1,2 n2:0,2 n3:0,1");
    assert_eq!((count_follower_writes(&cluster.compute_plan(5)), count_commands(&cluster)), ([0; 3], 3));
    cluster.report_followers(&[]);
    assert_eq!(count_commands(&cluster), 0);
}

#[test]
fn job_without_takeover_reports_the_reason_and_gets_a_standby_node() {
    let mut disabled = build_cluster(&["n1", "n2"]);
    disabled.profile.spec.recovery.takeover = Some(false);
    let mut obstructed = build_cluster(&["n1", "n2"]);
    obstructed.slots_mut().takeover_obstacle = Some("no hook".into());
    for (mut cluster, reason, assignments) in [
        (disabled, "recovery.takeover is false, or recovery.standbyNodes is 0", "n1: n2: n3:0,1"),
        (obstructed, "no hook", "n1: n2: n3:0,1"),
        (build_cluster(&["n1", "n1"]), "all of the job's workers are on one node", "n1: n3:0,1"),
    ] {
        cluster.reconcile_until_warm(0);
        let expected =
            TakeoverStatus { available: false, reason: Some(reason.into()), reserve_slots_in_use: 0 };
        assert_eq!(cluster.get_job_status().takeover, Some(expected));
        assert_eq!(
            (&*cluster.format_assignments(), cluster.list_affinity_nodes()),
            (assignments, vec!["n3"])
        );
        assert_eq!(cluster.format_routes(0), "a b", "{reason}");
    }
}

#[test]
fn old_replicas_stay_until_the_standby_node_is_warm() {
    let mut cluster = build_cluster(&["n1", "n2"]);
    cluster.reconcile_until_warm(0);
    cluster.profile.spec.recovery.takeover = Some(false);
    for second in [5, 10] {
        cluster.reconcile(second);
        cluster.report_followers(&["n3"]);
        assert_eq!(cluster.format_assignments(), "n1:1 n2:0 n3:0,1");
    }
    cluster.reconcile_until_warm(15);
    assert_eq!(cluster.format_assignments(), "n1: n2: n3:0,1");
}

#[test]
fn node_of_a_starting_replacement_prefetches_the_displaced_partition() {
    let mut cluster = build_cluster_after_takeover();
    assert_eq!(cluster.get_job_status().takeover.as_ref().unwrap().reserve_slots_in_use, 1);
    assert!(!cluster.has_assigned_partition("n4", 0));
    cluster.start_worker("new", "n4");
    cluster.reconcile_until_warm(20);
    assert!(cluster.has_assigned_partition("n4", 0), "{}", cluster.format_assignments());
    assert!(!cluster.format_routes(20).contains("new"), "the worker has not registered");
}

#[test]
fn starting_replacement_prefetches_although_no_partition_is_in_a_regular_slot() {
    let mut cluster = build_cluster(&["n1"]);
    cluster.profile.spec.recovery.standby_nodes = 0;
    cluster.slots_mut().displaced_partitions.insert(format_directory(0));
    cluster.start_worker("new", "n4");
    cluster.reconcile(0);
    assert_eq!(cluster.format_assignments(), "n1: n4:0");
}

#[test]
fn rebalance_waits_until_the_replacement_is_warm_and_no_worker_is_starting() {
    let mut cluster = build_cluster_before_rebalance();
    cluster.report_followers(&["n4"]);
    assert_eq!(cluster.get_next_owner(30), "b");
    cluster.report_followers(&[]);
    assert_eq!(cluster.get_next_owner(30), "new");
    cluster.start_worker("late", "n3");
    assert_eq!([30, 130].map(|second| cluster.get_next_owner(second)), ["b", "new"]);
}

#[test]
fn rebalance_does_not_target_a_terminating_node() {
    let mut cluster = build_cluster_before_rebalance();
    cluster.observed.signals.insert("n4".into(), build_signal(Severity::Imminent, 30));
    assert_eq!(cluster.get_next_owner(30), "b");
}

#[test]
fn job_with_infrequent_checkpoints_rebalances_only_after_a_recent_one() {
    let mut cluster = build_cluster_before_rebalance();
    let plan_at_age = |cluster: &mut ClusterFixture, age_seconds| {
        cluster.slots_mut().infrequent_checkpoint = Some(ReportedCheckpoint { id: 7, age_seconds });
        (cluster.get_next_owner(30) == "new", cluster.compute_plan(30).outdated_checkpoints.remove("web"))
    };
    assert_eq!(
        [9, 10, 70, 71].map(|age_seconds| plan_at_age(&mut cluster, age_seconds)),
        [(false, None), (true, None), (true, None), (false, Some(7))]
    );

    // A partition stays warm while the follower downloads the files of a new checkpoint.
    let report = Arc::make_mut(cluster.observed.reports.get_mut("n4").unwrap());
    report.jobs[0].follower.as_mut().unwrap().cached_bytes = 50;
    assert_eq!(plan_at_age(&mut cluster, 30), (false, None));
    cluster.report_followers(&["n4"]);
    assert_eq!(plan_at_age(&mut cluster, 71), (false, None), "a cold target needs no checkpoint yet");
}

#[test]
fn no_replica_or_route_changes_while_the_job_restarts() {
    let mut cluster = build_cluster(&["n1", "n2", "n3"]);
    cluster.reconcile_until_warm(0);
    cluster.restart_job();
    cluster.profile.spec.recovery.standby_nodes = 2;
    let plan = cluster.compute_plan(5);
    assert_eq!((count_follower_writes(&plan), plan.routes.len()), ([0; 3], 0));
    assert!(plan.jobs[0].has_takeover() && plan.jobs[0].replica_count == 1);
}

#[test]
fn follower_that_fails_while_the_job_restarts_keeps_its_assignment() {
    let fail_followers = |cluster: &mut ClusterFixture| {
        let status = json!({"conditions": [{"type": "Failed", "status": "True"}]});
        for follower in &mut cluster.observed.followers {
            Arc::make_mut(follower).status = serde_json::from_value(status.clone()).unwrap();
        }
    };
    for (has_takeover, expected) in [(true, "n1:1 n2:0"), (false, "n1: n2: n3:0,1")] {
        let mut cluster = build_cluster(&["n1", "n2"]);
        cluster.profile.spec.recovery.takeover = Some(has_takeover);
        cluster.reconcile_until_warm(0);
        cluster.restart_job();
        // In the last round, each successor also fails before its predecessor is deleted.
        for failure_count in [1, 1, 2] {
            for _ in 0..failure_count {
                fail_followers(&mut cluster);
                cluster.reconcile(5);
            }
            cluster.reconcile_until_warm(5);
            assert_eq!(cluster.format_assignments(), expected);
            assert!(!cluster.observed.followers.iter().any(|follower| follower_job::is_finished(follower)));
        }
    }
}

#[test]
fn report_that_predates_the_loss_of_a_worker_keeps_takeover_and_routes() {
    let mut cluster = build_cluster(&["n1", "n2"]);
    cluster.reconcile_until_warm(0);
    cluster.remove_worker("a");
    assert!(cluster.compute_plan(5).routes.is_empty());
    cluster.reconcile(5);
    assert!(cluster.get_job_status().has_takeover());
    assert_eq!(cluster.format_assignments(), "n1:1 n2:0");
}

#[test]
fn follower_on_the_node_of_an_evicted_worker_is_not_replaced_during_the_takeover() {
    let mut cluster = build_cluster(&["n1", "n2", "n3"]);
    cluster.reconcile_until_warm(0);
    let list_names = |cluster: &ClusterFixture| -> BTreeSet<_> {
        cluster.observed.followers.iter().map(|follower| follower.name_any()).collect()
    };
    let expected_names = list_names(&cluster);

    cluster.remove_worker("a");
    cluster.reconcile(10);
    assert_eq!(list_names(&cluster), expected_names);
    cluster.partitions_mut().operators[0][0].owner = "b".into();
    cluster.slots_mut().displaced_partitions.insert(format_directory(0));
    cluster.reconcile(15);
    assert_eq!(list_names(&cluster), expected_names);
    cluster.start_worker("new", "n1");
    cluster.reconcile_until_warm(20);
    assert_eq!(list_names(&cluster), expected_names);
}

#[test]
fn node_of_a_lost_worker_does_not_attract_the_replacement_away_from_the_standby_node() {
    let mut cluster = build_cluster(&["n1", "n2"]);
    cluster.profile.spec.recovery.takeover = Some(false);
    cluster.reconcile_until_warm(0);
    cluster.remove_worker("a");
    cluster.restart_job();
    cluster.reconcile(5);
    assert_eq!(cluster.list_affinity_nodes(), ["n3"]);
}

#[test]
fn spare_worker_gets_the_replicas_and_its_follower_survives_a_job_restart() {
    let workers = [("a", "n1"), ("b", "n2"), ("spare", "n4")];
    let mut cluster = ClusterFixture::new(workers.map(|(name, node)| build_cached_worker(name, node)).into());
    cluster.add_reserve_slots();
    cluster.profile.spec.recovery.spare_workers = Some(1);
    cluster.view_mut().idle_workers = Some(["spare".into()].into());
    cluster.reconcile_until_warm(0);
    assert_eq!(cluster.format_assignments(), "n1: n2: n4:0,1");
    assert_eq!(cluster.format_routes(0), "a,spare b,spare");
    cluster.restart_job();
    assert_eq!(count_follower_writes(&cluster.compute_plan(5)), [0; 3]);
}

#[test]
fn restarting_job_of_a_session_keeps_its_replicas_and_routes() {
    let mut cluster = build_cluster(&["n1", "n2"]);
    let other_directory = "s3a://state/orders/2e";
    cluster.view_mut().checkpoint_directories.push(other_directory.into());
    let partition = Partition { directory: format!("{other_directory}/slots/7"), owner: "a".into() };
    cluster.partitions_mut().operators[0].push(partition.clone());
    for (directory, name) in [(format_directory(0), "1f/v_0"), (partition.directory.clone(), "2e/v_7")] {
        cluster
            .slots_mut()
            .route_keys
            .insert(directory, RouteKey { partition: name.into(), owner: "slot".into() });
    }
    cluster.reconcile_until_warm(0);
    let routes = cluster.compute_plan(0).routes.remove("web").unwrap();
    let table = cluster.partitions_mut().build_route_table(&routes, None);
    assert!(table.encode().body.ends_with("slot,a,b 1f/v_0\nslot,a,b 2e/v_7\n"), "{table:?}");

    cluster.partitions_mut().operators[0].pop();
    cluster.slots_mut().route_keys.remove(&partition.directory);
    let job = RestartingJob { directory_prefix: format!("{other_directory}/"), route_prefix: "2e".into() };
    cluster.slots_mut().restarting_jobs.push(job);
    cluster.reconcile(5);
    assert_eq!(cluster.format_assignments(), "n1:1 n2:0,7");
    let routes = cluster.compute_plan(5).routes.remove("web").unwrap();
    assert_eq!(cluster.partitions_mut().build_route_table(&routes, Some(&table)), table);

    cluster.slots_mut().restarting_jobs.clear();
    cluster.reconcile(10);
    assert_eq!(cluster.format_assignments(), "n1:1 n2:0", "the job has ended");
}

#[test]
fn replacement_prefers_the_standby_node_with_the_lost_partition_unless_survivors_take_over() {
    let list_preferred_nodes = |has_takeover| {
        let mut cluster = build_cluster(&["n1", "n2"]);
        cluster.profile.spec.recovery.takeover = Some(has_takeover);
        cluster.profile.spec.recovery.cache_size = Some(ByteSize(100));
        cluster
            .observed
            .reports
            .values_mut()
            .for_each(|report| Arc::make_mut(report).disk.capacity_bytes = 1000);
        cluster.slots_mut().state_bytes = 150;
        cluster.reconcile_until_warm(0);
        assert_eq!(cluster.get_job_status().standbys.len(), 2);
        assert!(cluster.get_job_status().preferred_nodes.is_empty());

        let mut restore = build_restore("r", "b", Cause::Evicted, 1);
        restore.spec.incident.workers[0].subtasks = vec![1];
        cluster.observed.recoveries.push(Arc::new(restore));
        cluster.remove_worker("b");
        cluster.restart_job();
        cluster.reconcile(5);
        let nodes = cluster.get_job_status().preferred_nodes.clone();
        assert!(nodes.iter().all(|node| cluster.has_assigned_partition(node, 1)));
        nodes
    };
    assert_eq!([false, true].map(list_preferred_nodes), [vec!["n4"], vec![]]);
}

#[test]
fn node_is_uncovered_while_the_survivors_have_too_few_reserve_slots() {
    let mut cluster = build_cluster(&["n1", "n1", "n2"]);
    cluster.reconcile_until_warm(0);
    assert_eq!(cluster.get_job_status().uncovered_nodes, ["n1"]);
    assert_eq!(cluster.get_reason("Warm"), "NoStandbyNode");
    cluster.slots_mut().reserve_counts.insert("c".into(), 2);
    cluster.reconcile(5);
    assert_eq!((cluster.get_job_status().uncovered_nodes.len(), cluster.get_reason("Warm")), (0, "Warm"));
}

#[test]
fn node_is_uncovered_if_the_replica_of_its_partition_does_not_fit() {
    let mut cluster = build_cluster(&["n1", "n2"]);
    cluster.reconcile_until_warm(0);
    let report = Arc::make_mut(cluster.observed.reports.get_mut("n2").unwrap());
    let follower = report.jobs[0].follower.as_mut().unwrap();
    follower.omitted_partitions = std::mem::take(&mut follower.warm_partitions);
    cluster.reconcile(5);
    assert_eq!(cluster.get_job_status().uncovered_nodes, ["n1"]);
}

#[test]
fn job_on_one_node_gets_a_placeholder_on_its_standby_node_or_for_a_new_node() {
    let list_placeholder_terms = |cluster: &ClusterFixture| -> Vec<Value> {
        let pointer = "/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution";
        let jobs = cluster
            .compute_plan(0)
            .jobs_to_create
            .into_iter()
            .filter(|job| follower_job::get_node_name(job).is_none());
        jobs.map(|job| json!(job.spec).pointer(pointer).unwrap()["nodeSelectorTerms"][0].clone()).collect()
    };
    let mut cluster = build_cluster(&["n1", "n1"]);
    let rule = json!({"key": "metadata.name", "operator": "In", "values": ["n3"]});
    assert_eq!(list_placeholder_terms(&cluster), [json!({"matchFields": [rule]})]);

    let node_id = compute_short_hash("n1");
    cluster.observed.nodes =
        vec![build_node_with("n1", json!({"metadata": {"labels": {NODE_ID_LABEL: node_id}}}))];
    let rule = json!({"key": NODE_ID_LABEL, "operator": "NotIn", "values": [node_id]});
    assert_eq!(list_placeholder_terms(&cluster), [json!({"matchExpressions": [rule]})]);
}

#[test]
fn no_follower_downloads_more_after_the_loss_of_the_coordinator() {
    for has_takeover in [true, false] {
        let mut cluster = build_cluster(&["n1", "n2"]);
        cluster.profile.spec.recovery.takeover = Some(has_takeover);
        cluster.view_mut().survives_coordinator_loss = Some(true);
        cluster.reconcile_until_warm(0);
        cluster.observed.jobs.get_mut("web").unwrap().coordinators.clear();
        cluster.observed.views.clear();
        let plan = cluster.compute_plan(5);
        assert_eq!(count_follower_writes(&plan), [0; 3]);
        assert!(plan.commands.iter().all(|message| matches!(message.command, AgentCommand::Announce(_))));
    }
}

//! Tests that run the plan and status stages together, on a simulated cluster.

mod follower_upgrades;
mod node_faults;
mod partitions;
mod requested_restores;
mod standbys;
mod takeover;

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    apply::ApplyOutcome,
    observation::ProfileObservation,
    plan::{ProfilePlan, plan_profile},
    status::build_status,
};
use crate::{
    api::{
        Cause, EngineKind, LocalDisk, ProfileStatus, Replacement, RestorePhase, RestoreStatus, Severity,
        StateRestore, StateStoreProfile, condition::to_stored_time, names::VERSION_ANNOTATION,
    },
    engine::{JobView, Partition, Partitions, Slots, job_pods::JobPods},
    fixtures::*,
    jobs::{JobSettings, follower_job},
    operator::cache::{agents::NodeReports, reachability::Unreachability},
    protocol::{
        AgentCommand, DiskReport, FollowerStatus, JobReport, NodeReport, PartitionSubset, hash_directories,
    },
};

const CHECKPOINT_DIRECTORY: &str = "s3a://state/orders/1f";

/// A profile and a cluster of four nodes. `reconcile` applies each plan's followers and status to it. The job's workers
/// have no reserve slots, unless a test adds them.
struct ClusterFixture {
    profile: StateStoreProfile,
    observed: ProfileObservation,
}

impl ClusterFixture {
    fn new(workers: Vec<Arc<Pod>>) -> Self {
        let mut observed = ProfileObservation::default();
        for (name, free_bytes) in [("n1", 10), ("n2", 10), ("n3", 30), ("n4", 20)] {
            let disk = DiskReport { is_dedicated: true, free_bytes, ..DiskReport::default() };
            observed.nodes.push(build_node_with(name, json!({})));
            observed.reports.insert(name.into(), Arc::new(NodeReport { disk, ..NodeReport::default() }));
        }
        let mut cluster = Self { profile: build_profile(json!({})), observed };
        cluster.set_workers(workers);
        cluster.set_checkpoint_directory(CHECKPOINT_DIRECTORY);
        cluster
    }

    fn set_workers(&mut self, workers: Vec<Arc<Pod>>) {
        self.observed.pods = workers.into_iter().chain([build_coordinator()]).collect();
        self.observed.jobs = JobPods::group_by_job(&self.profile, &self.observed.pods);
    }

    fn set_checkpoint_directory(&mut self, directory: &str) {
        let view = JobView { checkpoint_directories: vec![directory.into()], ..JobView::default() };
        self.observed.views.insert("web".into(), Ok(view));
        self.schedule_partitions();
    }

    /// Registers every worker under its pod's name, and gives each one partition, unless its name is `spare`.
    fn schedule_partitions(&mut self) {
        let names: Vec<_> = self.observed.iter_live_workers().map(|pod| pod.name_any()).collect();
        let directory = self.view_mut().checkpoint_directories[0].clone();
        let to_partition = |(index, owner): (usize, &String)| Partition {
            directory: format!("{directory}/slots/{index}"),
            owner: owner.clone(),
        };
        let partitions: Vec<_> =
            names.iter().filter(|name| *name != "spare").enumerate().map(to_partition).collect();
        self.view_mut().partitions = Some(Partitions {
            is_stable: !partitions.is_empty(),
            operators: vec![partitions],
            worker_ids: names.iter().map(|name| (name.clone(), name.clone())).collect(),
            slots: Some(Slots { takeover_obstacle: Some("no reserve slots".into()), ..Slots::default() }),
            ..Partitions::default()
        });
    }

    /// Makes each follower report its assignment, as warm unless its node is one of `cold_nodes`.
    fn report_followers(&mut self, cold_nodes: &[&str]) {
        for job in &self.observed.followers {
            let node = follower_job::get_node_name(job).unwrap();
            let (assignment, is_warm) =
                (follower_job::get_assignment(job).unwrap(), !cold_nodes.contains(&node));
            let follower = Some(FollowerStatus {
                assignment_hash: Some(hash_directories(&assignment)),
                checkpoint: Some(1),
                total_bytes: 100,
                cached_bytes: if is_warm { 100 } else { 0 },
                warm_partitions: PartitionSubset::from_predicate(&assignment, |_| is_warm),
                ..FollowerStatus::default()
            });
            let (namespace, profile, job) = ("shop".into(), "orders".into(), "web".into());
            Arc::make_mut(self.observed.reports.get_mut(node).unwrap()).jobs =
                vec![JobReport { namespace, profile, job, follower, ..JobReport::default() }];
        }
    }

    /// Returns the names of the partitions of each follower, as in `n1:1,2 n2:`.
    fn format_assignments(&self) -> String {
        let format_follower = |follower| {
            let assignment = follower_job::get_assignment(follower).unwrap();
            let names: Vec<_> =
                assignment.iter().filter_map(|directory| directory.rsplit('/').next()).collect();
            format!("{}:{}", follower_job::get_node_name(follower).unwrap(), names.join(","))
        };
        let entries: BTreeSet<_> =
            self.observed.followers.iter().map(Arc::as_ref).map(format_follower).collect();
        Vec::from_iter(entries).join(" ")
    }

    fn view_mut(&mut self) -> &mut JobView {
        self.observed.views.get_mut("web").unwrap().as_mut().unwrap()
    }

    fn compute_plan(&self, second: i64) -> ProfilePlan {
        let settings = JobSettings {
            image: "statestore:1".into(),
            image_pull_policy: "Never".into(),
            placeholder_priority_class: Some("low".into()),
            ..JobSettings::default()
        };
        plan_profile(&self.profile, &self.observed, &settings, build_timestamp(second))
    }

    /// Reconciles once, and returns the nodes that then have a follower.
    fn reconcile(&mut self, second: i64) -> Vec<String> {
        let plan = self.compute_plan(second);
        self.observed.followers.retain(|job| !plan.jobs_to_delete.contains(job));
        for mut follower in list_new_followers(&plan).into_iter().cloned() {
            follower.metadata.creation_timestamp = Some(to_stored_time(build_timestamp(second)));
            self.observed.followers.push(Arc::new(follower));
        }
        for desired in &plan.followers_to_update {
            let mut followers = self.observed.followers.iter_mut();
            let follower =
                followers.find(|follower| follower.metadata.name == desired.metadata.name).unwrap();
            Arc::make_mut(follower).annotations_mut().extend(desired.annotations().clone());
        }
        let outcome = ApplyOutcome { are_templates_published: true, error: None };
        self.profile.status =
            Some(build_status(&self.profile, &self.observed, plan, &outcome, build_timestamp(second)));
        self.observed
            .followers
            .iter()
            .map(|job| follower_job::get_node_name(job).unwrap().to_owned())
            .collect()
    }

    fn status(&self) -> &ProfileStatus {
        self.profile.status.as_ref().unwrap()
    }

    fn get_reason(&self, condition_type: &str) -> &str {
        &self.status().conditions.iter().find(|condition| condition.type_ == condition_type).unwrap().reason
    }
}

fn build_two_workers() -> Vec<Arc<Pod>> {
    vec![build_worker("a", "n1"), build_worker("b", "n2")]
}

fn list_new_followers(plan: &ProfilePlan) -> Vec<&Job> {
    plan.jobs_to_create.iter().filter(|job| follower_job::get_node_name(job).is_some()).collect()
}

/// Returns the numbers of followers that `plan` creates, updates and deletes.
fn count_follower_writes(plan: &ProfilePlan) -> [usize; 3] {
    [list_new_followers(plan).len(), plan.followers_to_update.len(), plan.jobs_to_delete.len()]
}

fn with_volume(mut patch: Value) -> Value {
    patch["spec"]["volumes"] = json!([{"name": "statestore", "csi": {"driver": "statestore.dev"}}]);
    patch
}

#[test]
fn second_reconcile_changes_nothing() {
    let mut cluster = ClusterFixture::new(build_two_workers());
    assert_eq!(cluster.reconcile(0), ["n3"]);
    let (status, plan) = (cluster.status().clone(), cluster.compute_plan(60));
    assert_eq!(count_follower_writes(&plan), [0; 3]);
    cluster.reconcile(60);
    assert_eq!(*cluster.status(), status);
    assert!(status.conditions.iter().all(|condition| condition.observed_generation == Some(3)));
}

#[test]
fn status_reports_unmutated_pods_outdated_pods_and_root_disks() {
    let build_versioned_worker = |name, version: &str| {
        build_worker_with(name, "n1", json!({"metadata": {"annotations": {VERSION_ANNOTATION: version}}}))
    };
    let mut cluster = ClusterFixture::new(vec![
        build_versioned_worker("old", "0"),
        build_versioned_worker("new", &build_profile(json!({})).spec.compute_version()),
    ]);
    cluster.observed.reports.insert("n1".into(), Arc::default());
    cluster.reconcile(0);
    assert_eq!(
        (&cluster.status().unmutated_pods[..], &cluster.status().outdated_pods[..]),
        (&["manager".into()][..], &["old".into()][..])
    );
    assert_eq!(cluster.get_reason("LocalDisk"), "OnRootDisk");
}

use std::sync::Arc;

use serde_json::{Value, from_value, json};

use super::{super::list_jobs_to_delete, *};
use crate::{
    api::{Cause, Severity},
    fixtures::*,
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

fn build_sized_worker(node: Option<&str>, memory: &str) -> Arc<Pod> {
    let resources = json!({"requests": {"cpu": "1", "memory": memory}, "limits": {"memory": memory}});
    let containers = json!([
        {"name": "flink", "args": ["taskmanager"], "resources": resources},
        {"name": "proxy", "resources": {"requests": {"cpu": "100m"}}},
    ]);
    let term = json!({"matchExpressions": [{"key": "disk", "operator": "Exists"}]});
    let spec = json!({
        "nodeName": node,
        "containers": containers,
        "nodeSelector": {"pool": "spot"},
        "tolerations": [{"key": "spot"}],
        "affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [term]}}},
    });
    build_worker_with("a", "", json!({"spec": spec}))
}

/// Returns a cluster of three labelled nodes, with one worker on `n1`.
fn build_observation() -> ProfileObservation {
    let build_node = |name| {
        build_node_with(name, json!({"metadata": {"labels": {NODE_ID_LABEL: compute_short_hash(name)}}}))
    };
    ProfileObservation {
        nodes: ["n1", "n2", "n3"].map(build_node).into(),
        jobs: [("web".into(), build_job_pods(vec![build_sized_worker(Some("n1"), "2Gi")]))].into(),
        ..ProfileObservation::default()
    }
}

fn compute_plan(
    observed: &ProfileObservation,
    empty_nodes: &[&str],
    missing_count: usize,
) -> PlaceholderPlan {
    let profile = build_profile(json!({}));
    let settings = JobSettings { placeholder_priority_class: Some("low".into()), ..JobSettings::default() };
    let job = JobInput::new(&profile, observed, "web", &observed.jobs["web"], build_timestamp(0));
    plan_placeholders(&job, empty_nodes, missing_count, &settings)
}

/// Applies one plan to `observed`, and returns the numbers of created and deleted placeholders.
fn reconcile(observed: &mut ProfileObservation, empty_nodes: &[&str], missing_count: usize) -> [usize; 2] {
    let plan = compute_plan(observed, empty_nodes, missing_count);
    let deleted = list_jobs_to_delete(observed, &plan.desired_names.into_iter().collect());
    let counts = [plan.to_create.len(), deleted.len()];
    observed.placeholders.retain(|placeholder| !deleted.contains(&placeholder.job));
    let created =
        plan.to_create.into_iter().map(|job| Placeholder { job: Arc::new(job), scheduled_node: None });
    observed.placeholders.extend(created);
    counts
}

fn set_quota(observed: &mut ProfileObservation, key: &str, hard: &str, used: &str) {
    let quota = json!({"metadata": {}, "status": {"hard": {key: hard}, "used": {key: used}}});
    observed.quotas = vec![Arc::new(from_value(quota).unwrap())];
}

#[test]
fn placeholder_has_the_size_and_constraints_of_a_worker_and_repels_only_placeholders() {
    let jobs = compute_plan(&build_observation(), &["n2"], 1).to_create;
    let specs: Vec<Value> = jobs.iter().map(|job| json!(job)["spec"]["template"]["spec"].take()).collect();
    let resources =
        json!({"requests": {"cpu": "1100m", "memory": "2147483648"}, "limits": {"memory": "2147483648"}});
    for (job, spec) in jobs.iter().zip(&specs) {
        assert_eq!(spec["containers"][0]["resources"], resources);
        assert_eq!([&spec["nodeSelector"]["pool"], &spec["tolerations"][0]["key"]], ["spot", "spot"]);
        assert_eq!(spec["priorityClassName"], "low");
        let repelled = &spec["affinity"]["podAntiAffinity"][REQUIRED];
        assert_eq!(repelled[0]["labelSelector"]["matchLabels"], json!(job.labels()));
    }
    let [pinned, unpinned] =
        [0, 1].map(|index| &specs[index]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"][0]);
    assert_eq!(pinned["matchFields"][0]["values"], json!(["n2"]));
    assert_eq!(unpinned["matchExpressions"][0]["key"], "disk");
    assert_eq!(unpinned["matchExpressions"][1]["values"], json!(["n1", "n2"].map(compute_short_hash)));
}

#[test]
fn unpinned_placeholder_holds_the_node_that_it_is_scheduled_on() {
    let mut observed = build_observation();
    assert_eq!([reconcile(&mut observed, &[], 2), reconcile(&mut observed, &[], 2)], [[2, 0], [0, 0]]);
    observed.placeholders[1].scheduled_node = Some("n2".into());
    assert_eq!([reconcile(&mut observed, &[], 2), reconcile(&mut observed, &["n2"], 1)], [[0, 0], [0, 0]]);
    observed.placeholders[0].scheduled_node = Some("n1".into());
    assert_eq!(reconcile(&mut observed, &["n2"], 1), [1, 1], "n1 has a worker");
    assert_eq!(reconcile(&mut observed, &[], 0), [0, 2]);
}

#[test]
fn unpinned_placeholder_waits_until_the_excluded_nodes_are_labelled() {
    let nodes = ["n1", "n2"].map(|name| build_node_with(name, json!({}))).into();
    let observed = ProfileObservation { nodes, ..build_observation() };
    let plan = compute_plan(&observed, &[], 1);
    assert_eq!((plan.to_create.len(), plan.nodes_to_label), (0, vec!["n1".to_owned()]));
    assert!(compute_plan(&observed, &["n2"], 0).nodes_to_label.is_empty());
}

#[test]
fn placeholders_are_deleted_while_the_job_may_need_a_new_worker() {
    let changes: [fn(&mut ProfileObservation); 3] = [
        |observed| observed.recoveries.push(Arc::new(build_restore("r", "a", Cause::TerminationTaint, 0))),
        |observed| observed.jobs.get_mut("web").unwrap().workers.push(build_sized_worker(None, "2Gi")),
        |observed| observed.signals = [("n1".into(), build_signal(Severity::Imminent, 0))].into(),
    ];
    for apply_change in changes {
        let mut observed = build_observation();
        assert_eq!(reconcile(&mut observed, &["n2"], 1), [2, 0]);
        apply_change(&mut observed);
        assert_eq!(reconcile(&mut observed, &["n2"], 1), [0, 2]);
    }
}

#[test]
fn preempted_or_resized_placeholder_is_replaced() {
    let mut observed = build_observation();
    reconcile(&mut observed, &["n2"], 0);
    let status = json!({"conditions": [{"type": "Failed", "status": "True"}]});
    Arc::make_mut(&mut observed.placeholders[0].job).status = from_value(status).unwrap();
    assert_eq!(
        [reconcile(&mut observed, &["n2"], 0), reconcile(&mut observed, &["n2"], 0)],
        [[0, 1], [1, 0]]
    );
    observed.jobs.get_mut("web").unwrap().workers = vec![build_sized_worker(Some("n1"), "4Gi")];
    assert_eq!(reconcile(&mut observed, &["n2"], 0), [1, 1]);
}

#[test]
fn placeholders_leave_the_quota_of_one_worker_free() {
    for (key, hard, used_values) in [
        ("limits.memory", "8Gi", ["4097Mi", "4Gi", "6Gi", "6145Mi"]),
        ("requests.cpu", "4400m", ["2201m", "2200m", "3300m", "3301m"]),
        ("pods", "4", ["3", "2", "3", "4"]),
    ] {
        let mut observed = build_observation();
        let counts = used_values.map(|used| {
            set_quota(&mut observed, key, hard, used);
            reconcile(&mut observed, &["n2", "n3"], 0)
        });
        assert_eq!(counts, [[0, 0], [1, 0], [0, 0], [0, 1]], "{key}");
    }
}

#[test]
fn no_placeholder_is_planned_without_a_priority_class() {
    let (profile, observed) = (build_profile(json!({})), build_observation());
    let job = JobInput::new(&profile, &observed, "web", &observed.jobs["web"], build_timestamp(0));
    assert!(plan_placeholders(&job, &["n2"], 1, &JobSettings::default()).desired_names.is_empty());
}

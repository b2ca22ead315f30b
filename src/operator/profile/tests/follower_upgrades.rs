//! Follower Jobs whose arguments annotation is absent or unreadable, as after an upgrade.

use super::{partitions::build_spark_cluster, *};

const ARGUMENTS_ANNOTATION: &str = "statestore.dev/follower-arguments";

/// Makes every follower look like one that a release without the annotation has created.
fn downgrade_followers(cluster: &mut ClusterFixture) {
    for follower in cluster.observed.followers.iter_mut().map(Arc::make_mut) {
        follower.annotations_mut().remove(ARGUMENTS_ANNOTATION).unwrap();
        follower.metadata.name = Some(format!("old-{}", follower.name_any()));
    }
}

#[test]
fn follower_without_arguments_is_replaced_on_the_node_that_has_its_cache() {
    let mut cluster = ClusterFixture::new(build_two_workers());
    assert_eq!(cluster.reconcile(0), ["n3"]);
    // The cache has used up the free space for which `n3` was selected.
    Arc::make_mut(cluster.observed.reports.get_mut("n3").unwrap()).disk.free_bytes = 15;
    downgrade_followers(&mut cluster);

    assert_eq!(cluster.reconcile(5), ["n3"]);
    assert!(follower_job::has_readable_arguments(&cluster.observed.followers[0]));
}

#[test]
fn follower_that_keeps_all_state_stays_until_it_can_be_replaced_on_its_node() {
    let mut cluster = ClusterFixture::new(vec![build_worker_with("a", "n1", with_volume(json!({})))]);
    assert_eq!(cluster.reconcile(0), ["n1", "n3"]);
    Arc::make_mut(cluster.observed.reports.get_mut("n3").unwrap()).disk.free_bytes = 15;
    let follower = Arc::make_mut(&mut cluster.observed.followers[1]);
    follower.metadata.name = Some("old".into());
    let annotation = follower.annotations_mut().get_mut(ARGUMENTS_ANNOTATION).unwrap();
    let mut arguments: Value = serde_json::from_str(annotation).unwrap();
    arguments["assignment"].take();
    *annotation = arguments.to_string();

    cluster.view_mut().partitions = None;
    assert_eq!(count_follower_writes(&cluster.compute_plan(5)), [0; 3]);
    cluster.schedule_partitions();
    cluster.reconcile(10);
    assert_eq!(cluster.format_assignments(), "n1: n3:0");
}

#[test]
fn spark_followers_without_arguments_stay_until_the_driver_reports_its_partitions() {
    let mut cluster = build_spark_cluster();
    cluster.reconcile(0);
    let original_specs: Vec<_> =
        cluster.observed.followers.iter().map(|follower| follower.spec.clone()).collect();
    downgrade_followers(&mut cluster);

    let partitions = cluster.view_mut().partitions.take();
    let plan = cluster.compute_plan(5);
    assert_eq!((list_new_followers(&plan).len(), plan.jobs_to_delete.len()), (0, 0));

    cluster.view_mut().partitions = partitions;
    assert_eq!(cluster.reconcile(10), ["n1", "n2"]);
    for (follower, original_spec) in cluster.observed.followers.iter().zip(original_specs) {
        assert!(follower_job::has_readable_arguments(follower));
        assert_eq!(follower.spec, original_spec);
    }
}

#[test]
fn follower_with_the_desired_name_and_unreadable_arguments_is_recreated() {
    let mut cluster = ClusterFixture::new(build_two_workers());
    cluster.reconcile(0);
    let annotations = Arc::make_mut(&mut cluster.observed.followers[0]).annotations_mut();
    annotations.insert(ARGUMENTS_ANNOTATION.into(), r#"{"version":2}"#.into());

    assert_eq!(cluster.reconcile(5), [""; 0]);
    assert_eq!(cluster.reconcile(10), ["n3"]);
}

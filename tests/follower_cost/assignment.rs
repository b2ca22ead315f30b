//! Flink followers that receive their partitions through `assignment.json`.

use std::{collections::BTreeSet, fs};

use serde_json::json;
use statestore::{
    prefetch::cache::{Cache, CacheKey},
    protocol::{AgentCommand, hash_directories},
};

use crate::{fixture::*, mock_s3::MockS3};

const ARGUMENTS: [&str; 3] = ["--on-demand", "--await-assignment", "--adaptive-bandwidth"];

async fn start_follower(extra_arguments: &[&str]) -> (MockS3, Follower) {
    let (store, directory) = (MockS3::start().await, tempfile::tempdir().unwrap());
    write_flink_checkpoint(&store, 1, &["a", "b", "c"]);
    let cache = Cache::new(directory.path());
    cache.create_directories().unwrap();
    fs::write(cache.get_object_path(CacheKey::from_name("s3://state/job/shared/earlier")), "").unwrap();
    let follower = Follower::start_in(directory, &store, &[&ARGUMENTS, extra_arguments].concat());
    wait_until("checkpoint 1", || follower.read_status()["checkpoint"] == 1).await;
    (store, follower)
}

/// Sends the assignment, and waits until the follower reports it with `warm_partitions`.
async fn assign_subtasks(follower: &Follower, indexes: &[u32], warm_partitions: &str) {
    let directories: BTreeSet<_> = indexes.iter().map(|index| format!("{LOCATION}/slots/{index}")).collect();
    let hash = hash_directories(&directories);
    follower.write_control_file(
        "assignment.json",
        &AgentCommand::AssignPartitions(directories).encode_body().unwrap(),
    );
    wait_until("the assignment in the status", || {
        let status = follower.read_status();
        status["share"] == hash && status["warmPartitions"] == warm_partitions
    })
    .await;
}

fn list_cached_ssts(follower: &Follower) -> Vec<&'static str> {
    let names = ["earlier", "a", "b", "c"].into_iter();
    names.filter(|name| follower.has_cached(&format!("job/shared/{name}"))).collect()
}

#[tokio::test]
async fn follower_deletes_nothing_before_its_assignment_and_then_caches_exactly_that() {
    let (_store, follower) = start_follower(&[]).await;
    assert!(follower.read_status()["share"].is_null());
    assert_eq!(list_cached_ssts(&follower), ["earlier"]);

    assign_subtasks(&follower, &[0, 1], "3").await;
    assert_eq!(list_cached_ssts(&follower), ["a", "b"]);
    // Subtask 9 has no file, so it is warm.
    assign_subtasks(&follower, &[2, 9], "3").await;
    assert_eq!(list_cached_ssts(&follower), ["c"]);
    assign_subtasks(&follower, &[], "").await;
    assert_eq!(follower.read_status()["checkpoint"], 1);
    assert_eq!(list_cached_ssts(&follower), [""; 0]);
}

#[tokio::test]
async fn requested_and_expected_subtasks_of_a_newer_checkpoint_are_fetched_without_an_assignment() {
    let (store, follower) = start_follower(&[]).await;
    follower.announce_revision(1, 50);
    write_flink_checkpoint(&store, 2, &["a", "b", "c"]);
    follower.request_file("job/shared/manifest-2-1");
    follower.wait_until_cached("job/shared/b").await;

    follower.write_control_file("expected.json", &json!([format!("{LOCATION}/slots/2")]).to_string());
    follower.wait_until_cached("job/shared/c").await;
    assign_subtasks(&follower, &[], "").await;
    assert_eq!(list_cached_ssts(&follower), ["b", "c"]);
}

#[tokio::test]
async fn small_cache_omits_whole_partitions_and_yields_reserved_space() {
    // Each subtask has 14 bytes.
    let (_store, follower) = start_follower(&["--max-size=27"]).await;
    assign_subtasks(&follower, &[0, 1], "1").await;
    assert_eq!(follower.read_status()["omittedPartitions"], "2");
    assert_eq!(list_cached_ssts(&follower), ["a"]);

    follower.write_control_file("announcement.json", &json!({"reservedBytes": u64::MAX}).to_string());
    wait_until("an empty cache", || list_cached_ssts(&follower).is_empty()).await;
    follower.write_control_file("announcement.json", "{}");
    assign_subtasks(&follower, &[1], "1").await;
}

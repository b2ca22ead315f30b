//! Counts the store requests of `statestore prefetch --follow`. The unit tests of the `schedule` module cover
//! longer periods.
#![cfg(test)]

mod assignment;
mod benchmark;
mod fixture;
mod mock_s3;

use std::time::Duration;

use axum::http::StatusCode;
use tokio::time::{sleep, timeout};

use self::{fixture::*, mock_s3::MockS3};

/// Shorter than an announcement's TTL, after which a follower would poll anyway.
const PROMPT_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts one of 50 followers of a query with 200 partitions, and waits until its first polls are over.
async fn start_announced_follower() -> (MockS3, Follower) {
    let store = MockS3::start().await;
    write_spark_batch(&store, 200, 1);
    let follower = Follower::start(&store, Some(0..4));
    follower.announce_revision(1, 50);
    wait_until("a full cache", || (0..4).all(|partition| follower.has_cached(&format_sst_key(partition, 1))))
        .await;
    sleep(Duration::from_millis(1500)).await;
    (store, follower)
}

#[tokio::test]
async fn announced_follower_sends_requests_only_for_a_new_revision() {
    let (store, follower) = start_announced_follower().await;
    assert_eq!(store.count_requests(4).await, 0);

    let initial_count = store.lock().request_count;
    write_spark_batch(&store, 200, 2);
    follower.announce_revision(2, 50);
    timeout(PROMPT_TIMEOUT, follower.wait_until_cached(&format_sst_key(3, 2))).await.unwrap();
    // A listing, a zip and an SST for each of the 4 partitions, and the requests for the commit.
    let request_count = store.lock().request_count - initial_count;
    assert!(request_count <= 4 * 3 + 4, "{request_count}");
}

#[tokio::test]
async fn hook_request_unthrottle_and_expected_partition_need_no_announcement() {
    let (store, follower) = start_announced_follower().await;
    write_spark_batch(&store, 200, 2);
    follower.request_file(&format_sst_key(0, 2));
    timeout(PROMPT_TIMEOUT, follower.wait_until_cached(&format_sst_key(0, 2))).await.unwrap();

    follower.announce_revision(1, 50);
    follower.write_control_file("expected.json", &format!("[\"{LOCATION}/state/0/99\"]"));
    timeout(PROMPT_TIMEOUT, follower.wait_until_cached(&format_sst_key(99, 2))).await.unwrap();

    write_spark_batch(&store, 200, 3);
    follower.announce_revision(1, 50);
    follower.write_control_file("hurry", "");
    timeout(PROMPT_TIMEOUT, follower.wait_until_cached(&format_sst_key(0, 3))).await.unwrap();
}

#[tokio::test]
async fn snapshot_uploaded_after_the_last_commit_is_cached() {
    let store = MockS3::start().await;
    write_spark_batch(&store, 1, 1);
    store.put_object("job/state/0/0/2.changelog", "changes");
    store.put_object("job/commits/1", "v1\n{}");
    let follower = Follower::start(&store, Some(0..1));
    follower.announce_revision(2, 50);
    follower.wait_until_cached(&format_sst_key(0, 1)).await;
    write_spark_snapshot(&store, 0, 2);
    follower.wait_until_cached(&format_sst_key(0, 2)).await;
}

#[tokio::test]
async fn follower_without_an_operator_tracks_batches_with_under_one_request_per_second() {
    let store = MockS3::start().await;
    write_spark_batch(&store, 10, 1);
    let follower = Follower::start(&store, None);
    wait_until("a full cache", || follower.read_status()["cachedBytes"] == 70).await;
    let request_count = store.count_requests(6).await;
    assert!(request_count < 6, "{request_count}");

    write_spark_batch(&store, 10, 2);
    timeout(PROMPT_TIMEOUT, follower.wait_until_cached(&format_sst_key(9, 2))).await.unwrap();
}

#[tokio::test]
async fn idle_flink_checkpoint_has_its_manifest_fetched_only_for_a_restore() {
    let store = MockS3::start().await;
    write_flink_checkpoint(&store, 1, &["a"]);
    let follower = Follower::start(&store, None);
    follower.wait_until_cached("job/shared/manifest-1-0").await;

    write_flink_checkpoint(&store, 2, &["a"]);
    wait_until("checkpoint 2", || follower.read_status()["checkpoint"] == 2).await;
    assert_eq!(follower.read_status()["files"], 1);
    follower.request_file("job/shared/manifest-2-0");
    follower.wait_until_cached("job/shared/manifest-2-0").await;

    write_flink_checkpoint(&store, 3, &["b"]);
    follower.wait_until_cached("job/shared/manifest-3-0").await;
}

#[tokio::test]
async fn failing_downloads_back_off_and_resume() {
    let store = MockS3::start().await;
    write_spark_batch(&store, 100, 1);
    store.lock().failure = Some((".sst", StatusCode::FORBIDDEN));
    let follower = Follower::start(&store, None);
    wait_until("the error in the status", || follower.read_status()["problem"].is_string()).await;
    let request_count = store.count_requests(12).await;
    assert!(request_count < 12, "{request_count}");

    store.lock().failure = None;
    wait_until("a full cache", || follower.read_status()["cachedBytes"] == 700).await;
    wait_until("the error to clear", || follower.read_status()["problem"].is_null()).await;
}

#[tokio::test]
async fn failing_scan_backs_off_and_unthrottle_retries_it_immediately() {
    let store = MockS3::start().await;
    write_spark_batch(&store, 100, 1);
    store.lock().objects.remove("job/state/0/99/1.zip");
    store.put_object("job/state/0/99/2.changelog", "changes");
    let follower = Follower::start(&store, None);
    wait_until("the error in the status", || follower.read_status()["problem"].is_string()).await;
    assert_eq!(store.count_requests(4).await, 0);

    write_spark_snapshot(&store, 99, 1);
    follower.write_control_file("hurry", "");
    timeout(PROMPT_TIMEOUT, follower.wait_until_cached(&format_sst_key(0, 1))).await.unwrap();
}

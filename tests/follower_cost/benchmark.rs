//! Measures the request rates in docs/performance.md.

use std::time::Duration;

use axum::http::StatusCode;
use futures::future::join_all;
use tokio::time::sleep;

use crate::{fixture::*, mock_s3::MockS3};

const PARTITION_COUNT: u32 = 200;
const WARM_UP_SECONDS: u64 = 120;
const MEASURED_SECONDS: u64 = 240;
const RECONCILE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scenario {
    SparkIdle,
    SparkIdleWithoutOperator,
    SparkBatchEveryMinute,
    SparkMissingVersion,
    SparkForbiddenSsts,
    SparkUnavailableStore,
    FlinkIdle,
    FlinkIdleWithoutOperator,
}

async fn measure_rate(scenario: Scenario, follower_count: u32) {
    use Scenario::*;
    let (store, is_flink) = (MockS3::start().await, matches!(scenario, FlinkIdle | FlinkIdleWithoutOperator));
    if is_flink {
        write_flink_checkpoint(&store, 1, &["a"]);
    } else {
        write_spark_batch(&store, PARTITION_COUNT, 1);
    }
    match scenario {
        SparkMissingVersion => store.put_object("job/commits/1", "v1\n{}"),
        SparkForbiddenSsts => store.lock().failure = Some((".sst", StatusCode::FORBIDDEN)),
        SparkUnavailableStore => store.lock().failure = Some(("/", StatusCode::SERVICE_UNAVAILABLE)),
        _ => {}
    }
    let partitions_per_follower = PARTITION_COUNT / follower_count;
    let start_follower = |index| {
        Follower::start(
            &store,
            (!is_flink).then(|| index * partitions_per_follower..(index + 1) * partitions_per_follower),
        )
    };
    let followers: Vec<_> = (0..follower_count).map(start_follower).collect();
    let run_operator_and_job = async {
        let mut revision = 1;
        for pass in 0..i64::MAX {
            if is_flink && pass % 2 == 1 {
                write_flink_checkpoint(&store, pass / 2 + 2, &["a"]);
            } else if scenario == SparkBatchEveryMinute && pass % 12 == 6 {
                revision += 1;
                write_spark_batch(&store, PARTITION_COUNT, revision);
            }
            if pass == 0 || !matches!(scenario, SparkIdleWithoutOperator | FlinkIdleWithoutOperator) {
                followers.iter().for_each(|follower| follower.announce_revision(revision, follower_count));
            }
            sleep(RECONCILE_INTERVAL).await;
        }
    };
    let count_requests = async {
        store.count_requests(WARM_UP_SECONDS).await;
        store.count_requests(MEASURED_SECONDS).await
    };
    tokio::select! {
        () = run_operator_and_job => unreachable!(),
        request_count = count_requests => {
            let rate = f64::from(request_count) / MEASURED_SECONDS as f64;
            println!("{scenario:?}, {follower_count} followers: {rate:.2} requests a second");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark of 6 minutes"]
async fn measure_single_followers() {
    use Scenario::*;
    let scenarios = [
        SparkIdle,
        SparkIdleWithoutOperator,
        SparkMissingVersion,
        SparkForbiddenSsts,
        SparkUnavailableStore,
        FlinkIdle,
        FlinkIdleWithoutOperator,
    ];
    join_all(scenarios.map(|scenario| measure_rate(scenario, 1))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark of 6 minutes"]
async fn measure_fifty_idle_followers() {
    measure_rate(Scenario::SparkIdle, 50).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark of 6 minutes"]
async fn measure_fifty_followers_without_operator_or_with_batches() {
    let scenarios = [Scenario::SparkIdleWithoutOperator, Scenario::SparkBatchEveryMinute];
    join_all(scenarios.map(|scenario| measure_rate(scenario, 50))).await;
}

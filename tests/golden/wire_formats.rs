//! The messages between processes that are upgraded at different times.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use statestore::protocol::{Announcement, HookStatus, NodeReport, PruneReport, SnapshotReport};

/// Asserts that `T` reads and writes every key of `message`. `T` may write further keys.
fn assert_round_trip<T: DeserializeOwned + Serialize>(message: Value) {
    let written = serde_json::to_value(T::deserialize(&message).unwrap()).unwrap();
    let mut changes = json_patch::diff(&message, &written).0;
    changes.retain(|change| !matches!(change, json_patch::PatchOperation::Add(_)));
    assert_eq!(changes, []);
}

#[test]
fn node_report_keys_are_unchanged() {
    assert_round_trip::<NodeReport>(json!({
        "disk": {
            "device": "/dev/nvme1n1", "filesystem": "xfs", "dedicated": true, "isTheKubelets": true,
            "lacksLinks": true, "capacityBytes": 100, "freeBytes": 50,
        },
        "jobs": [{
            "namespace": "shop", "profile": "orders", "job": "orders",
            "follower": {
                "share": "a", "also": "b", "checkpoint": 7, "files": 1, "totalBytes": 2,
                "excessBytes": 3, "warmPartitions": "4", "omittedPartitions": "1",
                "cachedBytes": 5, "arrivingBytes": 6, "downloadedBytes": 7,
                "lagSeconds": 8, "bytesPerSecond": 9, "problem": "d",
            },
            "hooks": {"uid": {
                "jemalloc": true, "problem": "e",
                "periods": [{"lastFileAtMs": 1, "linkedBytes": 2, "awaitedBytes": 3, "missedBytes": 4}],
            }},
            "subtasks": {"uid": [0, 1]},
        }],
        "peaks": {"uid": 1},
        "diskUsed": {"uid": 2},
    }));
}

#[test]
fn hook_period_array_order_is_unchanged() {
    let status = HookStatus::deserialize(json!({"jemalloc": true, "periods": [[1, 2, 3, 4]]})).unwrap();
    assert_eq!(
        json!(status.periods),
        json!([{"lastFileAtMs": 1, "linkedBytes": 2, "awaitedBytes": 3, "missedBytes": 4}])
    );
}

#[test]
fn announcement_keys_are_unchanged() {
    assert_round_trip::<Announcement>(
        json!({"followerCount": 2, "reservedBytes": 3, "revisions": {"s3://state/orders": "7"}}),
    );
}

#[test]
fn archive_job_report_keys_are_unchanged() {
    assert_round_trip::<SnapshotReport>(json!({
        "id": "nightly-0a1b2c3d4e", "name": "nightly", "engine": "Spark", "takenAt": "2027-01-01T00:00:00Z",
        "nodes": 2, "hasRocksdbFiles": true, "parts": [["orders", 5]], "files": 3, "bytes": 4, "copiedBytes": 1,
    }));
    assert_round_trip::<PruneReport>(json!({"kept": {"nightly-0a1b2c3d4e": "held by a restore"}}));
}

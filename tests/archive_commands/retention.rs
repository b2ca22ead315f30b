//! Pruning never deletes what a restore needs.

use std::fs;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::{mock_s3::MockS3, workspace::Workspace};

#[test]
fn truncated_listing_stops_prune_before_it_deletes_needed_objects() {
    let (s3, workspace) = MockS3::start();
    for (id, query) in [("a", "snapshots"), ("b", "changelog"), ("c", "format-2")] {
        workspace.run_command(&format!("copy s3://bucket/archive s3://bucket/live/{query} --id={id}"));
    }
    let expected = s3.lock().list_keys("archive/");
    for prefix in
        ["snapshots/", "holds/", "leases/", "pool/", "snapshots/c/", "uploads/", "snapshots/a/", "../job/"]
    {
        s3.lock().truncated_prefix = Some(format!("archive/{prefix}").replace("archive/../", ""));
        let objects = s3.lock().objects.clone();
        let output = workspace.run_unchecked("prune s3://bucket/archive a --running=s3://bucket/job");
        let remaining = s3.lock().list_keys("archive/");
        let is_deleted = |key: &&String| !remaining.contains(key) && !key.ends_with("/a/manifest.json");
        assert_eq!(expected.iter().find(is_deleted), None, "{prefix}");
        assert_eq!(output.status.code(), Some(1), "{prefix}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("truncated"), "{prefix}: {output:?}");
        s3.lock().objects = objects;
    }
}

#[test]
fn prune_keeps_the_last_restorable_snapshot() {
    let workspace = Workspace::new();
    for id in ["a", "b", "c", "d"] {
        workspace.run_command(&format!("copy archive live/snapshots --id={id}"));
    }
    fs::remove_file(workspace.resolve_path("archive/snapshots/d/snapshots/commits/5")).unwrap();
    // The older snapshot `a` does not replace `c`.
    workspace.run_command("prune archive b c");
    assert_eq!(workspace.list_ids("archive"), ["a", "c", "d"]);
    workspace.run_command("prune archive a c d");
    assert_eq!(workspace.list_ids("archive"), ["c"]);
    workspace.run_command("restore archive --into=new --accept-rewind");
}

#[test]
fn holds_expire_by_the_store_clock() {
    let (s3, workspace) = MockS3::start();
    s3.lock().clock_offset = SignedDuration::from_hours(-72);
    s3.adopt_savepoint(&workspace, "a");
    workspace.run_command("restore s3://bucket/archive");
    s3.adopt_savepoint(&workspace, "b");
    assert_eq!(
        workspace.run_command("prune s3://bucket/archive a")["kept"],
        json!({"a": "held by a restore"})
    );

    s3.lock().clock_offset = SignedDuration::from_hours(-46);
    workspace.run_command("prune s3://bucket/archive a");
    assert!(s3.lock().list_keys("archive/").iter().all(|key| key.starts_with("archive/snapshots/b/")));
}

#[test]
fn snapshot_time_uses_the_store_clock() {
    let (s3, workspace) = MockS3::start();
    s3.lock().clock_offset = SignedDuration::from_hours(-72);
    let report = workspace.run_command("copy s3://bucket/archive s3://bucket/live/snapshots --id=a");
    let taken_at: Timestamp = report["takenAt"].as_str().unwrap().parse().unwrap();
    assert_eq!(Timestamp::now().duration_since(taken_at).as_hours(), 72);
}

#[test]
fn prune_rejects_a_name_and_reports_an_unknown_id() {
    let workspace = Workspace::new();
    workspace.run_command("copy archive live/snapshots --id=a --name=nightly");
    workspace.run_command("copy archive live/snapshots --id=b");
    workspace.assert_rejected("prune archive nightly", "takes its id, a");
    assert_eq!(workspace.run_command("prune archive unknown")["missing"], json!(["unknown"]));
}

#[test]
fn snapshot_with_a_corrupt_manifest_is_deleted_by_its_id() {
    let workspace = Workspace::new();
    workspace.run_command("copy archive live/snapshots --id=a");
    workspace.run_command("copy archive live/snapshots --id=b");
    workspace.write_file("archive/snapshots/a/manifest.json", "{");
    workspace.assert_rejected("prune archive", "manifest.json");
    workspace.run_command("prune archive a");
    assert!(!workspace.resolve_path("archive/snapshots/a").exists());

    workspace.write_file("archive/snapshots/postgres/manifest.json", "{}");
    workspace.assert_rejected("prune archive postgres", "no marker shows that statestore wrote");
}

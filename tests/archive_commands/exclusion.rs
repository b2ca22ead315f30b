//! Tests mutual exclusion: only one snapshot can use an id, and only one restore can use a target.

use std::{fs, process::Child};

use crate::{mock_s3::MockS3, workspace::Workspace};

#[test]
fn invalid_id_is_rejected_before_anything_is_written() {
    let workspace = Workspace::new();
    workspace.run_command("copy archive live/snapshots --id=a");
    let expected = workspace.read_files("archive");
    for id in ["", ".", "..", "a/b", "\t"] {
        workspace.assert_rejected(&format!("copy archive live/snapshots --id={id}"), "invalid snapshot id");
        workspace.assert_rejected(&format!("prune archive {id}"), "invalid snapshot id");
    }
    assert!(workspace.read_files("archive") == expected);
}

#[test]
fn used_id_accepts_only_the_same_copy() {
    let workspace = Workspace::new();
    workspace.run_command("copy archive live/snapshots --id=a");
    workspace.run_command("copy archive live/snapshots --id=a");
    workspace.assert_rejected("copy archive live/changelog --id=a", "does not contain");
    workspace.assert_rejected("copy archive live/snapshots --id=a --name=other", "its name is a");
    fs::remove_dir_all(workspace.resolve_path("live/snapshots")).unwrap();
    fs::rename(workspace.resolve_path("live/changelog"), workspace.resolve_path("live/snapshots")).unwrap();
    workspace.assert_rejected("copy archive live/snapshots --id=a", "an earlier query");
}

/// Starts `first` and blocks its writes to `blocked_keys`. Then starts `second`, and returns when that has
/// exited, or has made enough requests to be either past its lease or retrying it.
fn start_concurrent_commands(
    (s3, workspace): (&MockS3, &Workspace),
    blocked_keys: &'static str,
    [first, second]: [&str; 2],
) -> [Child; 2] {
    s3.lock().blocked_keys = Some(blocked_keys);
    let first = workspace.build_command(first).spawn().unwrap();
    s3.wait_until("the first command's write", |bucket| bucket.blocked_write_count > 0);
    let blocked_write_count = s3.lock().blocked_write_count;
    s3.lock().requests.clear();
    let second = workspace.build_command(second).spawn().unwrap();
    s3.wait_until("the second command to wait", |bucket| {
        bucket.blocked_write_count > blocked_write_count || bucket.count_requests("DELETE", "") > 0
    });
    [first, second]
}

#[test]
fn second_copy_with_the_same_id_does_not_modify_the_files_of_the_first() {
    let (s3, workspace) = MockS3::start();
    let copy = "copy s3://bucket/archive s3://bucket/live/snapshots --id=a";
    let [first, mut second] = start_concurrent_commands((&s3, &workspace), "manifest.json", [copy, copy]);
    second.kill().unwrap();
    second.wait().unwrap();
    s3.lock().blocked_keys = None;
    assert!(first.wait_with_output().unwrap().status.success());
    workspace.run_command("restore s3://bucket/archive --into=new --accept-rewind");
}

#[test]
fn only_one_of_two_concurrent_restores_into_a_target_succeeds() {
    let (s3, workspace) = MockS3::start();
    workspace.run_command("copy first live/snapshots --id=a");
    workspace.run_command("copy second live/changelog --id=a");
    let commands = [
        "restore first --into=s3://bucket/new --accept-rewind",
        "restore second --into=s3://bucket/new --accept-rewind",
    ];
    let children = start_concurrent_commands((&s3, &workspace), "_statestore-restoring", commands);
    s3.lock().blocked_keys = None;
    assert_eq!(children.map(|child| child.wait_with_output().unwrap().status.code()), [Some(0), Some(3)]);
    // Succeeds only if the target holds exactly this snapshot.
    workspace.run_command(commands[0]);
}

#[test]
fn restore_rejects_a_target_with_the_same_sizes_and_other_content() {
    let workspace = Workspace::new();
    workspace.run_command("copy archive live/snapshots --id=a");
    let offsets = fs::read_to_string(workspace.resolve_path("live/snapshots/offsets/5")).unwrap();
    workspace.write_file("live/snapshots/offsets/5", offsets.replace("\"logOffset\":5", "\"logOffset\":6"));
    workspace.run_command("copy archive live/snapshots --id=b");
    workspace.run_command("restore archive --name=a --into=new --accept-rewind");
    workspace.assert_rejected("restore archive --name=b --into=new --accept-rewind", "is not empty");
}

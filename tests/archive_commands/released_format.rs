//! Archives that release 0.1.0 wrote. Every later release must open them.

use std::{fs, time::SystemTime};

use crate::workspace::Workspace;

const FIRST_ID: &str = "first-0a1b2c3d4e";
const SECOND_ID: &str = "second-5f6a7b8c9d";

fn extract_archives() -> Workspace {
    let workspace = Workspace::new();
    workspace.extract_fixture("archive/0.1.0.zip", "");
    workspace
}

fn assert_restores(workspace: &Workspace, name: &str, queries: [&str; 2]) {
    workspace.run_command(&format!("restore spark --name={name} --into={name} --accept-rewind"));
    let (live, restored) = (workspace.read_files("live"), workspace.read_files(name));
    let reads = String::from_utf8_lossy(&live["reads"]);
    for query in queries {
        let mut expected: Vec<_> = reads.lines().map(str::to_owned).collect();
        expected.retain(|path| path.starts_with(&format!("{query}/")) && !path.ends_with(".crc"));
        assert!(!expected.is_empty() && restored.contains_key(&format!("{query}/metadata")));
        expected.extend(["offsets/5", "commits/5"].map(|path| format!("{query}/{path}")));
        for path in expected {
            assert_eq!(restored.get(&path), Some(&live[&path]), "{path}");
        }
    }
}

#[test]
fn released_spark_archive_is_listed_restored_extended_and_pruned() {
    let workspace = extract_archives();
    assert_eq!(workspace.list_ids("spark"), [FIRST_ID, SECOND_ID]);
    assert_restores(&workspace, "first", ["snapshots", "join"]);

    let pool_size = workspace.read_files("spark/pool").len();
    workspace.run_command("copy spark live/snapshots live/changelog --id=third");
    workspace.run_command(&format!("prune spark {FIRST_ID}"));
    assert_eq!(workspace.list_ids("spark"), [SECOND_ID, "third"]);
    assert!(!workspace.resolve_path(format!("spark/snapshots/{FIRST_ID}")).exists());
    assert!(workspace.read_files("spark/pool").len() < pool_size);
    assert_restores(&workspace, "second", ["snapshots", "changelog"]);
    assert_restores(&workspace, "third", ["snapshots", "changelog"]);
}

#[test]
fn released_flink_archive_is_listed_verified_and_pruned() {
    let workspace = extract_archives();
    assert_eq!(workspace.list_ids("flink"), [FIRST_ID, SECOND_ID]);
    assert!(workspace.run_command(&format!("prune flink {FIRST_ID}"))["kept"][FIRST_ID].is_string());
    assert_eq!(workspace.run_command("restore flink --name=first")["files"], 7);

    let hold = fs::File::open(workspace.resolve_path(format!("flink/holds/{FIRST_ID}"))).unwrap();
    hold.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    workspace.run_command(&format!("prune flink {FIRST_ID}"));
    assert!(workspace.read_files("flink").keys().all(|path| path.contains(SECOND_ID)));
    assert_eq!(workspace.run_command("restore flink")["id"], SECOND_ID);
}

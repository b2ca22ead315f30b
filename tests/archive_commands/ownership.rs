//! The commands delete only what statestore wrote, and reject locations that collide.

use std::fs;

use serde_json::json;

use crate::workspace::{SAVEPOINT, Workspace, build_savepoint};

const FOREIGN_FILES: [&str; 9] = [
    "uploads/2026/invoice.pdf",
    "uploads/0123456789",
    "leases/office.pdf",
    "holds/legal",
    "pool/server.log",
    "pool/000008.sst",
    "snapshots/postgres-1767225600/base.tar",
    "snapshots/orders-1767225600/savepoint-7ec6a5-7f8bfe070061/_metadata",
    "snapshots/notes.txt",
];

fn write_foreign_files(workspace: &Workspace) {
    for path in FOREIGN_FILES {
        workspace.write_file(&format!("archive/{path}"), "foreign");
    }
    workspace.write_file("archive/leases/empty", "");
    workspace.write_file("archive/holds/empty", "");
    workspace.backdate_files("archive");
}

#[test]
fn prune_rejects_a_prefix_that_is_not_an_archive() {
    let workspace = Workspace::new();
    workspace.write_file("archive/7ec6a5/chk-1/_metadata", "a checkpoint beside a new archive");
    workspace.run_command("prune archive");
    write_foreign_files(&workspace);
    let expected = workspace.read_files("archive");
    workspace.assert_rejected("prune archive", "is not an archive");
    workspace.assert_rejected("prune archive postgres-1767225600", "is not an archive");
    assert!(workspace.read_files("archive") == expected);
}

#[test]
fn commands_keep_foreign_files_inside_an_archive() {
    let workspace = Workspace::new();
    write_foreign_files(&workspace);
    workspace.extract_fixture("spark/4.3.0.zip", "archive/uploads");
    let mut expected = workspace.read_files("archive");
    workspace.run_command("copy archive live/snapshots --id=a");
    workspace.run_command("copy archive live/changelog --id=b");
    workspace.write_file("archive/snapshots/a/snapshots/notes.txt", "foreign");
    expected.insert("snapshots/a/snapshots/notes.txt".to_owned(), b"foreign".into());

    let outcome = workspace.run_command("prune archive a postgres-1767225600");
    let actual = workspace.read_files("archive");
    for (path, content) in &expected {
        assert_eq!(actual.get(path), Some(content), "{path}");
    }
    assert_eq!(outcome["foreign"], json!({"a": 1, "postgres-1767225600": 1}));
    workspace.assert_rejected("copy archive live/snapshots --id=postgres-1767225600", "base.tar");
}

#[test]
fn adopt_keeps_foreign_directories_beside_the_savepoint() {
    let workspace = Workspace::new();
    for (name, content) in build_savepoint() {
        workspace.write_file(&format!("archive/snapshots/a/{SAVEPOINT}/{name}"), content);
    }
    workspace.write_file("archive/snapshots/a/reports/2026.pdf", "foreign");
    workspace.run_command(&format!("adopt archive archive/snapshots/a/{SAVEPOINT} --id=a"));
    assert_eq!(workspace.read_files("archive/snapshots/a/reports").len(), 1);
}

#[test]
fn prune_deletes_what_failed_snapshots_wrote() {
    let workspace = Workspace::new();
    for (name, content) in build_savepoint().into_iter().skip(1) {
        workspace.write_file(&format!("archive/snapshots/failed/{SAVEPOINT}/{name}"), content);
    }
    workspace.run_command("prune archive failed");
    assert!(workspace.read_files("archive").is_empty());

    workspace.run_command("copy archive live/snapshots --id=killed-0a1b2c3d4e");
    fs::remove_file(workspace.resolve_path("archive/snapshots/killed-0a1b2c3d4e/manifest.json")).unwrap();
    workspace.backdate_files("archive");
    workspace.run_command("prune archive");
    assert!(workspace.read_files("archive").is_empty());
}

#[test]
fn copy_rejects_a_query_in_a_directory_of_the_archive() {
    let workspace = Workspace::new();
    let mut current = "live/join".to_owned();
    for name in ["uploads", "leases", "holds", "pool", "snapshots/query"] {
        let query = format!("archive/{name}");
        fs::create_dir_all(workspace.resolve_path(&query).parent().unwrap()).unwrap();
        fs::rename(workspace.resolve_path(&current), workspace.resolve_path(&query)).unwrap();
        workspace.assert_rejected(&format!("copy archive {query} --id=a"), "overlaps");
        current = query;
    }
    workspace.assert_rejected("copy live/changelog/archive live/changelog --id=a", "overlaps");
    // Beside the archive's directories, a query is safe.
    fs::rename(workspace.resolve_path(current), workspace.resolve_path("archive/orders")).unwrap();
    workspace.run_command("copy archive archive/orders --id=a");
}

#[test]
fn profile_with_colliding_locations_is_invalid() {
    for (engine, checkpoints, is_valid) in [
        ("Spark", "s3a://state/backups/shop/orders", false),
        ("Spark", "s3://state/backups/shop/orders/uploads", false),
        ("Flink", "s3://state/backups/shop/orders/snapshots/live", false),
        ("Flink", "s3://state/backups/shop/orders", true),
        ("Spark", "s3://state/backups/shop/orders/checkpoints", true),
        ("Spark", "s3://state/backups/checkpoints/orders", true),
        ("Spark", "s3://state/backups", true),
        ("Spark", "s3://state", true),
        ("Spark", "s3://other/backups/shop/orders", true),
    ] {
        let profile = json!({
            "apiVersion": "statestore.dev/v1alpha1",
            "kind": "StateStoreProfile",
            "metadata": {"name": "orders", "namespace": "shop"},
            "spec": {
                "engine": engine,
                "checkpoints": {"location": checkpoints},
                "snapshots": {"location": "s3://state/backups/"},
            },
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, profile.to_string()).unwrap();
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_statestore"));
        let output = command.arg("validate").arg(file.path()).output().unwrap();
        assert_eq!(output.status.success(), is_valid, "{engine} {checkpoints}: {output:?}");
    }
}

#[test]
fn copy_removes_the_temporary_files_of_a_killed_metadata_write() {
    let workspace = Workspace::new();
    workspace.write_file("archive/snapshots/a/.statestore.json.tmp.1", "{");
    workspace.run_command("copy archive live/snapshots --id=a");
    assert!(!workspace.resolve_path("archive/snapshots/a/.statestore.json.tmp.1").exists());
}

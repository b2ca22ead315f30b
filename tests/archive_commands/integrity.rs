//! A corrupt object with the correct size is neither restored nor reused.

use std::fs;

use crate::{
    mock_s3::MockS3,
    workspace::{SAVEPOINT, Workspace, build_savepoint},
};

const COPY: &str = "copy s3://bucket/archive s3://bucket/live/snapshots";
const RESTORE: &str = "restore s3://bucket/archive --accept-rewind";

/// Flips one bit of the file at `path`, and preserves its inode, size and modification time.
fn corrupt_file(workspace: &Workspace, path: &str) {
    let path = workspace.resolve_path(path);
    let (mut content, modified) = (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    content[0] ^= 1;
    fs::write(&path, content).unwrap();
    fs::File::open(path).unwrap().set_modified(modified).unwrap();
}

/// Flips one bit of the last object below `prefix`.
fn corrupt_object(s3: &MockS3, prefix: &str) {
    let mut bucket = s3.lock();
    let key = bucket.list_keys(prefix).pop().unwrap();
    let mut content = bucket.objects[&key].content.clone();
    content[0] ^= 1;
    bucket.put_object(&key, content);
}

#[test]
fn corrupt_file_is_rejected_and_the_next_snapshot_repairs_the_pool() {
    let workspace = Workspace::new();
    workspace.run_command("copy archive live/snapshots --id=a");
    let pool = workspace.read_files("archive/pool");
    corrupt_file(&workspace, &format!("archive/pool/{}", pool.keys().next().unwrap()));
    workspace.assert_rejected("restore archive --into=new --accept-rewind", "is corrupt");

    workspace.run_command("copy archive live/snapshots --id=b");
    assert!(workspace.read_files("archive/pool") == pool);
    workspace.run_command("restore archive --name=a --into=new --accept-rewind");
    corrupt_file(&workspace, "archive/snapshots/b/snapshots/offsets/5");
    workspace.assert_rejected("restore archive --name=b --into=other --accept-rewind", "is corrupt");
}

#[test]
fn corrupt_savepoint_is_rejected() {
    let (s3, workspace) = MockS3::start();
    let directory = format!("archive/snapshots/a/{SAVEPOINT}");
    for (name, content) in build_savepoint() {
        workspace.write_file(&format!("{directory}/{name}"), content);
    }
    workspace.run_command(&format!("adopt archive {directory} --id=a"));
    corrupt_file(&workspace, &format!("{directory}/{}", build_savepoint()[1].0));
    workspace.assert_rejected("restore archive", "is corrupt");

    s3.adopt_savepoint(&workspace, "a");
    corrupt_object(&s3, &directory);
    workspace.assert_rejected("restore s3://bucket/archive", "is corrupt");
}

#[test]
fn corrupt_object_is_rejected_and_repaired_by_a_server_side_copy() {
    for has_opaque_etags in [false, true] {
        let (s3, workspace) = MockS3::start();
        s3.lock().has_opaque_etags = has_opaque_etags;
        workspace.run_command(&format!("{COPY} --id=a"));
        corrupt_object(&s3, "archive/pool/");
        workspace.assert_rejected(&format!("{RESTORE} --into=s3://bucket/a"), "is corrupt");

        s3.lock().requests.clear();
        workspace.run_command(&format!("{COPY} --id=b"));
        for id in ["a", "b"] {
            workspace.run_command(&format!("{RESTORE} --name={id} --into=s3://bucket/{id}"));
        }
        let counts =
            ["COPY", "PUT", "GET", "HEAD"].map(|method| s3.lock().count_requests(method, "archive/pool/"));
        assert_eq!(counts, [1, 0, 0, 0]);
    }
}

#[test]
fn archive_that_was_copied_with_new_etags_restores() {
    for has_opaque_etags in [false, true] {
        let (s3, workspace) = MockS3::start();
        s3.lock().has_opaque_etags = has_opaque_etags;
        workspace.run_command(&format!("{COPY} --id=a"));
        s3.lock().has_opaque_etags = true;
        let keys = s3.lock().list_keys("archive/");
        for key in keys {
            let content = s3.lock().objects[&key].content.clone();
            workspace.write_file(&key, &content);
            s3.lock().put_object(&key, content);
        }
        workspace.run_command(&format!("{RESTORE} --into=s3://bucket/new"));
        workspace.run_command("restore archive --accept-rewind --into=new");
        if !has_opaque_etags {
            corrupt_object(&s3, "archive/pool/");
            workspace.assert_rejected(&format!("{RESTORE} --into=s3://bucket/other"), "is corrupt");
        }
    }
}

#[test]
fn pooled_object_without_a_checksum_is_copied_again() {
    let workspace = Workspace::new();
    workspace.extract_fixture("archive/0.1.0.zip", "");
    let pool = workspace.read_files("spark/pool");
    for name in pool.keys() {
        corrupt_file(&workspace, &format!("spark/pool/{name}"));
    }
    workspace.run_command("copy spark live/snapshots live/join live/changelog --id=a");
    assert!(workspace.read_files("spark/pool") == pool);
}

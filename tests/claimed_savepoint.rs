//! Checkpoints of real Flink jobs that claimed a native savepoint, whose SSTs they record by file name alone.
#![cfg(test)]

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;
use sha2::{Digest, Sha256};
use statestore::engine::flink::metadata::parse;
use tempfile::TempDir;

const VERSIONS: [&str; 2] = ["1.20.5", "2.3.0"];
/// The directory in which Flink wrote the fixtures.
const ORIGINAL_ROOT: &str = "/tmp/flink-fixture";

/// A fixture's files with their original sizes, below a temporary directory whose path has the same length as
/// `ORIGINAL_ROOT`.
struct FixtureTree {
    root: TempDir,
}

impl FixtureTree {
    fn new() -> Self {
        let root = tempfile::Builder::new().prefix("claimed").rand_bytes(6).tempdir_in("/tmp").unwrap();
        assert_eq!(root.path().as_os_str().len(), ORIGINAL_ROOT.len());
        Self { root }
    }

    /// Maps the fixture's path `original` to a path below `root`. A savepoint maps into
    /// `archive/snapshots/<id>`.
    fn relocate_path(&self, original: &str, id: &str) -> PathBuf {
        let path = Path::new(original.trim()).strip_prefix(ORIGINAL_ROOT).unwrap();
        let is_savepoint = path.to_str().unwrap().starts_with("savepoint-");
        let parent = if is_savepoint { format!("archive/snapshots/{id}") } else { String::new() };
        self.root.path().join(parent).join(path)
    }

    /// Writes the files of the fixture `name`, and returns the directory of its `_metadata`.
    fn extract_fixture(&self, name: &str, id: &str) -> PathBuf {
        for line in read_fixture_text(name, "files").lines() {
            let (size, original) = line.split_once(' ').unwrap();
            let path = self.relocate_path(original, id);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, vec![7; size.parse().unwrap()]).unwrap();
        }
        let mut metadata = fs::read(format!("tests/fixtures/flink/{name}/_metadata")).unwrap();
        for start in 0..metadata.len() {
            if metadata[start..].starts_with(ORIGINAL_ROOT.as_bytes()) {
                let root = self.root.path().as_os_str().as_encoded_bytes();
                metadata[start..start + root.len()].copy_from_slice(root);
            }
        }
        let directory = self.relocate_path(&read_fixture_text(name, "folder"), id);
        fs::write(directory.join("_metadata"), metadata).unwrap();
        directory
    }

    /// `arguments` are separated by spaces. Returns the standard output.
    fn run_command(&self, arguments: &str) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_statestore"));
        let output = command.args(arguments.split(' ')).current_dir(self.root.path()).output().unwrap();
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn adopt_savepoint(&self, fixture: &str, id: &str) {
        let savepoint = self.extract_fixture(fixture, id);
        self.run_command(&format!("archive adopt archive {} --id={id}", savepoint.display()));
    }
}

fn read_fixture_text(fixture: &str, file_name: &str) -> String {
    fs::read_to_string(format!("tests/fixtures/flink/{fixture}/{file_name}")).unwrap()
}

#[test]
fn claimed_file_names_match_the_ssts_of_the_savepoint() {
    for fixture in VERSIONS.map(|version| format!("{version}-claimed-savepoint")) {
        let metadata = fs::read(format!("tests/fixtures/flink/{fixture}/_metadata")).unwrap();
        let restore_set = parse(&metadata, read_fixture_text(&fixture, "folder").trim()).unwrap();
        let (files, savepoint) =
            (read_fixture_text(&fixture, "files"), read_fixture_text(&fixture, "savepoint"));
        // One SST for each subtask.
        assert_eq!(restore_set.claimed_file_names.len(), 2, "{fixture}");
        for name in &restore_set.claimed_file_names {
            assert!(files.contains(&format!("{}/{name}", savepoint.trim())), "{fixture}: {name}");
        }
    }
}

#[test]
fn prune_keeps_the_claimed_savepoint_and_deletes_another() {
    for version in VERSIONS {
        let (tree, fixture) = (FixtureTree::new(), format!("{version}-claimed-savepoint"));
        let checkpoint = tree.extract_fixture(&fixture, "claimed");
        tree.adopt_savepoint("1.20.5-native-savepoint", "unused");
        tree.adopt_savepoint("2.3.0-native-savepoint", "newest");
        let savepoint = tree.relocate_path(&read_fixture_text(&fixture, "savepoint"), "claimed");
        // The job's next checkpoint releases an SST while prune is running.
        let paths = fs::read_dir(&savepoint).unwrap().map(|entry| entry.unwrap().path());
        fs::remove_file(paths.filter(|path| !path.ends_with("_metadata")).min().unwrap()).unwrap();
        let file_count = fs::read_dir(&savepoint).unwrap().count();

        let running = checkpoint.parent().unwrap().display();
        let report = tree
            .run_command(&format!("archive --output=json prune archive claimed unused --running={running}"));
        let report: Value = serde_json::from_str(&report).unwrap();
        assert_eq!(
            report["kept"],
            serde_json::json!({"claimed": "referenced by a running job"}),
            "{version}"
        );
        assert_eq!(fs::read_dir(&savepoint).unwrap().count(), file_count);
        assert!(!tree.root.path().join("archive/snapshots/unused/manifest.json").exists());
    }
}

#[test]
fn prefetch_caches_claimed_ssts_under_the_savepoints_uris() {
    for version in VERSIONS {
        let (tree, fixture) = (FixtureTree::new(), format!("{version}-claimed-savepoint"));
        let checkpoint = tree.extract_fixture(&fixture, "claimed");
        let other = tree.extract_fixture("2.3.0-native-savepoint", "other");
        let savepoint = tree.relocate_path(&read_fixture_text(&fixture, "savepoint"), "claimed");
        tree.run_command(&format!(
            "prefetch --rocksdb-only --into=cache --claimed-savepoint={} --claimed-savepoint={} {}",
            other.display(),
            savepoint.display(),
            checkpoint.display(),
        ));

        let metadata = fs::read(checkpoint.join("_metadata")).unwrap();
        for name in parse(&metadata, checkpoint.to_str().unwrap()).unwrap().claimed_file_names {
            // The hook looks a file up by the SHA-256 of its URI.
            let key = hex::encode(Sha256::digest(format!("file:{}/{name}", savepoint.display())));
            assert!(tree.root.path().join("cache/objects").join(key).exists(), "{version}: {name}");
        }
    }
}

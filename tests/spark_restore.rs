//! Snapshots and restores of Spark queries through the command line: completeness, query ids and file sinks.
//! `e2e/test_spark_sinks.py` runs a real Spark on the results.
#![cfg(test)]

use std::{
    env, fs,
    path::PathBuf,
    process::{Command, Output},
};

use serde_json::Value;

const RELEASES: [&str; 4] = ["3.5.10", "4.0.5", "4.1.4", "4.3.0"];
const REJECTED_EXIT_CODE: i32 = 3;

/// A working directory whose `live/` holds a release's queries, each with two partitions at batch 5.
struct Workspace(tempfile::TempDir);

impl Workspace {
    fn new(release: &str) -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        let queries = fs::File::open(format!("tests/fixtures/spark/{release}.zip")).unwrap();
        zip::ZipArchive::new(queries).unwrap().extract(workspace.resolve_path("live")).unwrap();
        workspace
    }

    fn resolve_path(&self, relative_path: &str) -> PathBuf {
        self.0.path().join(relative_path)
    }

    fn run_unchecked(&self, arguments: &str) -> Output {
        let program = env::var("STATESTORE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_statestore").to_owned());
        Command::new(program).args(arguments.split(' ')).current_dir(self.0.path()).output().unwrap()
    }

    fn run_command(&self, arguments: &str) -> String {
        let output = self.run_unchecked(arguments);
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn assert_rejected(&self, arguments: &str, expected_message: &str) {
        let output = self.run_unchecked(arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            message.contains(expected_message),
            "{arguments}: expected {expected_message:?} in {message:?}"
        );
        assert_eq!(output.status.code(), Some(REJECTED_EXIT_CODE), "{arguments}");
    }

    fn write_file(&self, relative_path: &str, contents: impl AsRef<[u8]>) {
        let path = self.resolve_path(relative_path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn remove_directory(&self, relative_path: &str) {
        fs::remove_dir_all(self.resolve_path(relative_path)).unwrap();
    }

    fn read_json(&self, relative_path: &str) -> Value {
        serde_json::from_slice(&fs::read(self.resolve_path(relative_path)).unwrap()).unwrap()
    }

    fn read_query_id(&self, query: &str) -> String {
        self.read_json(&format!("{query}/metadata"))["id"].as_str().unwrap().to_owned()
    }

    fn list_sink_log(&self, sink: &str) -> String {
        let entries = fs::read_dir(self.resolve_path(sink).join("_spark_metadata")).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names.join(" ")
    }
}

#[test]
fn checkpoint_with_a_missing_store_is_not_copied() {
    for release in RELEASES {
        let workspace = Workspace::new(release);
        for (query, removed_path, expected_message) in [
            ("snapshots", "state/0/1", "no state in state/0/1, which batch 5 needs"),
            ("snapshots", "state", "has no state/ directory"),
            ("young", "state/0/0", "no state in state/0/0,"),
            ("hdfs-backed", "state/0/1", "no state in state/0/1,"),
            ("changelog", "state/0", "no state in state/0,"),
            ("join", "state/0/1/left-keyToNumValues", "no state in state/0/1/left-keyToNumValues,"),
            ("join", "state/0/0/left-keyToNumValues", "no state in state/0/0/left-keyToNumValues,"),
        ] {
            workspace.remove_directory(&format!("live/{query}/{removed_path}"));
            workspace.assert_rejected(&format!("archive copy archive live/{query} --id=a"), expected_message);
            assert!(!workspace.resolve_path("archive/snapshots/a/manifest.json").exists());
        }
    }
}

#[test]
fn operator_that_only_the_commit_log_names_is_required() {
    let workspace = Workspace::new("4.3.0");
    let commit = fs::read_to_string(workspace.resolve_path("live/format-2/commits/5")).unwrap();
    workspace.write_file("live/format-2/commits/5", commit.replace(r#"{"0":"#, r#"{"1":[["a"],["b"]],"0":"#));
    workspace.assert_rejected("archive copy archive live/format-2 --id=a", "no state in state/1,");
}

#[test]
fn operator_without_a_key_needs_only_partition_0() {
    let global_limit = r#"[{"name":"key","type":"void","nullable":true,"metadata":{}}]"#;
    for fields in [global_limit, "[]"] {
        let workspace = Workspace::new("3.5.10");
        let key = format!(r#"{{"type":"struct","fields":{fields}}}"#);
        let length = u16::try_from(key.len()).unwrap().to_be_bytes();
        let schema = [b"\0\x02v2\0\0\0\x01", &length[..], key.as_bytes()].concat();
        workspace.write_file("live/snapshots/state/0/0/_metadata/schema", schema);
        workspace.remove_directory("live/snapshots/state/0/1");
        workspace.run_command("archive copy archive live/snapshots --id=a");
        workspace.run_command("archive restore archive --into=new --accept-rewind");
    }
}

#[test]
fn stored_snapshot_with_a_missing_partition_is_not_restored() {
    let workspace = Workspace::new("4.3.0");
    workspace.run_command("archive copy archive live/snapshots --id=a");
    let mut manifest = workspace.read_json("archive/snapshots/a/manifest.json");
    let files = manifest["parts"][0]["files"].as_array_mut().unwrap();
    files.retain(|file| !file["path"].as_str().unwrap().starts_with("state/0/1/"));
    workspace.write_file("archive/snapshots/a/manifest.json", manifest.to_string());
    workspace.assert_rejected("archive restore archive --into=new --accept-rewind", "no state in state/0/1,");
    assert!(!workspace.resolve_path("new").exists());
}

#[test]
fn each_restore_assigns_a_new_query_id_and_a_retry_keeps_it() {
    let workspace = Workspace::new("4.3.0");
    workspace.run_command("archive copy archive live/snapshots live/join --id=a");
    let restore_queries = || {
        workspace.run_command("archive restore archive --into=new --accept-rewind");
        ["new/snapshots", "new/join"].map(|query| workspace.read_query_id(query))
    };
    let first_ids = restore_queries();
    assert_eq!(restore_queries(), first_ids);

    // The first attempt was interrupted before it wrote the offset log.
    let snapshot_uri =
        format!("file:{}", workspace.resolve_path("archive/snapshots/a").canonicalize().unwrap().display());
    workspace.write_file("new/_statestore-restoring", &snapshot_uri);
    workspace.remove_directory("new/join/offsets");
    assert_eq!(restore_queries(), first_ids);

    // An interrupted restore by release 0.1.0 left the original id.
    workspace.write_file("new/_statestore-restoring", &snapshot_uri);
    fs::copy(workspace.resolve_path("live/join/metadata"), workspace.resolve_path("new/join/metadata"))
        .unwrap();
    assert_ne!(restore_queries()[1], workspace.read_query_id("live/join"));

    workspace.run_command("archive copy second-archive new/join --id=a");
    workspace.run_command("archive restore second-archive --into=chained --accept-rewind");
    workspace.remove_directory("new");
    let other_ids = ["live/snapshots", "live/join", "chained"].map(|query| workspace.read_query_id(query));
    let ids =
        std::collections::BTreeSet::from_iter([&first_ids[..], &restore_queries(), &other_ids].concat());
    assert_eq!(ids.len(), 7, "{ids:?}");
}

#[test]
fn restore_writes_the_log_of_each_file_sink_and_is_idempotent() {
    let workspace = Workspace::new("4.3.0");
    workspace.run_command("archive copy archive live/snapshots live/join --id=a");
    let restore_arguments = "archive restore archive --into=first/_checkpoint --accept-rewind \
                   --file-sink=join=first --file-sink=snapshots=./day=2";
    workspace.run_command(restore_arguments);
    fs::remove_file(workspace.resolve_path("first/_spark_metadata/5")).unwrap();
    let output = workspace.run_command(restore_arguments);
    assert!(output.contains(r#".option("path", "file:/"#) && output.contains("/day=2\")"), "{output}");
    for sink in ["first", "day=2"] {
        assert_eq!(workspace.list_sink_log(sink), "-1.compact -11.compact 0 1 2 3 4 5");
    }
}

#[test]
fn restore_writes_nothing_to_a_file_sink_that_is_in_use_or_ambiguous() {
    let workspace = Workspace::new("4.3.0");
    workspace.run_command("archive copy archive live/snapshots live/join --id=a");
    workspace.write_file("data/day=1/part-0.csv", "1");
    workspace.write_file("logged/_spark_metadata/0", "v1\n{}");
    workspace.write_file("ahead/_spark_metadata/6", "v1");
    let assert_sink_rejected = |sinks: &str, expected_message| {
        let restore = format!("archive restore archive --into=new --accept-rewind --file-sink={sinks}");
        workspace.assert_rejected(&restore, expected_message);
    };
    assert_sink_rejected("join=data", "is not empty (found day=1)");
    assert_sink_rejected("join=logged", "is not empty (found _spark_metadata/0)");
    assert_sink_rejected("join=archive/sink", "overlaps");
    assert_sink_rejected("join=new/sink", "overlaps");
    assert_sink_rejected("join=sink --file-sink=snapshots=sink", "overlaps");
    assert!(!workspace.resolve_path("new").exists());

    assert_sink_rejected("snapshots=sink --file-sink=join=ahead", "has the log entry 6");
    assert_sink_rejected("sink", "must name its query, one of: snapshots, join");
    assert_sink_rejected("other=sink", "names the query other");
    assert!(
        !workspace.resolve_path("sink").exists() && !workspace.resolve_path("data/_spark_metadata").exists()
    );
    assert_eq!([workspace.list_sink_log("logged"), workspace.list_sink_log("ahead")], ["0", "6"]);
}

#[test]
fn prefetch_ignores_an_archive_beside_a_query() {
    let workspace = Workspace::new("4.3.0");
    workspace.run_command("archive copy archive live/snapshots --id=a");
    fs::rename(workspace.resolve_path("live/snapshots"), workspace.resolve_path("archive/query")).unwrap();
    let assert_one_query = || {
        workspace.run_command("prefetch archive --into=cache");
        assert!(!workspace.run_command("inspect archive --output=json").contains("archive/snapshots"));
    };
    assert_one_query();

    // The first snapshot is still being copied.
    let manifest = workspace.read_json("archive/snapshots/a/manifest.json");
    fs::remove_file(workspace.resolve_path("archive/snapshots/a/manifest.json")).unwrap();
    assert_one_query();

    // Release 0.1.0 wrote only the manifest.
    workspace.write_file("archive/snapshots/a/manifest.json", manifest.to_string());
    fs::remove_file(workspace.resolve_path("archive/snapshots/a/statestore.json")).unwrap();
    assert_one_query();
}

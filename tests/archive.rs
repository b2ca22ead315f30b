//! Tests snapshots in a local directory, taken from checkpoints that Flink and Spark wrote.
#![cfg(test)]

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    task::Poll,
};

use futures::future::poll_fn;
use statestore::{
    api::EngineKind,
    archive::{Archive, ArchiveError, ArchiveResult, Manifest, SnapshotOptions, SnapshotSelector},
    protocol::SnapshotReport,
    store::{Location, Stores},
};

struct StoreFixture {
    root: tempfile::TempDir,
    stores: Stores,
}

impl StoreFixture {
    /// Extracts the queries of the Spark `release` into `live/`. Each query has committed batch 5 and written
    /// the state of batch 6.
    fn new(release: &str) -> Self {
        let fixture = Self { root: tempfile::tempdir().unwrap(), stores: Stores::default() };
        let queries = fs::File::open(format!("tests/fixtures/spark/{release}.zip")).unwrap();
        zip::ZipArchive::new(queries).unwrap().extract(fixture.resolve_path("live")).unwrap();
        fixture
    }

    fn resolve_path(&self, relative_path: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(relative_path)
    }

    fn resolve_location(&self, relative_path: &str) -> Location {
        self.resolve_path(relative_path).to_str().unwrap().parse().unwrap()
    }

    fn open_archive(&self) -> Archive<'_> {
        Archive::new(&self.stores, self.resolve_location("archive")).unwrap()
    }

    async fn take_snapshot(&self, id: &str, queries: &[&str]) -> ArchiveResult<SnapshotReport> {
        let queries: Vec<_> =
            queries.iter().map(|query| self.resolve_location(&format!("live/{query}"))).collect();
        self.open_archive().take_snapshot(&build_options(id), EngineKind::Spark, &queries).await
    }

    async fn restore_snapshot(&self, name: &str, target: &str) -> ArchiveResult<SnapshotReport> {
        self.open_archive()
            .restore_snapshot(
                &SnapshotSelector { name: Some(name.into()), before: None },
                Some(&self.resolve_location(target)),
            )
            .await
    }

    async fn prune_snapshots(&self, ids: &[&str]) -> ArchiveResult<Vec<String>> {
        let ids: Vec<_> = ids.iter().map(|id| (*id).to_owned()).collect();
        Ok(self.open_archive().prune_snapshots(&ids, &[]).await?.kept.into_keys().collect())
    }

    async fn list_complete_ids(&self) -> Vec<String> {
        let ids_by_directory = self.open_archive().read_manifests(|id, _| id.to_owned()).await.unwrap();
        ids_by_directory.into_values().filter_map(Result::unwrap).collect()
    }

    fn read_files(&self, relative_path: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        fn collect_files(root: &Path, directory: &Path, files: &mut BTreeMap<PathBuf, Vec<u8>>) {
            for path in fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path()) {
                match fs::read(&path) {
                    Ok(bytes) => drop(files.insert(path.strip_prefix(root).unwrap().to_owned(), bytes)),
                    Err(_) => collect_files(root, &path, files),
                }
            }
        }
        let mut files = BTreeMap::new();
        collect_files(&self.resolve_path(relative_path), &self.resolve_path(relative_path), &mut files);
        files
    }

    /// Writes a native Flink savepoint and adopts it as the snapshot `id`. Each state file is `missing_bytes`
    /// shorter than the size that `_metadata` records.
    async fn adopt_savepoint(&self, id: &str, missing_bytes: u64) -> ArchiveResult<SnapshotReport> {
        let (savepoint_fixture, directory) =
            ("tests/fixtures/flink/2.3.0-native-savepoint", format!("archive/snapshots/{id}/savepoint"));
        fs::create_dir_all(self.resolve_path(&directory)).unwrap();
        fs::copy(format!("{savepoint_fixture}/_metadata"), self.resolve_path(&directory).join("_metadata"))
            .unwrap();
        for line in fs::read_to_string(format!("{savepoint_fixture}/files")).unwrap().lines() {
            let (size, path) = line.split_once(' ').unwrap();
            let file =
                fs::File::create(self.resolve_path(&directory).join(Path::new(path).file_name().unwrap()))
                    .unwrap();
            file.set_len(size.parse::<u64>().unwrap() - missing_bytes).unwrap();
        }
        self.open_archive()
            .take_snapshot(&build_options(id), EngineKind::Flink, &[self.resolve_location(&directory)])
            .await
    }
}

fn is_query_metadata(path: &Path) -> bool {
    path.ends_with("metadata") && !path.ends_with("_metadata/metadata")
}

fn build_options(id: &str) -> SnapshotOptions {
    SnapshotOptions { id: id.into(), name: None, nodes: 1, with_idle: false }
}

fn expect_permanent_error<T: std::fmt::Debug>(result: ArchiveResult<T>) -> String {
    let error = result.unwrap_err();
    assert!(matches!(error, ArchiveError::Permanent(_)), "{error:#}");
    format!("{error:#}")
}

#[tokio::test]
async fn restored_query_has_every_file_that_spark_reads_and_no_later_batch() {
    for release in ["3.5.10", "4.0.5", "4.1.4", "4.3.0"] {
        let fixture = StoreFixture::new(release);
        let reads = fs::read_to_string(fixture.resolve_path("live/reads")).unwrap();
        let mut queries: Vec<_> = reads.lines().map(|line| line.split('/').next().unwrap()).collect();
        queries.sort_unstable();
        queries.dedup();
        fixture.take_snapshot("a", &queries).await.unwrap();
        let live = fixture.read_files("live");
        fs::remove_dir_all(fixture.resolve_path("live")).unwrap();
        fixture.restore_snapshot("a", "new").await.unwrap();

        let restored = fixture.read_files("new");
        // A restore changes only the query's id.
        assert!(restored.iter().all(|(path, bytes)| (live[path] == *bytes) != is_query_metadata(path)));
        let is_schema =
            |path: &&PathBuf| path.to_str().unwrap().contains("/_") && !path.ends_with("_metadata/v2/6");
        let required_paths = reads.lines().filter(|line| !line.ends_with(".crc")).map(PathBuf::from);
        let log_paths = queries.iter().flat_map(|query| {
            ["metadata", "offsets/4", "offsets/5", "commits/5", "sources/0/0"]
                .map(|log_file| Path::new(query).join(log_file))
        });
        for path in required_paths.chain(log_paths).chain(live.keys().filter(is_schema).cloned()) {
            assert!(restored.contains_key(&path), "{release}: {}", path.display());
        }
        assert!(!restored.keys().any(|path| path.ends_with("offsets/6") || path.ends_with("7.changelog")));
    }
}

#[tokio::test]
async fn idle_query_stays_in_snapshots_until_its_state_is_deleted() {
    let fixture = StoreFixture::new("4.3.0");
    for query in ["snapshots", "join"] {
        fs::create_dir(fixture.resolve_path(query)).unwrap();
        fs::rename(
            fixture.resolve_path(&format!("live/{query}")),
            fixture.resolve_path(&format!("{query}/chk")),
        )
        .unwrap();
    }
    let take_snapshot = async |id, queries: &[&str]| {
        let (options, queries) = (
            SnapshotOptions { with_idle: true, ..build_options(id) },
            Vec::from_iter(queries.iter().map(|query| fixture.resolve_location(query))),
        );
        let report =
            fixture.open_archive().take_snapshot(&options, EngineKind::Spark, &queries).await.unwrap();
        Vec::from_iter(report.parts.into_iter().map(|(name, _)| name))
    };
    take_snapshot("a", &["snapshots/chk", "join/chk"]).await;
    assert_eq!(take_snapshot("b", &["join/chk"]).await, ["join-chk", "snapshots-chk"]);
    assert_eq!(take_snapshot("moved", &["live/changelog"]).await, ["changelog"]);
    fs::remove_dir_all(fixture.resolve_path("snapshots/chk/state")).unwrap();
    assert_eq!(take_snapshot("c", &["join/chk"]).await, ["chk"]);
}

#[tokio::test]
async fn pooled_sst_is_deleted_with_the_last_snapshot_that_references_it() {
    let fixture = StoreFixture::new("4.3.0");
    let first = fixture.take_snapshot("a", &["snapshots"]).await.unwrap();
    let pool = fixture.read_files("archive/pool");
    let second = fixture.take_snapshot("b", &["snapshots"]).await.unwrap();
    assert_eq!(
        first.copied_bytes - second.copied_bytes,
        pool.values().map(|content| content.len() as u64).sum::<u64>()
    );
    fixture.take_snapshot("c", &["changelog"]).await.unwrap();

    fixture.prune_snapshots(&["a"]).await.unwrap();
    fixture.restore_snapshot("b", "new").await.unwrap();
    fixture.prune_snapshots(&["b"]).await.unwrap();
    assert!(
        !pool.is_empty() && fixture.read_files("archive/pool").keys().all(|name| !pool.contains_key(name))
    );
    assert_eq!(fixture.prune_snapshots(&["c"]).await.unwrap(), ["c"]);
    fixture.restore_snapshot("c", "last").await.unwrap();
}

#[tokio::test]
async fn restore_rejects_a_used_target_or_a_corrupt_snapshot_without_writing() {
    let fixture = StoreFixture::new("4.3.0");
    fixture.take_snapshot("a", &["snapshots"]).await.unwrap();
    let live = fixture.read_files("live");
    assert!(
        expect_permanent_error(fixture.restore_snapshot("a", "live/snapshots").await)
            .contains("is not empty")
    );
    assert!(expect_permanent_error(fixture.restore_snapshot("a", "archive/new").await).contains("overlaps"));
    assert!(
        expect_permanent_error(fixture.restore_snapshot("b", "new").await)
            .contains("no complete snapshot named b")
    );
    let (sst, _) = fixture.read_files("archive/pool").pop_first().unwrap();
    fs::write(fixture.resolve_path("archive/pool").join(sst), "cut").unwrap();
    assert!(expect_permanent_error(fixture.restore_snapshot("a", "new").await).contains("has 3 bytes"));
    assert!(fixture.read_files("live") == live && fixture.read_files("new").is_empty());
}

#[tokio::test]
async fn restore_selects_the_newest_snapshot_optionally_before_a_time() {
    let fixture = StoreFixture::new("4.3.0");
    fixture.take_snapshot("z", &["snapshots"]).await.unwrap();
    let later = fixture.take_snapshot("a", &["snapshots"]).await.unwrap();
    for (before, expected_id) in [(None, "a"), (Some(later.created_at), "z")] {
        let restored = fixture
            .open_archive()
            .restore_snapshot(
                &SnapshotSelector { name: None, before },
                Some(&fixture.resolve_location(expected_id)),
            )
            .await;
        assert_eq!(restored.unwrap().id, expected_id);
    }
}

#[tokio::test]
async fn manifest_with_a_newer_version_stops_prune_before_any_deletion() {
    let fixture = StoreFixture::new("4.3.0");
    fixture.take_snapshot("a", &["snapshots"]).await.unwrap();
    fs::write(fixture.resolve_path("archive/snapshots/a/manifest.json"), r#"{"version": 2}"#).unwrap();
    let before = fixture.read_files("archive");
    assert!(expect_permanent_error(fixture.prune_snapshots(&[]).await).contains("the manifest version is 2"));
    assert!(fixture.read_files("archive") == before);
}

#[test]
fn manifest_version_1_is_parsed() {
    let text = r#"{"version":1,"name":"a","engine":"Spark","takenAt":"2027-01-05T12:00:00Z","nodes":2,"hasRocksdbFiles":true,
        "parts":[{"folder":"q","checkpoint":5,"files":[{"path":"metadata","size":45},{"path":"state/0/0/SSTs/8.sst","size":900,"pooled":true}]}]}"#;
    let manifest = Manifest::parse(text.as_bytes()).unwrap();
    assert_eq!(manifest.files().map(|file| file.get_pool_name()).collect::<Vec<_>>(), [None, Some("8.sst")]);
    assert_eq!(manifest.to_report("a").total_bytes, 945);
}

#[tokio::test]
async fn adopt_requires_a_complete_savepoint_and_prune_keeps_one_that_a_restore_selected() {
    let fixture = StoreFixture::new("3.5.10");
    assert!(expect_permanent_error(fixture.adopt_savepoint("a", 1).await).contains("truncated"));
    assert!(fixture.list_complete_ids().await.is_empty());
    let abandoned = fixture.resolve_path("archive/snapshots/a/savepoint-7ec6a5-000000000000");
    fs::create_dir_all(&abandoned).unwrap();
    fs::write(abandoned.join("71d86910-cca1-4b83-a114-aff09598688d"), "state").unwrap();
    assert!(fixture.adopt_savepoint("a", 0).await.unwrap().has_rocksdb_files);
    assert!(!abandoned.exists());

    fixture.open_archive().restore_snapshot(&SnapshotSelector::default(), None).await.unwrap();
    fixture.adopt_savepoint("b", 0).await.unwrap();
    assert_eq!(fixture.prune_snapshots(&["a"]).await.unwrap(), ["a"]);
    assert_eq!(fixture.list_complete_ids().await, ["a", "b"]);
}

#[tokio::test]
async fn prune_and_copy_wait_for_each_others_lease() {
    let fixture = StoreFixture::new("4.3.0");
    let timeout = std::time::Duration::from_millis(300);
    let lease = &format!("archive/leases/Pruning-{:032x}", 1);
    fs::create_dir_all(fixture.resolve_path("archive/leases")).unwrap();
    fs::write(fixture.resolve_path(lease), "").unwrap();
    assert!(tokio::time::timeout(timeout, fixture.take_snapshot("a", &["snapshots"])).await.is_err());
    assert!(fixture.read_files("archive/snapshots").is_empty());
    // The cancelled snapshot left its lease behind, as a killed process does.
    fs::remove_file(fixture.resolve_path(lease)).unwrap();
    assert!(tokio::time::timeout(timeout, fixture.prune_snapshots(&[])).await.is_err());
    for lease in fs::read_dir(fixture.resolve_path("archive/leases")).unwrap() {
        fs::File::open(lease.unwrap().path()).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    fixture.prune_snapshots(&[]).await.unwrap();
}

/// Polls `operation` at most `max_polls` times and then drops it. Returns whether it completed.
fn run_until_interrupted<T>(
    fixture: &StoreFixture,
    max_polls: usize,
    operation: impl Future<Output = ArchiveResult<T>>,
) -> bool {
    let (mut operation, mut polls) = (Box::pin(operation), 0..max_polls);
    let output = block_on(poll_fn(|context| match polls.next() {
        Some(_) => operation.as_mut().poll(context).map(|result| Some(result.unwrap())),
        None => Poll::Ready(None),
    }));
    fs::remove_dir_all(fixture.resolve_path("archive/leases")).ok();
    for entry in fs::read_dir(fixture.resolve_path("restored")).into_iter().flatten().map(Result::unwrap) {
        if entry.file_name().to_string_lossy().starts_with("_statestore-lease-") {
            fs::remove_file(entry.path()).unwrap();
        }
    }
    output.is_some()
}

fn block_on<T>(operation: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(1)
        .build()
        .unwrap()
        .block_on(operation)
}

#[test]
fn interruption_at_any_step_neither_corrupts_nor_loses_a_snapshot() {
    let fixture = StoreFixture::new("4.3.0");
    block_on(fixture.take_snapshot("kept", &["changelog"])).unwrap();
    let read_data = || [fixture.read_files("archive/snapshots"), fixture.read_files("archive/pool")];
    let expected_data = read_data();
    let last_checked = std::cell::RefCell::new(BTreeMap::new());
    let assert_snapshots_restorable = || {
        // Most steps only read, so skip the check if no file has changed.
        let files = fixture.read_files("archive");
        if last_checked.replace(files.clone()) == files {
            return;
        }
        let complete_ids = block_on(fixture.list_complete_ids());
        assert!(complete_ids.contains(&"kept".to_owned()));
        for id in complete_ids {
            fs::remove_dir_all(fixture.resolve_path("checked")).ok();
            block_on(fixture.restore_snapshot(&id, "checked")).unwrap();
        }
    };
    let steps = (1..).take_while(|max_polls| {
        !run_until_interrupted(&fixture, *max_polls, fixture.take_snapshot("new", &["snapshots"]))
    });
    assert!(steps.inspect(|_| assert_snapshots_restorable()).count() > 3);
    let steps = (1..).take_while(|max_polls| {
        !run_until_interrupted(&fixture, *max_polls, fixture.restore_snapshot("new", "restored"))
    });
    assert!(steps.count() > 3);
    last_checked.take();
    assert_snapshots_restorable();
    let [restored, checked] = ["restored", "checked"].map(|directory| {
        let mut files = fixture.read_files(directory);
        assert!(files.remove(Path::new("metadata")).is_some());
        files
    });
    assert!(restored == checked);
    let steps = (1..).take_while(|max_polls| {
        !run_until_interrupted(&fixture, *max_polls, fixture.prune_snapshots(&["new"]))
    });
    assert!(steps.inspect(|_| assert_snapshots_restorable()).count() > 3);
    assert!(read_data() == expected_data);
}

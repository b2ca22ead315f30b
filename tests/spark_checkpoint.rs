//! Tests the Spark checkpoint reader on checkpoints that Spark releases wrote (see fixtures/spark/generate).
#![cfg(test)]

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use statestore::{
    engine::{Checkpoint, CheckpointLocator, CheckpointOrder, FileKind, StateFile},
    prefetch::{
        self, PrefetchOptions,
        cache::{Cache, CacheKey},
    },
    store::{Location, Stores},
};

const SINGLE_PASS_OPTIONS: PrefetchOptions = PrefetchOptions {
    bandwidth: None,
    adaptive_bandwidth: false,
    await_assignment: false,
    follow: false,
    rocksdb_only: false,
    connection_count: 1,
    max_size: None,
    headroom_percent: 0,
    unreadable_timeout_seconds: None,
    on_demand: false,
    assigned_partitions: Vec::new(),
    restore_locations: Vec::new(),
    claimed_savepoints: Vec::new(),
};

/// The queries of one application. Each has committed batch 5, and written the state of batch 6.
struct Application(tempfile::TempDir);

impl Application {
    fn extract_fixture(release: &str) -> Self {
        let application = Self(tempfile::tempdir().unwrap());
        let archive = fs::File::open(format!("tests/fixtures/spark/{release}.zip")).unwrap();
        zip::ZipArchive::new(archive).unwrap().extract(application.resolve_path("queries")).unwrap();
        application
    }

    fn resolve_path(&self, relative_path: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(relative_path)
    }

    fn resolve_location(&self, query: &str) -> Location {
        Location::from_argument(self.resolve_path("queries").join(query).to_str().unwrap()).unwrap()
    }

    async fn read_checkpoints(&self, query: &str) -> anyhow::Result<Vec<Checkpoint>> {
        CheckpointLocator::new(self.resolve_location(query), CheckpointOrder::HighestNumber)
            .find_newest(&Stores::default(), None)
            .await
    }

    async fn list_files(&self, query: &str) -> Vec<StateFile> {
        self.read_checkpoints(query)
            .await
            .unwrap()
            .into_iter()
            .flat_map(|checkpoint| checkpoint.restore_set.files)
            .collect()
    }

    async fn run_prefetch(&self, query: &str) -> anyhow::Result<()> {
        prefetch::run(
            vec![self.resolve_location(query)],
            &self.resolve_path("cache"),
            SINGLE_PASS_OPTIONS,
            |_| {},
        )
        .await
        .map(drop)
    }

    fn has_cached(&self, file: &StateFile) -> bool {
        Cache::new(&self.resolve_path("cache")).get_object_path(CacheKey::from_name(&file.uri)).exists()
    }
}

fn get_local_path(file: &StateFile) -> &Path {
    Path::new(file.uri.strip_prefix("file:").unwrap())
}

#[tokio::test]
async fn reader_finds_the_files_that_spark_reads_on_restart() {
    for release in ["3.5.10", "4.0.5", "4.1.4", "4.3.0"] {
        let application = Application::extract_fixture(release);
        let (root, files) = (application.resolve_path("queries"), application.list_files("").await);
        let reads = fs::read_to_string(root.join("reads")).unwrap();
        let read_by_spark: BTreeSet<_> = reads.lines().map(|line| root.join(line)).collect();
        for file in &files {
            assert_eq!(fs::metadata(get_local_path(file)).unwrap().len(), file.extent.size(), "{}", file.uri);
        }
        // The reader lists the checksum file of each state file, although some releases do not open it.
        let is_compared = |file: &&StateFile| {
            file.kind != FileKind::Checksum || read_by_spark.contains(get_local_path(file))
        };
        let listed_paths: BTreeSet<_> =
            files.iter().filter(is_compared).map(|file| get_local_path(file).to_owned()).collect();
        let differences: Vec<_> = listed_paths.symmetric_difference(&read_by_spark).collect();
        assert!(listed_paths.len() > 50 && differences.is_empty(), "{release}: {differences:#?}");
    }
}

#[tokio::test]
async fn reader_reports_the_batch_format_and_provider_of_each_query() {
    let application = Application::extract_fixture("4.3.0");
    let queries = application.read_checkpoints("").await.unwrap();
    assert_eq!(queries.len(), 7);
    for Checkpoint { metadata, restore_set, unsupported_reason, .. } in queries {
        let name = metadata.parent().parent().path.filename().unwrap().to_owned();
        assert_eq!(
            (restore_set.checkpoint_id, restore_set.format_version == 2),
            (5, name.starts_with("format-2")),
            "{name}"
        );
        assert_eq!(unsupported_reason.is_some(), name == "hdfs-backed", "{name}");
    }
    assert!(application.run_prefetch("hdfs-backed").await.unwrap_err().to_string().contains("HDFS-backed"));
}

#[tokio::test]
async fn files_that_spark_can_overwrite_are_not_cached() {
    let application = Application::extract_fixture("4.3.0");
    application.run_prefetch("").await.unwrap();
    for file in application.list_files("").await {
        let is_written_once = file.kind == FileKind::Sst || file.uri.contains("/format-2");
        assert_eq!(application.has_cached(&file), is_written_once, "{}", file.uri);
    }
}

#[tokio::test]
async fn overwritten_zip_is_read_again() {
    let (application, stores) = (Application::extract_fixture("4.3.0"), Stores::default());
    let mut locator =
        CheckpointLocator::new(application.resolve_location("snapshots"), CheckpointOrder::LastWritten);
    let before = locator.find_newest(&stores, None).await.unwrap();
    assert_eq!(locator.find_newest(&stores, None).await.unwrap(), before);

    let store = application.resolve_path("queries/snapshots/state/0/0");
    fs::rename(store.join("7.zip"), store.join("6.zip")).unwrap();
    let after = locator.find_newest(&stores, None).await.unwrap();
    let list_ssts = |checkpoints: &[Checkpoint]| {
        checkpoints[0]
            .restore_set
            .files
            .iter()
            .filter(|file| file.kind == FileKind::Sst)
            .cloned()
            .collect::<Vec<_>>()
    };
    assert_ne!(list_ssts(&after), list_ssts(&before));
    assert_eq!(after, application.read_checkpoints("snapshots").await.unwrap());
}

#[tokio::test]
async fn corrupt_batch_is_reported_instead_of_using_an_older_batch() {
    let application = Application::extract_fixture("4.3.0");
    let read_error = async |query| format!("{:#}", application.read_checkpoints(query).await.unwrap_err());
    fs::remove_file(application.resolve_path("queries/young/state/0/1/6.changelog")).unwrap();
    assert!(
        read_error("young").await.ends_with("young/state/0/1 has no file for version 6, which batch 5 needs")
    );
    fs::write(application.resolve_path("queries/snapshots/state/0/0/6.zip"), "PK").unwrap();
    assert!(read_error("snapshots").await.contains("snapshots/state/0/0/6.zip: invalid Zip archive"));
    fs::remove_dir_all(application.resolve_path("queries/join/commits")).unwrap();
    assert!(read_error("join").await.contains("has no complete checkpoint"));
}

#[tokio::test]
async fn follower_caches_its_assigned_partition_and_all_of_a_requested_partition() {
    let application = Application::extract_fixture("4.3.0");
    let (query, files) =
        (application.resolve_location("snapshots"), application.list_files("snapshots").await);
    let list_ssts =
        |partition| files.iter().filter(move |file| file.kind == FileKind::Sst && file.subtask == partition);
    let wait_until_cached = async |partition| {
        while !list_ssts(partition).all(|file| application.has_cached(file)) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let scenario = async {
        wait_until_cached(0).await;
        assert!(list_ssts(1).count() > 1 && !list_ssts(1).any(|file| application.has_cached(file)));
        let requested_uri = &list_ssts(1).next().unwrap().uri;
        let object = Cache::new(&application.resolve_path("cache"))
            .get_object_path(CacheKey::from_name(requested_uri));
        fs::write(application.resolve_path("cache/wanted").join(object.file_name().unwrap()), requested_uri)
            .unwrap();
        wait_until_cached(1).await;
    };
    let options = PrefetchOptions {
        follow: true,
        on_demand: true,
        assigned_partitions: vec![format!("{query}/state/0/0")],
        ..SINGLE_PASS_OPTIONS
    };
    let cache = application.resolve_path("cache");
    tokio::select! {
        follower_result = prefetch::run(vec![query.clone()], &cache, options, |_| {}) => panic!("{follower_result:?}"),
        scenario_result = tokio::time::timeout(Duration::from_secs(30), scenario) => scenario_result.unwrap(),
    }
}

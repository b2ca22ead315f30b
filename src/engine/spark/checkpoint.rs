//! Finds Spark's queries, and the files that each query's executors read to resume from its newest committed
//! batch.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use object_store::{Error, ObjectStore, ObjectStoreExt};

use super::{
    layout::{COMMITS, LOGS, OFFSETS, SSTS, STATE, parse_partition_directory},
    records::{Commit, Snapshot},
    versions::{self, Provider, VersionFile},
};
use crate::{
    api::{EngineKind, names::SNAPSHOTS_DIRECTORY},
    engine::{
        Checkpoint, CheckpointReader, CheckpointSearch, Extent, FileKind, PartitionScope, RestoreSet,
        StateFile, SubtaskId,
    },
    store::{DirectoryListing, Location, StoreError, convert_store_error, read_body},
};

const MAX_SEARCH_DEPTH: usize = 3;
const MAX_SEARCHED_DIRECTORIES: usize = 1000;
const MAX_SNAPSHOTS_PROBED: usize = 16;
/// The files that identify a snapshot's directory: once it is complete, and from its first write on.
const SNAPSHOT_MARKERS: [&str; 2] = ["manifest.json", "statestore.json"];
const MAX_RECORD_MIB: u64 = 64;
const MAX_CONCURRENT_REQUESTS: usize = 16;
const HDFS_BACKED_REASON: &str =
    "the query's state is in Spark's HDFS-backed provider, which has no RocksDB files";

/// Parsed snapshots by URI and ETag. The ETag is part of the key because Spark may overwrite a zip.
type SnapshotCache = HashMap<(String, String), Arc<Snapshot>>;

#[derive(Default)]
pub struct QueryLocator {
    snapshots: SnapshotCache,
}

/// One RocksDB instance.
struct StateStore {
    operator: u32,
    partition: u32,
    /// `None` for an operator's only store.
    name: Option<String>,
    directory: DirectoryListing,
}

#[async_trait]
impl CheckpointReader for QueryLocator {
    /// Returns a checkpoint for each query at or below the searched location that has committed a batch.
    async fn find_newest(&mut self, search: &CheckpointSearch<'_>) -> Result<Vec<Checkpoint>> {
        let (mut checkpoints, mut used) = (Vec::new(), Self::default());
        for query in find_queries(search.store, search.listing, search.is_job_directory).await? {
            checkpoints.extend(self.read_query(search.store, &query, search.scope, &mut used).await?);
        }
        // Evicts the snapshots that no query uses any more.
        *self = used;
        Ok(checkpoints)
    }
}

/// Returns whether `checkpoint` is still the newest entry of its query's commit log.
pub async fn is_latest_commit(store: &dyn ObjectStore, checkpoint: &Checkpoint) -> Result<bool> {
    let commits = DirectoryListing::list(store, &checkpoint.metadata.parent()).await?;
    let newest_batch = commits.files.keys().filter_map(|name| name.parse::<i64>().ok()).max();
    Ok(newest_batch == Some(checkpoint.restore_set.checkpoint_id))
}

impl QueryLocator {
    async fn read_query(
        &self,
        store: &dyn ObjectStore,
        query: &Location,
        scope: PartitionScope<'_>,
        used: &mut Self,
    ) -> Result<Option<Checkpoint>> {
        // The commit log is listed before the stores, so that they contain at least the committed version.
        let commit_log = DirectoryListing::list(store, &query.child(COMMITS)).await?;
        let batches = commit_log.files.keys().filter_map(|name| name.parse::<i64>().ok());
        let Some(batch) = batches.filter(|batch| *batch >= 0).max() else { return Ok(None) };
        let (target_version, metadata) =
            (batch.unsigned_abs() + 1, commit_log.location.child(&batch.to_string()));
        let newest_commit = read_record(store, &metadata, Commit::parse).await?;
        let format_version = newest_commit.checkpoint_format();

        let mut stores = list_state_stores(store, query, scope).await?;
        stores.retain(|state| !state.list_version_files().is_empty());
        let mut ambiguous_versions: BTreeSet<_> = stores
            .iter()
            .flat_map(|state| versions::find_ambiguous_versions(&state.list_version_files(), target_version))
            .collect();
        // If Spark has purged a version's commit, the files of all attempts at that version are kept.
        ambiguous_versions.retain(|version| {
            *version != target_version && commit_log.files.contains_key(&(version - 1).to_string())
        });
        let read_commit = async |version: u64| {
            let location = commit_log.location.child(&(version - 1).to_string());
            anyhow::Ok((version, read_record(store, &location, Commit::parse).await?))
        };
        let mut commits: HashMap<_, _> =
            run_concurrently(ambiguous_versions.into_iter().map(read_commit)).await?.into_iter().collect();
        commits.insert(target_version, newest_commit);

        let mut files = Vec::new();
        for (store_files, snapshots) in run_concurrently(
            stores.iter().map(|state| self.read_store(store, state, target_version, &commits)),
        )
        .await?
        {
            files.extend(store_files);
            used.snapshots.extend(snapshots);
        }
        let unsupported_reason =
            files.iter().any(|file| file.kind == FileKind::KeyedState).then_some(HDFS_BACKED_REASON);
        let partitions = group_stores_by_partition(query, scope, &stores);
        let restore_set =
            RestoreSet { checkpoint_id: batch, format_version, files, partitions, ..RestoreSet::default() };
        Ok(Some(Checkpoint { engine: EngineKind::Spark, metadata, restore_set, unsupported_reason }))
    }

    async fn read_store(
        &self,
        store: &dyn ObjectStore,
        state: &StateStore,
        target_version: u64,
        commits: &HashMap<u64, Commit>,
    ) -> Result<(Vec<StateFile>, SnapshotCache)> {
        let DirectoryListing { location, files: listed, .. } = &state.directory;
        let is_uncommitted = |file: &VersionFile| {
            let attempt = commits.get(&file.version).zip(file.id);
            attempt.is_some_and(|(commit, id)| !commit.has_store_id(state.operator, state.partition, id))
        };
        let loaded =
            versions::select_files_to_load(&state.list_version_files(), target_version, is_uncommitted)
                .map_err(|missing_version| {
                    StoreError::new_not_found(format!(
                        "{location} has no file for version {missing_version}, which batch {} needs",
                        target_version - 1
                    ))
                })?;

        let (mut files, mut snapshots) = (Vec::new(), SnapshotCache::new());
        for file in loaded {
            let kind = match (file.provider, file.is_snapshot) {
                (Provider::RocksDb, true) => FileKind::Snapshot,
                (Provider::RocksDb, false) => FileKind::Changelog,
                (Provider::HdfsBacked, _) => FileKind::KeyedState,
            };
            for (name, kind) in
                [(file.name.to_owned(), kind), (format!("{}.crc", file.name), FileKind::Checksum)]
            {
                let found = listed
                    .get(&name)
                    .map(|object| state.build_state_file(location.child(&name), object.size, kind));
                files.extend(found.map(|found| StateFile { may_change: file.id.is_none(), ..found }));
            }
            if kind == FileKind::Snapshot {
                let zip = location.child(file.name);
                let key =
                    listed.get(file.name).and_then(|object| Some((zip.to_string(), object.e_tag.clone()?)));
                let snapshot = match key.as_ref().and_then(|key| self.snapshots.get(key)) {
                    Some(cached) => cached.clone(),
                    None => Arc::new(read_record(store, &zip, Snapshot::parse).await?),
                };
                for (directory, kind, snapshot_files) in [
                    (SSTS, FileKind::Sst, &snapshot.sst_files),
                    (LOGS, FileKind::RocksdbOther, &snapshot.log_files),
                ] {
                    files.extend(snapshot_files.iter().map(|file| {
                        state.build_state_file(location.child(directory).child(&file.name), file.size, kind)
                    }));
                }
                snapshots.extend(key.map(|key| (key, snapshot)));
            }
        }
        Ok((files, snapshots))
    }
}

impl StateStore {
    fn list_version_files(&self) -> Vec<VersionFile<'_>> {
        self.directory.files.keys().filter_map(|name| VersionFile::parse(name)).collect()
    }

    fn format_operator(&self) -> String {
        self.name.as_ref().map_or(self.operator.to_string(), |name| format!("{}/{name}", self.operator))
    }

    fn build_state_file(&self, location: Location, size: u64, kind: FileKind) -> StateFile {
        StateFile {
            uri: location.to_string(),
            extent: Extent::Whole(size),
            kind,
            may_change: false,
            operator: self.format_operator(),
            subtask: self.partition,
        }
    }
}

/// Returns `RestoreSet::partitions` for the partitions of `query` in `scope`.
fn group_stores_by_partition(
    query: &Location,
    scope: PartitionScope<'_>,
    stores: &[StateStore],
) -> BTreeMap<String, BTreeSet<SubtaskId>> {
    let query_uri = query.to_string();
    let mut subtasks = HashMap::<_, BTreeSet<_>>::new();
    for state in stores {
        let subtask = (state.format_operator(), state.partition);
        subtasks.entry((state.operator, state.partition)).or_default().insert(subtask);
    }
    let add_subtasks = |directory: &String| {
        let (parent, operator, partition) = parse_partition_directory(directory)?;
        (parent == query_uri)
            .then(|| (directory.clone(), subtasks.get(&(operator, partition)).cloned().unwrap_or_default()))
    };
    scope.into_iter().flatten().filter_map(add_subtasks).collect()
}

/// Returns the query directories at or below `root`, in order of depth and name.
async fn find_queries(
    store: &dyn ObjectStore,
    root: &DirectoryListing,
    is_job_directory: fn(&DirectoryListing) -> bool,
) -> Result<Vec<Location>> {
    let (mut found, mut level, mut searched_count) = (Vec::new(), vec![root.clone()], 0);
    for depth in 0..=MAX_SEARCH_DEPTH {
        let mut children = Vec::new();
        for directory in level {
            if directory.directories.contains(OFFSETS) || directory.directories.contains(COMMITS) {
                found.push(directory.location);
            } else if depth < MAX_SEARCH_DEPTH
                && !is_job_directory(&directory)
                && !is_snapshot_directory(store, &directory).await?
            {
                children.extend(directory.directories.iter().map(|name| directory.location.child(name)));
            }
        }
        searched_count += children.len();
        ensure!(
            searched_count <= MAX_SEARCHED_DIRECTORIES,
            "{} is not a checkpoint directory, and has over {MAX_SEARCHED_DIRECTORIES} directories to search; specify a subdirectory",
            root.location
        );
        level = run_concurrently(
            children.iter().map(|location| DirectoryListing::list(store, location).err_into()),
        )
        .await?;
    }
    Ok(found)
}

/// Returns whether `directory` is an archive's `snapshots/`. The copies in it have a query's layout, but no
/// SSTs.
async fn is_snapshot_directory(store: &dyn ObjectStore, directory: &DirectoryListing) -> Result<bool> {
    if directory.location.path.filename() != Some(SNAPSHOTS_DIRECTORY) {
        return Ok(false);
    }
    for id in directory.directories.iter().take(MAX_SNAPSHOTS_PROBED) {
        let files = DirectoryListing::list(store, &directory.location.child(id)).await?.files;
        if SNAPSHOT_MARKERS.iter().any(|name| files.contains_key(*name)) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Lists every directory that may be a state store. An operator with several stores has a subdirectory for each
/// in every partition's directory.
async fn list_state_stores(
    store: &dyn ObjectStore,
    query: &Location,
    scope: PartitionScope<'_>,
) -> Result<Vec<StateStore>> {
    let list_numbered = |directory: &DirectoryListing| -> Vec<(u32, Location)> {
        directory
            .directories
            .iter()
            .filter_map(|name| Some((name.parse().ok()?, directory.location.child(name))))
            .collect()
    };
    let list_store = async |(operator, partition, name, location): (u32, u32, Option<String>, Location)| {
        anyhow::Ok(StateStore {
            operator,
            partition,
            name,
            directory: DirectoryListing::list(store, &location).await?,
        })
    };
    let mut partitions = Vec::new();
    if let Some(scope) = scope {
        let query_uri = query.to_string();
        for (parent, operator, partition) in scope.iter().filter_map(|uri| parse_partition_directory(uri)) {
            let location = query.join_path(&format!("{STATE}/{operator}/{partition}"));
            partitions.extend((parent == query_uri).then_some((operator, partition, None, location)));
        }
    } else {
        for (operator, location) in list_numbered(&DirectoryListing::list(store, &query.child(STATE)).await?)
        {
            let directory = DirectoryListing::list(store, &location).await?;
            partitions.extend(
                list_numbered(&directory)
                    .into_iter()
                    .map(|(partition, location)| (operator, partition, None, location)),
            );
        }
    }
    let mut stores = run_concurrently(partitions.into_iter().map(list_store)).await?;
    let mut named_stores = Vec::new();
    for StateStore { operator, partition, directory, .. } in &stores {
        let names = directory
            .directories
            .iter()
            .filter(|name| ![SSTS, LOGS].contains(&name.as_str()) && !name.starts_with('_'));
        named_stores.extend(
            names.map(|name| (*operator, *partition, Some(name.clone()), directory.location.child(name))),
        );
    }
    stores.extend(run_concurrently(named_stores.into_iter().map(list_store)).await?);
    Ok(stores)
}

pub(super) async fn read_record<T>(
    store: &dyn ObjectStore,
    location: &Location,
    parse: fn(&[u8]) -> Result<T>,
) -> Result<T> {
    let response = match store.get(&location.path).await {
        Err(Error::NotFound { .. }) => {
            return Err(StoreError::new_not_found(format!("{location} was deleted while it was read")).into());
        }
        response => response,
    };
    let parsed = async { parse(&read_body(response.map_err(convert_store_error)?, MAX_RECORD_MIB).await?) };
    parsed.await.with_context(|| format!("cannot read {location}"))
}

/// Runs up to `MAX_CONCURRENT_REQUESTS` of `requests` at a time, and returns their results in order.
fn run_concurrently<T, F: Future<Output = Result<T>>>(
    requests: impl Iterator<Item = F>,
) -> impl Future<Output = Result<Vec<T>>> {
    stream::iter(requests.collect::<Vec<_>>()).buffered(MAX_CONCURRENT_REQUESTS).try_collect()
}

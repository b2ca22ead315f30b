//! Creates a snapshot from savepoints or live checkpoints. The operation is safe to repeat after any interruption.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Context;
use futures::TryFutureExt;
use jiff::Timestamp;

use super::{
    directory::{Archive, MANIFEST_FILE, get_etag},
    error::{ArchiveError, ArchiveResult, bail_permanent, ensure_permanent},
    layout::{validate_id, validate_source},
    lease::{LeasePurpose, StoreClock},
    manifest::{File, MANIFEST_VERSION, Manifest, MarkerVersion, Part},
    ownership::{MARKER_FILE, Marker},
    pool::PoolWriter,
};
use crate::{
    api::EngineKind,
    engine::{Checkpoint, CheckpointLayout, CheckpointLocator, CheckpointOrder, FileKind, SnapshotStrategy},
    protocol::SnapshotReport,
    store::{Hasher, Location},
};

/// Each attempt leaves less to copy, because the pool keeps the files of earlier attempts.
const MAX_COPY_ATTEMPTS: usize = 20;
const MAX_PART_NAME_BYTES: usize = 60;
const MAX_PART_NAME_SEGMENTS: usize = 4;

#[derive(clap::Args, Clone, Debug)]
pub struct SnapshotOptions {
    /// The name of the snapshot's directory
    #[arg(long)]
    pub id: String,
    /// The name that a restore selects the snapshot by; by default the id
    #[arg(long)]
    pub name: Option<String>,
    /// The number of nodes that a restore prefetches the snapshot onto
    #[arg(long, default_value_t = 1)]
    pub nodes: u16,
    /// For Spark, also copy the other queries of the latest snapshot that has one of these, if their directories still exist
    #[arg(long)]
    pub with_idle: bool,
}

#[derive(Default)]
struct SnapshotContent {
    parts: Vec<Part>,
    has_rocksdb_files: bool,
    copied_bytes: u64,
    /// No earlier than the time of the state in `parts`.
    taken_at: Timestamp,
    marker_content: Vec<u8>,
}

impl Archive<'_> {
    /// `sources` are savepoints in the snapshot's directory, or the checkpoint directories of Spark queries.
    pub async fn take_snapshot(
        &self,
        options: &SnapshotOptions,
        engine: EngineKind,
        sources: &[Location],
    ) -> ArchiveResult<SnapshotReport> {
        let id = &options.id;
        validate_id(id)?;
        ensure_permanent!(options.name.as_deref() != Some(""), "--name must not be empty");
        let strategy = engine.implementation().snapshot_strategy();
        let take = async |clock| {
            if let Some(manifest) = self.read_manifest(id).await? {
                self.reject_other_snapshot(options, engine, sources, &manifest).await?;
                return self.verify_snapshot(id, &manifest).await.map(|_| manifest.to_report(id));
            }
            let mut content = match strategy {
                SnapshotStrategy::Savepoint(_) => self.adopt_savepoints(id, engine, sources).await?,
                SnapshotStrategy::CheckpointCopy(layout) if options.with_idle => {
                    let queries = self.add_idle_queries(layout, sources).await?;
                    self.copy_queries(id, engine, layout, &queries, clock).await?
                }
                SnapshotStrategy::CheckpointCopy(layout) => {
                    self.copy_queries(id, engine, layout, sources, clock).await?
                }
            };
            let mut marker = self.record_etags(id, &mut content).await?;
            if marker.is_md5 && strategy.is_savepoint() {
                marker.is_md5 = self.has_md5_etags(id, &content.parts).await?;
            }
            let manifest = Manifest {
                version: MANIFEST_VERSION,
                name: options.name.clone().unwrap_or(id.clone()),
                engine,
                taken_at: content.taken_at,
                node_count: options.nodes,
                has_rocksdb_files: content.has_rocksdb_files,
                parts: content.parts,
                marker: Some(marker),
            };
            self.stores
                .write_object(
                    &self.get_snapshot_directory(id).child(MANIFEST_FILE),
                    serde_json::to_vec(&manifest)?,
                )
                .await?;
            Ok(SnapshotReport { copied_bytes: content.copied_bytes, ..manifest.to_report(id) })
        };
        if strategy.is_checkpoint_copy() {
            sources.iter().try_for_each(|source| validate_source(&self.root, source))?;
        }
        self.run_with_lease(LeasePurpose::Taking, take).await
    }

    /// A repeated command succeeds, but only if `existing` has the requested engine, name and `sources`.
    async fn reject_other_snapshot(
        &self,
        options: &SnapshotOptions,
        engine: EngineKind,
        sources: &[Location],
        existing: &Manifest,
    ) -> ArchiveResult<()> {
        let directory = self.get_snapshot_directory(&options.id);
        let format_conflict = |difference: String| {
            format!("the snapshot {directory} already exists, and {difference}; use another --id")
        };
        ensure_permanent!(
            existing.engine == engine,
            format_conflict(format!("its engine is {}", existing.engine))
        );
        let has_same_name = options.name.as_ref().is_none_or(|name| *name == existing.name);
        ensure_permanent!(has_same_name, format_conflict(format!("its name is {}", existing.name)));
        for source in sources {
            let part = existing.parts.iter().find(|part| {
                let recorded =
                    part.source.clone().unwrap_or_else(|| directory.child(&part.directory).to_string());
                source.get_relative_path(&recorded).is_some_and(|path| path.is_empty())
            });
            let Some(part) = part else {
                bail_permanent!(format_conflict(format!("does not contain {source}")))
            };
            if let Some(layout) = engine.implementation().snapshot_strategy().checkpoint_layout() {
                // The file holds the query's id, so it differs if another query now uses the directory.
                let [live, copy] = [source.clone(), directory.child(&part.directory)]
                    .map(|query| query.child(layout.identity_path()));
                let (live, copy) =
                    futures::try_join!(self.stores.read_object(&live, 1), self.stores.read_object(&copy, 1))?;
                ensure_permanent!(
                    live.is_none() || live == copy,
                    format_conflict(format!("contains an earlier query of {source}"))
                );
            }
        }
        Ok(())
    }

    /// Checks the size of each file in the snapshot's directory, and records its ETag.
    async fn record_etags(&self, id: &str, content: &mut SnapshotContent) -> ArchiveResult<MarkerVersion> {
        let directory = self.get_snapshot_directory(id);
        let objects = self.stores.list_recursively(&directory).await?;
        for part in &mut content.parts {
            for file in part.files.iter_mut().filter(|file| !file.pooled) {
                let path = format!("{}/{}", part.directory, file.path);
                let object = objects.get(&path).filter(|object| object.size == file.size);
                file.e_tag = get_etag(object.with_context(|| {
                    format!("{path} of {directory} is missing or does not have {} bytes", file.size)
                })?);
            }
        }
        let marker =
            objects.get(MARKER_FILE).with_context(|| format!("{directory} does not list {MARKER_FILE}"))?;
        Ok(MarkerVersion::new(marker, &content.marker_content))
    }

    /// Flink may write with SSE-KMS although the marker was written without it. Such an ETag has the form of an
    /// MD5 digest but is not one, so this checks the smallest file of `savepoints`.
    async fn has_md5_etags(&self, id: &str, savepoints: &[Part]) -> ArchiveResult<bool> {
        let files = savepoints.iter().flat_map(|part| part.files.iter().map(move |file| (part, file)));
        let Some((part, file)) = files.min_by_key(|(_, file)| file.size) else { return Ok(false) };
        let location = self.locate_file(id, &part.directory, file);
        let digest = self.stores.compute_checksum(&location, file.size, Hasher::new_md5()).await?;
        Ok(file.e_tag == Some(digest))
    }

    /// Returns `queries`, plus the other stateful queries of the latest snapshot that contains one of them.
    /// A driver reports only the queries that have run a batch since it started.
    async fn add_idle_queries(
        &self,
        layout: &dyn CheckpointLayout,
        queries: &[Location],
    ) -> ArchiveResult<Vec<Location>> {
        let mut queries_by_uri: BTreeMap<_, _> =
            queries.iter().map(|query| (query.to_string(), query.clone())).collect();
        let list_sources = |_: &str, manifest: Manifest| {
            (manifest.taken_at, Vec::from_iter(manifest.parts.into_iter().filter_map(|part| part.source)))
        };
        let earlier =
            self.read_manifests(list_sources).await?.into_values().filter_map(|result| result.ok()?);
        let latest = earlier
            .filter(|(_, sources)| sources.iter().any(|source| queries_by_uri.contains_key(source)))
            .max();
        for source in latest.into_iter().flat_map(|(_, sources)| sources) {
            let query: Location = source.parse()?;
            if queries_by_uri.contains_key(&source) {
                continue;
            }
            if layout.is_stateful_directory(&self.stores.list_directory(&query).await?) {
                queries_by_uri.insert(source, query);
            }
        }
        Ok(queries_by_uri.into_values().collect())
    }

    async fn find_single_checkpoint(
        &self,
        location: &Location,
        engine: EngineKind,
    ) -> ArchiveResult<Checkpoint> {
        let checkpoints = CheckpointLocator::new(location.clone(), CheckpointOrder::HighestNumber)
            .find_newest(self.stores, None)
            .await?;
        match <[_; 1]>::try_from(checkpoints) {
            Ok([checkpoint])
                if checkpoint.engine == engine && location.contains(&checkpoint.metadata.parent()) =>
            {
                Ok(checkpoint)
            }
            _ => bail_permanent!("{location} is not the directory of exactly one {engine} checkpoint"),
        }
    }

    async fn adopt_savepoints(
        &self,
        id: &str,
        engine: EngineKind,
        savepoints: &[Location],
    ) -> ArchiveResult<SnapshotContent> {
        let (directory, mut content) = (self.get_snapshot_directory(id), SnapshotContent::default());
        for savepoint in savepoints {
            let name = directory
                .get_relative_path(&savepoint.to_string())
                .filter(|path| !path.is_empty() && !path.contains('/'));
            let Some(name) = name else { bail_permanent!("{savepoint} is not directly in {directory}") };
            let mut checkpoint = self.find_single_checkpoint(savepoint, engine).await?;
            checkpoint.fetch_exact_sizes(self.stores).await?;
            let mut objects = self.stores.list_recursively(savepoint).await?;
            // An empty object is a directory marker.
            objects.retain(|_, object| object.size > 0);
            for file in &checkpoint.restore_set.files {
                let Some(path) = savepoint.get_relative_path(&file.uri) else {
                    bail_permanent!("{savepoint} references files outside its directory")
                };
                let is_complete =
                    objects.get(&path).is_some_and(|object| object.size >= file.extent.range().end);
                ensure_permanent!(is_complete, "{path} of {savepoint} is missing or truncated");
                content.has_rocksdb_files |= file.kind.is_rocksdb();
            }
            let min_modified_ms =
                objects.values().map(|object| object.last_modified.timestamp_millis()).min();
            let written_at = Timestamp::from_millisecond(min_modified_ms.unwrap_or_default())
                .context("invalid modification time")?;
            content.taken_at = content.taken_at.max(written_at);
            content.copied_bytes += objects.values().map(|object| object.size).sum::<u64>();
            let mut files = Vec::new();
            for (path, object) in objects {
                let mut crc64 = None;
                if savepoint.is_local() {
                    let location = savepoint.join_path(&path);
                    crc64 = Some(
                        self.stores.compute_checksum(&location, object.size, Hasher::new_crc64()).await?,
                    );
                }
                files.push(File { path, size: object.size, crc64, ..File::default() });
            }
            content.parts.push(Part {
                directory: name,
                source: None,
                checkpoint: checkpoint.restore_set.checkpoint_id,
                files,
            });
        }
        let adopted: Vec<_> = content.parts.iter().map(|part| part.directory.clone()).collect();
        self.delete_abandoned_savepoints(id, &adopted).await?;
        content.marker_content = self.write_marker(id, &Marker::from_directories(adopted)).await?;
        Ok(content)
    }

    async fn copy_queries(
        &self,
        id: &str,
        engine: EngineKind,
        layout: &dyn CheckpointLayout,
        queries: &[Location],
        clock: StoreClock,
    ) -> ArchiveResult<SnapshotContent> {
        let (names, mut content) = (derive_part_names(queries), SnapshotContent::default());
        let (mut pool, ()) = futures::try_join!(PoolWriter::open(self), self.reset_directory(id))?;
        content.marker_content = self.write_marker(id, &Marker::from_directories(names.clone())).await?;
        let copy_all = async {
            for (query, name) in queries.iter().zip(names) {
                let (copy, mut attempt) = (self.get_snapshot_directory(id).child(&name), 1);
                let part = loop {
                    match self
                        .copy_query((engine, layout), query, &copy, &mut pool, clock, &mut content)
                        .await
                    {
                        // Spark's maintenance task deleted a file before it was copied.
                        Err(ArchiveError::NotFound(_)) if attempt < MAX_COPY_ATTEMPTS => attempt += 1,
                        result => break result?,
                    }
                    self.stores.delete_directory(&copy).await?;
                };
                content.parts.push(Part { directory: name, ..part });
            }
            ArchiveResult::Ok(())
        };
        // The index is saved after a failure too, so that the next attempt has less to copy.
        copy_all.await.and(pool.save_index().await)?;
        for file in content.parts.iter_mut().flat_map(|part| &mut part.files).filter(|file| file.pooled) {
            pool.record_content(file)?;
            content.has_rocksdb_files = true;
        }
        content.copied_bytes += pool.copied_bytes;
        Ok(content)
    }

    /// Copies the newest committed batch of `query` to the empty directory `copy`, and its SSTs to the pool.
    async fn copy_query(
        &self,
        (engine, layout): (EngineKind, &dyn CheckpointLayout),
        query: &Location,
        copy: &Location,
        pool: &mut PoolWriter<'_>,
        clock: StoreClock,
        content: &mut SnapshotContent,
    ) -> ArchiveResult<Part> {
        let live = self.find_single_checkpoint(query, engine).await?;
        content.taken_at = clock.get_time();
        let batch = live.restore_set.checkpoint_id;
        let mut unpooled_sizes = layout.list_coordinator_files(self.stores, query, batch).await?;
        // Spark may overwrite a file between the copy of the file and that of its checksum file, which is optional.
        let is_copied_directly =
            |kind: FileKind, may_change| !(kind.is_rocksdb() || may_change && kind == FileKind::Checksum);
        let state_files =
            live.restore_set.files.iter().filter(|file| is_copied_directly(file.kind, file.may_change));
        unpooled_sizes.extend(
            state_files.filter_map(|file| Some((query.get_relative_path(&file.uri)?, file.extent.size()))),
        );
        let paths: Vec<_> = unpooled_sizes.keys().map(String::as_str).collect();
        ensure_permanent!(
            layout.has_state_files(&paths),
            "{query} has no state/ directory; only a query with state can be copied"
        );
        self.verify_state_stores(layout, &paths, query, batch).await?;
        let mut checksums = HashMap::new();
        let copies =
            unpooled_sizes.iter().map(|(path, size)| (query.join_path(path), copy.join_path(path), *size));
        self.copier
            .copy_each(copies, |target, _, crc64| drop(checksums.insert(target.path.clone(), crc64)))
            .await?;

        // Spark may have overwritten a zip file, so the list of SSTs is read from the copies.
        let (copied, objects) = futures::try_join!(
            self.find_single_checkpoint(copy, engine),
            self.stores.list_recursively(copy).err_into()
        )?;
        let mut files = Vec::new();
        for path in unpooled_sizes.into_keys() {
            let size = objects
                .get(&path)
                .with_context(|| format!("the copy of {path} is missing from {copy}"))?
                .size;
            let crc64 = checksums.remove(&copy.join_path(&path).path).flatten();
            files.push(File { path, size, crc64, ..File::default() });
        }
        let pooled_files = copied.restore_set.files.iter().filter(|file| file.kind.is_rocksdb());
        let pooled_files = pooled_files.filter_map(|file| {
            Some(File {
                path: copy.get_relative_path(&file.uri)?,
                size: file.extent.size(),
                pooled: true,
                ..File::default()
            })
        });
        content.copied_bytes += files.iter().map(|file| file.size).sum::<u64>();
        files.extend(pooled_files);
        pool.add_files(query, &files).await?;
        Ok(Part { directory: String::new(), source: Some(query.to_string()), checkpoint: batch, files })
    }
}

/// Names each query after the shortest suffix of its path that makes all names unique, or else by its index.
fn derive_part_names(queries: &[Location]) -> Vec<String> {
    let build_name = |query: &Location, segment_count: usize| {
        let segments: Vec<_> = query.path.as_ref().rsplit('/').take(segment_count).collect();
        let name = segments.into_iter().rev().collect::<Vec<_>>().join("-");
        let name =
            name.replace(|character: char| !character.is_ascii_alphanumeric() && character != '_', "-");
        if name.is_empty() {
            "query".to_owned()
        } else {
            name[..name.len().min(MAX_PART_NAME_BYTES)].to_owned()
        }
    };
    let build_names =
        |segment_count| queries.iter().map(|query| build_name(query, segment_count)).collect::<Vec<_>>();
    let build_indexed_names =
        || build_names(1).iter().enumerate().map(|(index, name)| format!("{index}-{name}")).collect();
    (1..=MAX_PART_NAME_SEGMENTS)
        .map(build_names)
        .find(|names| BTreeSet::from_iter(names).len() == names.len())
        .unwrap_or_else(build_indexed_names)
}

//! Spark's SSTs, which snapshots share, and the index that records their content.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::{Duration, Instant},
};

use anyhow::Context;
use fastbloom::BloomFilter;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{
    directory::{Archive, MAX_CONCURRENT_READS, MAX_MANIFEST_MIB, get_etag},
    error::ArchiveResult,
    manifest::{File, Manifest},
};
use crate::{
    engine::is_pool_file,
    store::{Hasher, Location, StoreError},
};

/// In the archive's root. Without the index, a snapshot copies its SSTs again.
const POOL_INDEX_FILE: &str = "statestore-pool.json";
/// An interrupted copy repeats the work since the index was last saved.
const INDEX_SAVE_INTERVAL: Duration = Duration::from_secs(60);
const COPY_BATCH_SIZE: usize = 256;
const DELETE_BATCH_SIZE: usize = 1000;
const FILTER_BYTES: usize = 32 << 20;
const FILTER_HASH_COUNT: u32 = 4;

/// The ETag and CRC of an object at the time that it was copied from a live checkpoint.
#[derive(Serialize, Deserialize, Clone)]
#[serde(rename_all = "camelCase")]
pub struct IndexEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub e_tag: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    crc64: Option<String>,
}

pub type PoolIndex = BTreeMap<String, IndexEntry>;

/// Adds objects to the pool. Requires the lease `LeasePurpose::Taking`.
pub struct PoolWriter<'a> {
    archive: &'a Archive<'a>,
    index: PoolIndex,
    /// The size and ETag of each object in the last listing.
    listing: HashMap<String, (u64, Option<String>)>,
    /// The objects that this process has verified or copied.
    verified: HashSet<String>,
    /// Objects, with their CRCs, whose ETags the next listing will supply to the index.
    unindexed: Vec<(String, Option<String>)>,
    saved_at: Instant,
    pub copied_bytes: u64,
}

impl<'a> PoolWriter<'a> {
    pub async fn open(archive: &'a Archive<'a>) -> ArchiveResult<Self> {
        let (index, listing) = futures::try_join!(archive.read_pool_index(), archive.list_pool())?;
        let (verified, unindexed) = Default::default();
        Ok(Self { archive, index, listing, verified, unindexed, saved_at: Instant::now(), copied_bytes: 0 })
    }

    /// Copies from `query` each pooled file that is missing or corrupt in the pool. If a source was deleted, copies
    /// the others and fails with `ArchiveError::NotFound`.
    pub async fn add_files(&mut self, query: &Location, files: &[File]) -> ArchiveResult<()> {
        let pool = self.archive.get_pool_directory();
        let mut pending: BTreeMap<_, _> =
            files.iter().filter_map(|file| Some((file.get_pool_name()?, file))).collect();
        pending.retain(|name, _| !self.verified.contains(*name));
        let checks = stream::iter(pending).map(async |(name, file)| {
            ArchiveResult::Ok((name, file, self.is_intact(name, file.size).await?))
        });
        let checks: Vec<_> = checks.buffered(MAX_CONCURRENT_READS).try_collect().await?;

        let mut copies = Vec::new();
        for (name, file, is_intact) in checks {
            if is_intact {
                self.verified.insert(name.to_owned());
            } else {
                copies.push((query.join_path(&file.path), pool.child(name), file.size));
            }
        }
        let mut result = Ok(());
        for batch in copies.chunks(COPY_BATCH_SIZE) {
            let copier = &self.archive.copier;
            let copied = copier.copy_each(batch.iter().cloned(), |target, size, crc64| {
                let name = target.path.filename().unwrap_or_default().to_owned();
                self.verified.insert(name.clone());
                self.unindexed.push((name, crc64));
                self.copied_bytes += size;
            });
            match copied.await {
                Err(error @ StoreError::Other(_)) => return Err(error.into()),
                copied => result = result.and(copied),
            }
            if self.saved_at.elapsed() > INDEX_SAVE_INTERVAL {
                self.save_index().await?;
            }
        }
        Ok(result?)
    }

    /// An object without an index entry counts as corrupt, because its expected content is unknown.
    async fn is_intact(&self, name: &str, expected_size: u64) -> ArchiveResult<bool> {
        let (Some(entry), Some((size, e_tag))) = (self.index.get(name), self.listing.get(name)) else {
            return Ok(false);
        };
        let is_unchanged = e_tag.is_some() && entry.e_tag == *e_tag;
        Ok(match &entry.crc64 {
            _ if *size != expected_size => false,
            Some(expected) if self.archive.root.is_local() || !is_unchanged => {
                let location = self.archive.get_pool_directory().child(name);
                self.archive.stores.compute_checksum(&location, *size, Hasher::new_crc64()).await?
                    == *expected
            }
            _ => is_unchanged,
        })
    }

    /// Records the objects that were copied since the last call, and drops the entries of deleted objects.
    pub async fn save_index(&mut self) -> ArchiveResult<()> {
        if self.unindexed.is_empty() {
            return Ok(());
        }
        self.listing = self.archive.list_pool().await?;
        for (name, crc64) in self.unindexed.drain(..) {
            let e_tag = self.listing.get(&name).and_then(|(_, e_tag)| e_tag.clone());
            self.index.insert(name, IndexEntry { e_tag, crc64 });
        }
        self.index.retain(|name, _| self.listing.contains_key(name));
        self.saved_at = Instant::now();
        self.archive
            .stores
            .write_object(&self.archive.root.child(POOL_INDEX_FILE), serde_json::to_vec(&self.index)?)
            .await?;
        Ok(())
    }

    /// Sets the ETag and CRC of a pooled `file`. Call `save_index` first.
    pub fn record_content(&self, file: &mut File) -> ArchiveResult<()> {
        let name = file.get_pool_name().unwrap_or_default();
        let object = self.listing.get(name).filter(|(size, _)| *size == file.size);
        let (entry, (_, e_tag)) = self.index.get(name).zip(object).with_context(|| {
            format!(
                "the copy of {} in {} is missing or does not have {} bytes",
                file.path,
                self.archive.get_pool_directory(),
                file.size
            )
        })?;
        (file.e_tag, file.crc64) = (e_tag.clone(), entry.crc64.clone());
        Ok(())
    }
}

/// The names of the pool's objects that snapshots need, in constant memory.
///
/// A false positive only keeps an unused object. Each instance has a random seed, so a later prune deletes it.
pub struct ReferenceFilter(BloomFilter);

impl ReferenceFilter {
    pub fn new() -> Self {
        let builder = BloomFilter::from_vec(vec![0; FILTER_BYTES / size_of::<u64>()]);
        Self(builder.seed(&fastrand::u128(..)).hashes(FILTER_HASH_COUNT))
    }

    pub fn insert_manifest(&mut self, manifest: &Manifest) {
        for name in manifest.files().filter_map(File::get_pool_name) {
            self.0.insert(name);
        }
    }

    fn may_contain(&self, name: &str) -> bool {
        self.0.contains(name)
    }
}

impl Archive<'_> {
    /// Returns an empty index if the file is missing or invalid.
    pub(super) async fn read_pool_index(&self) -> ArchiveResult<PoolIndex> {
        let bytes = self.stores.read_object(&self.root.child(POOL_INDEX_FILE), 2 * MAX_MANIFEST_MIB).await?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default())
    }

    async fn list_pool(&self) -> ArchiveResult<HashMap<String, (u64, Option<String>)>> {
        let objects = self.stores.stream_objects(&self.get_pool_directory())?;
        objects
            .map_ok(|(name, object)| (name, (object.size, get_etag(&object))))
            .err_into()
            .try_collect()
            .await
    }

    /// Deletes the pool's objects that are not in `references`.
    pub(super) async fn delete_unreferenced_pool_files(
        &self,
        references: &ReferenceFilter,
    ) -> ArchiveResult<()> {
        let (pool, mut unused, mut is_empty) = (self.get_pool_directory(), Vec::new(), true);
        let mut objects = self.stores.stream_objects(&pool)?;
        while let Some((name, _)) = objects.try_next().await? {
            if references.may_contain(&name) {
                is_empty = false;
            } else if is_pool_file(&name) {
                unused.push(name);
            }
            if unused.len() == DELETE_BATCH_SIZE {
                self.stores.delete_objects(&pool, std::mem::take(&mut unused)).await?;
            }
        }
        self.stores.delete_objects(&pool, unused).await?;
        if pool.is_local() {
            // The temporary files of interrupted writes, which `object_store` does not list.
            for entry in std::fs::read_dir(format!("/{}", pool.path)).into_iter().flatten().flatten() {
                if entry.file_name().to_str().is_some_and(|name| name.contains('#') && is_pool_file(name)) {
                    let path = entry.path();
                    std::fs::remove_file(&path)
                        .with_context(|| format!("cannot delete {}", path.display()))?;
                }
            }
        }
        if is_empty {
            self.stores.delete_objects(&self.root, [POOL_INDEX_FILE]).await?;
        }
        Ok(())
    }
}

//! The directory of one job's archive: the locations in it, its leases and its manifests.

use std::collections::BTreeMap;

use anyhow::Context;
use futures::{StreamExt, stream};
use object_store::ObjectMeta;

use super::{
    error::{ArchiveError, ArchiveResult},
    lease::{self, LeasePurpose, StoreClock},
    manifest::{File, Manifest},
};
use crate::{
    api::names::SNAPSHOTS_DIRECTORY,
    store::{Copier, Location, Stores},
};

pub const MANIFEST_FILE: &str = "manifest.json";
/// Enough for about two million files.
pub const MAX_MANIFEST_MIB: u64 = 256;
pub const MAX_CONCURRENT_READS: usize = 8;
/// Bounds memory use: a manifest of 80,000 files takes 15 MiB.
const MAX_CONCURRENT_MANIFEST_READS: usize = 2;

/// Returns the ETag without quotes, which some stores include and others omit.
pub fn get_etag(object: &ObjectMeta) -> Option<String> {
    object.e_tag.as_ref().map(|e_tag| e_tag.trim_matches('"').to_owned())
}

/// One job's snapshots. The modules `take`, `restore` and `prune` implement the operations.
pub struct Archive<'a> {
    pub(super) stores: &'a Stores,
    pub(super) root: Location,
    pub(super) copier: Copier<'a>,
}

impl<'a> Archive<'a> {
    pub fn new(stores: &'a Stores, root: Location) -> ArchiveResult<Self> {
        Ok(Self { stores, copier: Copier::new(stores, root.child("uploads"))?, root })
    }

    pub(super) fn get_snapshots_directory(&self) -> Location {
        self.root.child(SNAPSHOTS_DIRECTORY)
    }

    pub(super) fn get_snapshot_directory(&self, id: &str) -> Location {
        self.get_snapshots_directory().child(id)
    }

    pub(super) fn get_pool_directory(&self) -> Location {
        self.root.child("pool")
    }

    pub(super) fn get_holds_directory(&self) -> Location {
        self.root.child("holds")
    }

    /// Returns where `file` of the snapshot `id` is stored: in the pool, or in `part_directory`.
    pub(super) fn locate_file(&self, id: &str, part_directory: &str, file: &File) -> Location {
        match file.get_pool_name() {
            Some(name) => self.get_pool_directory().child(name),
            None => self.get_snapshot_directory(id).child(part_directory).join_path(&file.path),
        }
    }

    pub(super) async fn run_with_lease<T>(
        &self,
        purpose: LeasePurpose,
        operation: impl AsyncFnOnce(StoreClock) -> ArchiveResult<T>,
    ) -> ArchiveResult<T> {
        lease::run_with_lease(self.stores, &self.root.child("leases"), purpose, operation).await
    }

    /// Returns `None` if the snapshot `id` has no manifest, and `ArchiveError::Permanent` if it has an invalid one.
    pub(super) async fn read_manifest(&self, id: &str) -> ArchiveResult<Option<Manifest>> {
        let file = self.get_snapshot_directory(id).child(MANIFEST_FILE);
        let Some(bytes) = self.stores.read_object(&file, MAX_MANIFEST_MIB).await? else { return Ok(None) };
        let manifest = Manifest::parse(&bytes).with_context(|| format!("cannot read {file}"));
        manifest.map(Some).map_err(ArchiveError::Permanent)
    }

    /// Applies `summarize` to the manifest in each directory of `snapshots/`, and returns the results by id.
    /// A directory without a manifest is not a snapshot, and yields `None`.
    pub async fn read_manifests<T>(
        &self,
        summarize: impl Fn(&str, Manifest) -> T,
    ) -> ArchiveResult<BTreeMap<String, ArchiveResult<Option<T>>>> {
        let read_summary = async |id: String| {
            let manifest = self.read_manifest(&id).await;
            let summary = manifest.map(|manifest| manifest.map(|manifest| summarize(&id, manifest)));
            (id, summary)
        };
        let ids = self.stores.list_directory(&self.get_snapshots_directory()).await?.directories;
        Ok(stream::iter(ids).map(read_summary).buffered(MAX_CONCURRENT_MANIFEST_READS).collect().await)
    }
}

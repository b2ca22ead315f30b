//! Writes a Spark snapshot to a new checkpoint location. The operation is safe to repeat after any interruption.

use std::collections::BTreeMap;

use anyhow::anyhow;
use futures::{StreamExt, TryStreamExt, stream};

use super::{
    directory::{Archive, MAX_CONCURRENT_READS},
    error::{ArchiveError, ArchiveResult, bail_permanent},
    lease::{LeasePurpose, run_with_lease},
};
use crate::{
    engine::CheckpointLayout,
    store::{Hasher, Location},
};

/// Marks a target whose restore is unfinished. The file holds the snapshot's URI, so that only a restore of the
/// same snapshot can resume there.
pub const RESTORE_MARKER_FILE: &str = "_statestore-restoring";

/// The source, the target and the size of a file.
type FileCopy = (Location, Location, u64);

pub struct RestorePlan<'a> {
    pub layout: &'a dyn CheckpointLayout,
    pub snapshot_directory: Location,
    pub target: &'a Location,
    /// By path relative to `target`.
    pub files: BTreeMap<String, FileCopy>,
    /// By target URI, the content of each file that is not a plain copy.
    pub rewritten: BTreeMap<String, Vec<u8>>,
}

impl Archive<'_> {
    pub(super) async fn write_target(&self, plan: &RestorePlan<'_>) -> ArchiveResult<()> {
        // Checked before the lease too, so that no lease is written into a live checkpoint directory.
        if self.find_remaining_files(plan).await?.is_none() {
            return Ok(());
        }
        let fill = async |_| match self.find_remaining_files(plan).await? {
            Some(files) => self.write_files(plan, files).await,
            None => Ok(()),
        };
        run_with_lease(self.stores, plan.target, LeasePurpose::Restoring, fill).await
    }

    /// Returns the files to write, or `None` if this restore has finished before. Rejects any other content.
    async fn find_remaining_files(&self, plan: &RestorePlan<'_>) -> ArchiveResult<Option<Vec<FileCopy>>> {
        let target = plan.target;
        let (missing, present) = self.list_target(plan).await?;
        let marker = self.stores.read_object(&target.child(RESTORE_MARKER_FILE), 1).await?;
        let is_resumed = marker.is_some_and(|marker| marker == plan.snapshot_directory.to_string());
        // A query that has run in the target has files that the snapshot lacks. Temporary HDFS files start with a dot.
        let is_foreign = |path: &&String| {
            !plan.files.contains_key(*path)
                && *path != RESTORE_MARKER_FILE
                && !path.starts_with('.')
                && !path.contains("/.")
        };
        let has_same_paths = missing.is_empty() && present.len() == plan.files.len();
        if !is_resumed && has_same_paths && self.has_same_content(plan).await? {
            return Ok(None);
        }
        if let Some(path) = present.iter().find(|path| !is_resumed || is_foreign(path)) {
            bail_permanent!("{target} is not empty (found {path}); specify a new checkpoint location");
        }
        Ok(Some(missing))
    }

    /// Returns the planned files that are missing or have the wrong size, and the target's paths except leases.
    async fn list_target(&self, plan: &RestorePlan<'_>) -> ArchiveResult<(Vec<FileCopy>, Vec<String>)> {
        let mut present = self.stores.list_recursively(plan.target).await?;
        present.retain(|path, object| LeasePurpose::from_object(path, object.size).is_none());
        let missing = plan
            .files
            .iter()
            .filter(|(path, (.., size))| present.get(*path).is_none_or(|object| object.size != *size));
        Ok((missing.map(|(_, copy)| copy.clone()).collect(), present.into_keys().collect()))
    }

    /// Two snapshots can have the same paths and sizes. Pooled files are skipped, because their names are unique.
    async fn has_same_content(&self, plan: &RestorePlan<'_>) -> ArchiveResult<bool> {
        let pool = self.get_pool_directory();
        let files = plan.files.values().filter(|(source, ..)| !pool.contains(source));
        let comparisons = stream::iter(files).map(async |(source, target, size)| {
            let expected = match plan.rewritten.get(&target.to_string()) {
                Some(bytes) => Hasher::new_crc64().hash_bytes(bytes),
                None => self.stores.compute_checksum(source, *size, Hasher::new_crc64()).await?,
            };
            ArchiveResult::Ok(
                self.stores.compute_checksum(target, *size, Hasher::new_crc64()).await? == expected,
            )
        });
        comparisons.buffer_unordered(MAX_CONCURRENT_READS).try_all(async |is_equal| is_equal).await
    }

    async fn write_files(&self, plan: &RestorePlan<'_>, files: Vec<FileCopy>) -> ArchiveResult<()> {
        self.stores
            .write_object(&plan.target.child(RESTORE_MARKER_FILE), plan.snapshot_directory.to_string().into())
            .await?;
        // The engine resumes as soon as it finds one of these files, so they are written last.
        let is_resume_marker = |(_, target, _): &FileCopy| plan.layout.is_resume_marker(target);
        let (resume_markers, mut copies): (Vec<_>, Vec<_>) = files.into_iter().partition(is_resume_marker);
        copies.retain(|(_, target, _)| !plan.rewritten.contains_key(&target.to_string()));
        // Existing files are overwritten too: an interrupted restore by release 0.1.0 left the old query id, at the same size.
        for (_, target, _) in plan.files.values() {
            if let Some(bytes) = plan.rewritten.get(&target.to_string()) {
                self.stores.write_object(target, bytes.clone()).await?;
            }
        }
        self.copier.copy_all(copies).await?;
        self.copier.copy_all(resume_markers).await?;
        if let Some((_, target, size)) = self.list_target(plan).await?.0.first() {
            return Err(ArchiveError::Transient(anyhow!(
                "the copy {target} is missing or does not have {size} bytes"
            )));
        }
        Ok(self.stores.delete_objects(plan.target, [RESTORE_MARKER_FILE]).await?)
    }
}

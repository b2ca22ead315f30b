//! Deletes the requested snapshots, and the objects that no snapshot references.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use futures::TryStreamExt;
use jiff::{SignedDuration, Timestamp};
use object_store::ObjectMeta;
use serde::Serialize;

use super::{
    directory::Archive,
    error::{ArchiveError, ArchiveResult, bail_permanent},
    layout::validate_id,
    lease::LeasePurpose,
    manifest::Manifest,
    ownership::is_temporary_metadata,
    pool::ReferenceFilter,
};
use crate::{
    engine::{CheckpointLocator, CheckpointOrder, is_pool_file, is_savepoint_file, resolve_in_snapshots},
    store::{ARCHIVE_DIRECTORIES, Location},
};

/// The age at which a hold or an incomplete snapshot is abandoned. This is longer than a restore waits for its
/// job, and longer than a snapshot may take.
const ABANDONMENT_TIMEOUT: SignedDuration = SignedDuration::from_hours(25);

/// The requested ids that were not deleted completely. The operator reads this as a `PruneReport`.
#[derive(Serialize, Debug, Default)]
pub struct PruneOutcome {
    /// By id, why a snapshot was not deleted.
    pub kept: BTreeMap<String, String>,
    /// The ids that have no directory.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub missing: BTreeSet<String>,
    /// By id, the number of objects that remain in its directory without proof that statestore wrote them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub foreign: BTreeMap<String, usize>,
}

/// The classification of a directory in `snapshots/`.
#[derive(PartialEq)]
enum Entry {
    Complete {
        name: String,
        taken_at: Timestamp,
    },
    /// A marker without a readable manifest.
    Incomplete,
    /// Neither a manifest nor a marker: a savepoint that was not adopted, or foreign data.
    Unmarked,
}

type Entries = BTreeMap<String, Entry>;

/// `now` must come from the store's clock.
fn is_recent(object: &ObjectMeta, now: Timestamp) -> bool {
    now.as_second() - object.last_modified.timestamp() < ABANDONMENT_TIMEOUT.as_secs()
}

/// Rejects a snapshot's name where its id is required. Names are not unique, so they select nothing to delete.
fn reject_names(ids: &[String], entries: &Entries) -> ArchiveResult<()> {
    for (id, entry) in entries {
        if let Entry::Complete { name, .. } = entry
            && ids.contains(name)
            && !entries.contains_key(name)
        {
            bail_permanent!("{name} is the name of a snapshot; prune takes its id, {id}");
        }
    }
    Ok(())
}

impl Archive<'_> {
    /// Deletes the snapshots `ids`. `live_directories` are the checkpoint directories of running jobs, which may
    /// have been started from a snapshot.
    pub async fn prune_snapshots(
        &self,
        ids: &[String],
        live_directories: &[Location],
    ) -> ArchiveResult<PruneOutcome> {
        ids.iter().try_for_each(|id| validate_id(id))?;
        self.run_with_lease(LeasePurpose::Pruning, async |clock| {
            self.run_prune(ids, live_directories, clock.get_time()).await
        })
        .await
    }

    async fn run_prune(
        &self,
        ids: &[String],
        live_directories: &[Location],
        now: Timestamp,
    ) -> ArchiveResult<PruneOutcome> {
        let (entries, mut references) = self.read_entries(ids).await?;
        reject_names(ids, &entries)?;
        if entries.values().all(|entry| *entry == Entry::Unmarked) {
            self.reject_foreign_prefix().await?;
        }
        let (mut protected, expired_holds) =
            self.find_snapshots_in_use(&entries, live_directories, now).await?;
        let is_deleted = |id: &String| ids.contains(id) && !protected.contains_key(id);
        if let Some(id) = self.find_last_restorable(&entries, is_deleted).await? {
            protected.insert(id, "no other snapshot is restorable".to_owned());
        }
        let mut outcome = PruneOutcome::default();
        for id in ids {
            if !entries.contains_key(id) {
                outcome.missing.insert(id.clone());
            } else if let Some(reason) = protected.get(id) {
                if let Some(manifest) = self.read_manifest(id).await? {
                    references.insert_manifest(&manifest);
                }
                outcome.kept.insert(id.clone(), reason.clone());
            }
        }

        self.copier.abort_unfinished_uploads().await?;
        self.stores.delete_objects(&self.get_holds_directory(), expired_holds).await?;
        for (id, entry) in entries.iter().filter(|(id, _)| !protected.contains_key(*id)) {
            if ids.contains(id) {
                let is_complete = matches!(entry, Entry::Complete { .. });
                let manifest = if is_complete { self.read_manifest(id).await? } else { None };
                let foreign = self.delete_snapshot(id, manifest.as_ref()).await?;
                outcome.foreign.extend((!foreign.is_empty()).then(|| (id.clone(), foreign.len())));
            } else if *entry == Entry::Incomplete {
                let objects = self.stores.list_recursively(&self.get_snapshot_directory(id)).await?;
                if !objects.values().any(|object| is_recent(object, now)) {
                    self.delete_snapshot(id, None).await?;
                }
            }
        }
        self.delete_unreferenced_pool_files(&references).await?;
        Ok(outcome)
    }

    /// Classifies each directory, and collects the pool references of the snapshots other than `ids`.
    async fn read_entries(&self, ids: &[String]) -> ArchiveResult<(Entries, ReferenceFilter)> {
        let references = RefCell::new(ReferenceFilter::new());
        let summarize = |id: &str, manifest: Manifest| {
            if !ids.iter().any(|requested| requested == id) {
                references.borrow_mut().insert_manifest(&manifest);
            }
            Entry::Complete { name: manifest.name, taken_at: manifest.taken_at }
        };
        let mut entries = Entries::new();
        for (id, summary) in self.read_manifests(summarize).await? {
            let entry = match summary {
                Ok(Some(entry)) => entry,
                Ok(None) => self.read_marker(&id).await?.map_or(Entry::Unmarked, |_| Entry::Incomplete),
                Err(ArchiveError::Permanent(error)) if ids.contains(&id) => {
                    if self.read_marker(&id).await?.is_none() {
                        let directory = self.get_snapshot_directory(&id);
                        return Err(ArchiveError::Permanent(error.context(format!(
                            "no marker shows that statestore wrote {directory}; delete the directory manually"
                        ))));
                    }
                    Entry::Incomplete
                }
                // An unreadable manifest may reference any object in the pool, so its snapshot must be deleted first.
                Err(error) => return Err(error),
            };
            entries.insert(id, entry);
        }
        Ok((entries, references.into_inner()))
    }

    /// Call this if the root has no snapshot. Fails if one of `ARCHIVE_DIRECTORIES` contains an object that a new
    /// archive would not. Other directories may contain anything, such as a job's checkpoints.
    async fn reject_foreign_prefix(&self) -> ArchiveResult<()> {
        for directory in ARCHIVE_DIRECTORIES {
            let mut objects = self.stores.stream_objects(&self.root.child(directory))?;
            while let Some((path, object)) = objects.try_next().await? {
                let is_expected = match directory {
                    // Leases, holds and directory objects.
                    _ if object.size == 0 => true,
                    "pool" => is_pool_file(&path),
                    "snapshots" => path
                        .split_once('/')
                        .is_some_and(|(_, rest)| is_savepoint_file(rest) || is_temporary_metadata(rest)),
                    _ => false,
                };
                if !is_expected {
                    let root = &self.root;
                    bail_permanent!("{root} is not an archive: found {directory}/{path} and no snapshot");
                }
            }
        }
        Ok(())
    }

    /// Returns why each snapshot is in use, by id, and the names of the expired holds.
    async fn find_snapshots_in_use(
        &self,
        entries: &Entries,
        live_directories: &[Location],
        now: Timestamp,
    ) -> ArchiveResult<(BTreeMap<String, String>, Vec<String>)> {
        let (mut reasons, mut expired_holds) = (BTreeMap::new(), Vec::new());
        for (id, hold) in self.stores.list_directory(&self.get_holds_directory()).await?.files {
            if is_recent(&hold, now) {
                reasons.insert(id, "held by a restore".to_owned());
            } else if hold.size == 0 && matches!(entries.get(&id), Some(Entry::Complete { .. })) {
                expired_holds.push(id);
            }
        }
        // A Flink job that has claimed a savepoint continues to reference the savepoint's files.
        for directory in live_directories {
            let result = CheckpointLocator::new(directory.clone(), CheckpointOrder::LastWritten)
                .find_newest(self.stores, None)
                .await;
            let checkpoints = match result.map_err(ArchiveError::from) {
                Err(ArchiveError::NotFound(_)) => Vec::new(),
                result => result?,
            };
            let snapshots = self.get_snapshots_directory();
            let checkpoints = resolve_in_snapshots(self.stores, &snapshots, checkpoints).await?;
            for path in checkpoints
                .iter()
                .flat_map(|checkpoint| &checkpoint.restore_set.files)
                .filter_map(|file| snapshots.get_relative_path(&file.uri))
            {
                reasons.insert(
                    path.split('/').next().unwrap_or_default().to_owned(),
                    "referenced by a running job".to_owned(),
                );
            }
        }
        Ok((reasons, expired_holds))
    }

    /// Returns the snapshot to keep although `is_deleted` selects it: the newest restorable one, if no remaining
    /// snapshot is restorable, or if the newer ones that were to replace it are all corrupt.
    async fn find_last_restorable(
        &self,
        entries: &Entries,
        is_deleted: impl Fn(&String) -> bool,
    ) -> ArchiveResult<Option<String>> {
        let complete = entries.iter().filter_map(|(id, entry)| match entry {
            Entry::Complete { taken_at, .. } => Some((*taken_at, id)),
            _ => None,
        });
        let (deleted, remaining): (BTreeSet<_>, BTreeSet<_>) = complete.partition(|(_, id)| is_deleted(id));
        if deleted.is_empty() {
            return Ok(None);
        }
        let mut candidates: Vec<_> = deleted.iter().rev().collect();
        for snapshot in remaining.iter().rev() {
            if self.is_restorable(snapshot.1).await? {
                candidates.retain(|candidate| *candidate > snapshot && Some(*candidate) < remaining.last());
                break;
            }
        }
        for (_, id) in candidates {
            if self.is_restorable(id).await? {
                return Ok(Some((*id).clone()));
            }
        }
        // Even a corrupt snapshot may be repairable, so the archive is never emptied.
        Ok(deleted.last().filter(|_| remaining.is_empty()).map(|(_, id)| (*id).clone()))
    }

    async fn is_restorable(&self, id: &str) -> ArchiveResult<bool> {
        let Some(manifest) = self.read_manifest(id).await? else { return Ok(false) };
        match self.verify_snapshot(id, &manifest).await {
            Ok(_) => Ok(true),
            Err(ArchiveError::Permanent(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

//! Locates the SSTs that a checkpoint shares with a claimed savepoint.
//!
//! Before Flink 2.2.2 and 2.3.1 (FLINK-39964), `_metadata` has only their file names. The JobManager knows their
//! directory from memory, and a failover reads them there.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{Error, ObjectStoreExt};

use super::{checkpoint::Checkpoint, restore_set::RestoreSet};
use crate::store::{Location, Stores, convert_store_error};

const MAX_CONCURRENT_LISTINGS: usize = 4;

/// Returns whether `directory` has a file named `file_name`. Flink deletes a claimed savepoint's `_metadata`
/// early, so only the SSTs themselves, whose names are UUIDs, identify the savepoint.
async fn contains_file(stores: &Stores, directory: &Location, file_name: &str) -> Result<bool> {
    match stores.get_object_store(directory)?.head(&directory.child(file_name).path).await {
        Ok(_) => Ok(true),
        Err(Error::NotFound { .. }) => Ok(false),
        Err(error) => {
            Err(convert_store_error(error).add_context(format!("cannot read {directory}/{file_name}")).into())
        }
    }
}

fn rewrite_uris(restore_set: &mut RestoreSet, savepoint: &Location) {
    for file in &mut restore_set.files {
        let name = file.uri.rsplit('/').next().unwrap_or_default();
        if restore_set.claimed_file_names.contains(name) {
            file.uri = savepoint.child(name).to_string();
        }
    }
}

/// Corrects the URIs of claimed files that are in a savepoint at `snapshots/<id>/<savepoint>`. The caller deletes
/// the savepoints that no URI names, so every store error is returned.
pub async fn resolve_in_snapshots(
    stores: &Stores,
    snapshots: &Location,
    mut checkpoints: Vec<Checkpoint>,
) -> Result<Vec<Checkpoint>> {
    for Checkpoint { restore_set, .. } in &mut checkpoints {
        let file_names = &restore_set.claimed_file_names;
        if file_names.is_empty() {
            continue;
        }
        let ids = stores.list_directory(snapshots).await?.directories;
        let searches: Vec<_> =
            ids.iter().map(|id| find_in_snapshot(stores, snapshots.child(id), file_names)).collect();
        let matches: Vec<_> = stream::iter(searches).buffered(MAX_CONCURRENT_LISTINGS).try_collect().await?;
        if let Some(savepoint) = matches.into_iter().flatten().next() {
            rewrite_uris(restore_set, &savepoint);
        }
    }
    Ok(checkpoints)
}

/// Any of `file_names` identifies the savepoint, since the job may have deleted some of them meanwhile.
async fn find_in_snapshot(
    stores: &Stores,
    snapshot: Location,
    file_names: &BTreeSet<String>,
) -> Result<Option<Location>> {
    for name in stores.list_directory(&snapshot).await?.directories {
        let savepoint = snapshot.child(&name);
        if stores.list_directory(&savepoint).await?.files.keys().any(|name| file_names.contains(name)) {
            return Ok(Some(savepoint));
        }
    }
    Ok(None)
}

pub struct ClaimedFileResolver {
    candidates: Vec<Location>,
    /// The last savepoint that was found, and the file names that it was found for.
    cached: Option<(Location, BTreeSet<String>)>,
}

impl ClaimedFileResolver {
    /// `candidates` are the directories of the savepoints that the job may have claimed.
    pub fn new(candidates: Vec<Location>) -> Self {
        Self { candidates, cached: None }
    }

    /// Rewrites the URIs of `restore_set.claimed_file_names`. They are left unchanged if no candidate has the files.
    pub async fn resolve_uris(&mut self, stores: &Stores, restore_set: &mut RestoreSet) {
        if let Some(savepoint) = self.find_savepoint(stores, &restore_set.claimed_file_names).await {
            rewrite_uris(restore_set, &savepoint);
        }
    }

    /// A job restores from one savepoint, so testing one of `file_names` is enough.
    async fn find_savepoint(&mut self, stores: &Stores, file_names: &BTreeSet<String>) -> Option<Location> {
        let file_name = file_names.first()?;
        if let Some((savepoint, _)) = self.cached.as_ref().filter(|(_, names)| names.contains(file_name)) {
            return Some(savepoint.clone());
        }
        let mut unreadable = None;
        for candidate in &self.candidates {
            match contains_file(stores, candidate, file_name).await {
                Ok(true) => {
                    self.cached = Some((candidate.clone(), file_names.clone()));
                    return Some(candidate.clone());
                }
                Ok(false) => {}
                // The other files can still be fetched, and the downloads of these report the error.
                Err(_) => unreadable = unreadable.or(Some(candidate)),
            }
        }
        unreadable.cloned()
    }
}

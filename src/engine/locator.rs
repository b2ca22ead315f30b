//! Detects the engine that wrote a location, and finds the newest checkpoints there.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use object_store::ObjectStore;

use super::{
    checkpoint::{Checkpoint, CheckpointOrder, CheckpointReader, CheckpointSearch, PartitionScope},
    registry::list_engines,
};
use crate::store::{DirectoryListing, Location, StoreError, Stores};

/// A running engine deletes old files, possibly between their listing and their download.
const MAX_ATTEMPTS: usize = 3;
const MAX_DIRECTORIES_IN_MESSAGE: usize = 5;

/// Reads the checkpoints at one location. Repeated calls fetch only the files that have changed.
pub struct CheckpointLocator {
    location: Location,
    /// One for each engine. The first reader that finds a checkpoint provides the result.
    readers: Vec<Box<dyn CheckpointReader>>,
    /// Whether the last successful search found a checkpoint.
    had_checkpoint: bool,
}

impl CheckpointLocator {
    pub fn new(location: Location, order: CheckpointOrder) -> Self {
        let readers = list_engines().map(|engine| engine.create_checkpoint_reader(order)).collect();
        Self { location, readers, had_checkpoint: false }
    }

    /// Returns one checkpoint for a Flink job, or one for each Spark query at or below the location.
    pub async fn find_newest(
        &mut self,
        stores: &Stores,
        scope: PartitionScope<'_>,
    ) -> Result<Vec<Checkpoint>> {
        self.find_newest_in(&*stores.get_object_store(&self.location)?, scope, &BTreeSet::new()).await
    }

    /// Like `find_newest`, with `store` as the client for the location, and `CheckpointSearch::requested_files`.
    pub async fn find_newest_in(
        &mut self,
        store: &dyn ObjectStore,
        scope: PartitionScope<'_>,
        requested_files: &BTreeSet<String>,
    ) -> Result<Vec<Checkpoint>> {
        let mut attempt = 1;
        loop {
            match self.scan_location(store, scope, requested_files).await.map_err(StoreError::from) {
                Err(StoreError::NotFound(_)) if attempt < MAX_ATTEMPTS => attempt += 1,
                Ok(found) if found.is_empty() && self.had_checkpoint && attempt < MAX_ATTEMPTS => {
                    attempt += 1
                }
                result => return Ok(result.inspect(|found| self.had_checkpoint = !found.is_empty())?),
            }
        }
    }

    async fn scan_location(
        &mut self,
        store: &dyn ObjectStore,
        scope: PartitionScope<'_>,
        requested_files: &BTreeSet<String>,
    ) -> Result<Vec<Checkpoint>> {
        let location = &self.location;
        let listing = if list_engines().any(|engine| engine.is_metadata_file(location)) {
            DirectoryListing::new_empty(location)
        } else {
            DirectoryListing::list(store, location).await?
        };
        let search = CheckpointSearch { store, listing: &listing, scope, requested_files, is_job_directory };
        for reader in &mut self.readers {
            let checkpoints = reader.find_newest(&search).await?;
            if !checkpoints.is_empty() {
                return Ok(checkpoints);
            }
        }
        // A caller with a `scope` knows that the job is running, possibly before its first checkpoint.
        if scope.is_some() && !listing.directories.is_empty() {
            return Ok(Vec::new());
        }
        let names: Vec<_> =
            listing.directories.iter().take(MAX_DIRECTORIES_IN_MESSAGE).map(String::as_str).collect();
        let hint = if names.is_empty() { String::new() } else { format!(" (found {})", names.join(", ")) };
        bail!(StoreError::new_not_found(format!(
            "{location} has no complete checkpoint{hint}; specify a Flink _metadata, checkpoint, savepoint or \
             job directory, or a Spark checkpoint directory"
        )))
    }
}

fn is_job_directory(listing: &DirectoryListing) -> bool {
    list_engines().any(|engine| engine.is_job_directory(listing))
}

/// Returns whether `checkpoints` is not empty, and `Engine::is_latest_checkpoint` holds for each of them.
pub async fn are_latest_checkpoints(store: &dyn ObjectStore, checkpoints: &[Checkpoint]) -> Result<bool> {
    for checkpoint in checkpoints {
        if !checkpoint.engine.implementation().is_latest_checkpoint(store, checkpoint).await? {
            return Ok(false);
        }
    }
    Ok(!checkpoints.is_empty())
}

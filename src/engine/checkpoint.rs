//! A checkpoint of any engine, and the trait that reads checkpoints from a store.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{Error, ObjectStore, ObjectStoreExt};

use super::restore_set::{Extent, RestoreSet};
use crate::{
    api::EngineKind,
    store::{DirectoryListing, Location, Stores, convert_store_error},
};

const MAX_CONCURRENT_REQUESTS: usize = 16;

/// A Flink checkpoint or savepoint, or the newest committed batch of a Spark query.
#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    pub engine: EngineKind,
    /// Flink's `_metadata`, or Spark's commit file.
    pub metadata: Location,
    pub restore_set: RestoreSet,
    /// Why none of the checkpoint's files can be prefetched.
    pub unsupported_reason: Option<&'static str>,
}

/// Selects the newest of the checkpoints in a job's directory.
#[derive(Clone, Copy, PartialEq)]
pub enum CheckpointOrder {
    /// Also correct for a copy of the directory, whose modification times are meaningless.
    HighestNumber,
    /// A Flink job with a fixed id can count from 1 again, while a checkpoint of its previous run remains.
    LastWritten,
}

/// The directories of the state partitions to read, or `None` to read all of them.
pub type PartitionScope<'a> = Option<&'a BTreeSet<String>>;

pub struct CheckpointSearch<'a> {
    pub store: &'a dyn ObjectStore,
    /// The listing of the location to search. It is empty if the location is a file.
    pub listing: &'a DirectoryListing,
    pub scope: PartitionScope<'a>,
    /// The names in hooks' requests. An engine whose URIs do not name a partition also reads these files' subtasks.
    pub requested_files: &'a BTreeSet<String>,
    /// Returns whether a recursive search must skip a directory, because it belongs to a job of any engine.
    pub is_job_directory: fn(&DirectoryListing) -> bool,
}

/// Reads one engine's checkpoints at one location. A reader may cache files between calls.
#[async_trait]
pub trait CheckpointReader: Send + Sync {
    /// Returns the newest complete checkpoint of each job or query, and none if the engine wrote none there.
    async fn find_newest(&mut self, search: &CheckpointSearch<'_>) -> Result<Vec<Checkpoint>>;
}

impl Checkpoint {
    /// Replaces each `Extent::AtLeast` with the object's size in the store. Skips the files that were deleted,
    /// and those in another store than `metadata`.
    pub async fn fetch_exact_sizes(&mut self, stores: &Stores) -> Result<()> {
        let (store, metadata) = (stores.get_object_store(&self.metadata)?, &self.metadata);
        let mut requests = Vec::new();
        for file in &mut self.restore_set.files {
            let location = file.uri.parse().ok().filter(|location| metadata.shares_store_with(location));
            if let (Extent::AtLeast(min_size), Some(location)) = (file.extent, location) {
                requests.push(update_extent(&store, location, min_size, &mut file.extent));
            }
        }
        stream::iter(requests).buffer_unordered(MAX_CONCURRENT_REQUESTS).try_collect().await
    }
}

async fn update_extent(
    store: &dyn ObjectStore,
    location: Location,
    min_size: u64,
    extent: &mut Extent,
) -> Result<()> {
    match store.head(&location.path).await {
        Ok(object) => *extent = Extent::Whole(object.size.max(min_size)),
        Err(Error::NotFound { .. }) => {}
        Err(error) => {
            return Err(convert_store_error(error)).with_context(|| format!("cannot read {location}"));
        }
    }
    Ok(())
}

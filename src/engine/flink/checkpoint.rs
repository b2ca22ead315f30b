//! Finds the newest complete checkpoint in a directory, and reads its `_metadata`.

use std::{cmp::Reverse, iter};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{Error, GetOptions, GetResult, ObjectStore, ObjectStoreExt};
use tokio::{sync::mpsc, task::spawn_blocking};

use super::{file_collector::SubtaskFilter, layout, metadata};
use crate::{
    api::EngineKind,
    engine::{Checkpoint, CheckpointOrder, CheckpointReader, CheckpointSearch, RestoreSet},
    store::{DirectoryListing, Location, convert_store_error},
};

/// A file takes about 200 bytes, and the rest is inline state. The limit bounds the time of a scan.
const MAX_METADATA_MIB: u64 = 2048;
const MAX_QUEUED_CHUNKS: usize = 8;
const MAX_CONCURRENT_REQUESTS: usize = 16;

pub struct MetadataLocator {
    order: CheckpointOrder,
    cached: Option<CachedCheckpoint>,
}

struct CachedCheckpoint {
    checkpoint: Checkpoint,
    /// A job with a fixed id can write another checkpoint to the same path.
    etag: Option<String>,
    is_filtered: bool,
}

impl CachedCheckpoint {
    fn has_files_of(&self, filter: Option<&SubtaskFilter>) -> bool {
        self.is_filtered == filter.is_some()
            && filter.is_none_or(|filter| filter.is_satisfied_by(&self.checkpoint.restore_set))
    }
}

#[async_trait]
impl CheckpointReader for MetadataLocator {
    async fn find_newest(&mut self, search: &CheckpointSearch<'_>) -> Result<Vec<Checkpoint>> {
        Ok(Vec::from_iter(self.read_newest(search).await?))
    }
}

impl MetadataLocator {
    pub fn new(order: CheckpointOrder) -> Self {
        Self { order, cached: None }
    }

    async fn read_newest(&mut self, search: &CheckpointSearch<'_>) -> Result<Option<Checkpoint>> {
        let CheckpointSearch { store, listing, scope, requested_files, .. } = *search;
        let mut candidates = list_candidates(listing);
        if self.order == CheckpointOrder::LastWritten && candidates.len() > 1 {
            candidates = sort_newest_first(store, candidates).await;
        }
        let filter =
            scope.map(|scope| SubtaskFilter::new(&listing.location.to_string(), scope, requested_files));
        for metadata in candidates {
            let cached = self.cached.as_ref().filter(|cached| {
                cached.checkpoint.metadata == metadata && cached.has_files_of(filter.as_ref())
            });
            let options = GetOptions::new().with_if_none_match(cached.and_then(|cached| cached.etag.clone()));
            let response = match store.get_opts(&metadata.path, options).await {
                // The checkpoint is still being written, or was abandoned.
                Err(Error::NotFound { .. }) => continue,
                Err(Error::NotModified { .. }) => return Ok(cached.map(|cached| cached.checkpoint.clone())),
                response => response,
            };
            let read = async {
                let response = response.map_err(convert_store_error)?;
                let etag = response.meta.e_tag.clone();
                anyhow::Ok((parse_response(response, metadata.parent().to_string(), filter).await?, etag))
            };
            let (restore_set, etag) = read.await.with_context(|| format!("cannot read {metadata}"))?;
            let checkpoint =
                Checkpoint { engine: EngineKind::Flink, metadata, restore_set, unsupported_reason: None };
            self.cached =
                Some(CachedCheckpoint { checkpoint: checkpoint.clone(), etag, is_filtered: scope.is_some() });
            return Ok(Some(checkpoint));
        }
        Ok(None)
    }
}

/// Parses the body of `response` on a blocking thread while it arrives.
async fn parse_response(
    response: GetResult,
    directory: String,
    filter: Option<SubtaskFilter>,
) -> Result<RestoreSet> {
    ensure!(
        response.meta.size <= MAX_METADATA_MIB << 20,
        "the object is larger than {MAX_METADATA_MIB} MiB, the limit for this type of file"
    );
    let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_CHUNKS);
    let parser = spawn_blocking(move || {
        metadata::parse_chunks(iter::from_fn(|| receiver.blocking_recv()), &directory, filter.as_ref())
    });
    let mut body = response.into_stream();
    while let Some(chunk) = body.try_next().await.map_err(convert_store_error)? {
        // The parser drops the receiver when it has a result.
        if sender.send(chunk).await.is_err() {
            break;
        }
    }
    drop(sender);
    Ok(parser.await??)
}

/// Returns the possible locations of a `_metadata`, with the highest checkpoint number first.
fn list_candidates(listing: &DirectoryListing) -> Vec<Location> {
    let location = &listing.location;
    let mut checkpoints: Vec<_> = listing
        .directories
        .iter()
        .filter_map(|name| Some((Reverse(layout::parse_checkpoint_number(name)?), name)))
        .collect();
    checkpoints.sort();
    if !checkpoints.is_empty() {
        checkpoints.into_iter().map(|(_, name)| location.child(name).child(layout::METADATA_FILE)).collect()
    } else if listing.files.contains_key(layout::METADATA_FILE) {
        vec![location.child(layout::METADATA_FILE)]
    } else if listing.files.is_empty() && listing.directories.is_empty() && !location.path.is_root() {
        // `location` is not a directory, so it may be a metadata file with any name.
        vec![location.clone()]
    } else {
        Vec::new()
    }
}

/// The sort is stable. A candidate whose HEAD request fails comes last, so that reading it reports the error.
async fn sort_newest_first(store: &dyn ObjectStore, candidates: Vec<Location>) -> Vec<Location> {
    let fetch_time = |candidate: Location| async {
        (store.head(&candidate.path).await.ok().map(|object| object.last_modified), candidate)
    };
    let mut timestamped: Vec<_> =
        stream::iter(candidates).map(fetch_time).buffered(MAX_CONCURRENT_REQUESTS).collect().await;
    timestamped.sort_by_key(|(modified_at, _)| Reverse(*modified_at));
    timestamped.into_iter().map(|(_, candidate)| candidate).collect()
}

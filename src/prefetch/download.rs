//! Downloads one file into the cache, with parallel range requests.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use object_store::{GetOptions, GetResultPayload, ObjectStore, path::Path};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    blocking::run_blocking,
    cache::{Cache, CacheKey, PartWriter},
    direct_io::AlignedBuffer,
    error::DownloadError,
    rate_limiter::RateLimiter,
};
use crate::{
    engine::{Extent, StateFile},
    store::{Location, Stores, convert_store_error},
};

type Body = BoxStream<'static, object_store::Result<Bytes>>;

pub struct Downloader {
    stores: Arc<Stores>,
    cache: Cache,
    connection_count: usize,
    /// One permit per request, shared by all files.
    permits: Semaphore,
    idle_buffers: Mutex<Vec<AlignedBuffer>>,
    pub rate_limiter: RateLimiter,
    /// The bytes received from the store for all files.
    pub received_bytes: AtomicU64,
}

impl Downloader {
    pub fn new(
        stores: Arc<Stores>,
        cache: Cache,
        connection_count: usize,
        rate_limiter: RateLimiter,
    ) -> Self {
        let (permits, (idle_buffers, received_bytes)) =
            (Semaphore::new(connection_count), Default::default());
        Self { stores, cache, connection_count, permits, idle_buffers, rate_limiter, received_bytes }
    }

    /// Downloads and publishes `file`. `completed_bytes` counts its bytes, including those of an earlier attempt.
    /// With `is_trial`, the other parts are requested only after the first has arrived.
    pub async fn fetch_file(
        &self,
        key: CacheKey,
        file: &StateFile,
        completed_bytes: &AtomicU64,
        is_trial: bool,
    ) -> Result<(), DownloadError> {
        let location: Location = file.uri.parse().map_err(DownloadError::Store)?;
        let store = self.stores.get_object_store(&location).map_err(DownloadError::Store)?;
        let (cache, size) = (self.cache.clone(), file.extent.size());
        let (partial_file, missing_parts) = run_blocking(move || cache.open_partial_file(key, size))
            .await
            .map_err(DownloadError::CacheWrite)?;
        completed_bytes
            .store(size - missing_parts.iter().map(|part| part.end - part.start).sum::<u64>(), Relaxed);

        let fetch_part = async |part: Range<u64>| {
            // The semaphore is never closed, so this cannot be an error.
            let _permit = self.permits.acquire().await;
            let part_bytes = part.end - part.start;
            self.rate_limiter.acquire_bytes(part_bytes).await;
            let body = request_part(&store, &location.path, file.extent, &part).await?;
            let buffer = self.idle_buffers.lock().pop().unwrap_or_default();
            let writer = partial_file.create_writer(part, buffer);
            let buffer = self.receive_part(body, writer, part_bytes, completed_bytes).await?;
            self.idle_buffers.lock().push(buffer);
            Ok::<_, DownloadError>(())
        };
        let mut missing_parts = missing_parts.into_iter();
        if is_trial && let Some(part) = missing_parts.next() {
            fetch_part(part).await?;
        }
        stream::iter(missing_parts)
            .map(Ok)
            .try_for_each_concurrent(self.connection_count, fetch_part)
            .await?;
        run_blocking(move || partial_file.publish()).await.map_err(DownloadError::CacheWrite)
    }

    /// Writes `body`, which must have exactly `remaining_bytes`, and returns the writer's buffer for reuse.
    async fn receive_part(
        &self,
        mut body: Body,
        mut writer: PartWriter,
        mut remaining_bytes: u64,
        completed_bytes: &AtomicU64,
    ) -> Result<AlignedBuffer, DownloadError> {
        while let Some(chunk) = body.try_next().await.map_err(wrap_store_error)? {
            let chunk_bytes = chunk.len() as u64;
            remaining_bytes =
                remaining_bytes.checked_sub(chunk_bytes).ok_or(DownloadError::ResponseTooLong)?;
            completed_bytes.fetch_add(chunk_bytes, Relaxed);
            self.received_bytes.fetch_add(chunk_bytes, Relaxed);
            let mut unwritten = &chunk[..];
            while !unwritten.is_empty() {
                unwritten = writer.buffer.append(unwritten);
                if writer.buffer.is_full() || remaining_bytes == 0 {
                    let flush = move || writer.flush().map(|()| writer);
                    writer = run_blocking(flush).await.map_err(DownloadError::CacheWrite)?;
                }
            }
        }
        if remaining_bytes == 0 { Ok(writer.buffer) } else { Err(DownloadError::ResponseTooShort) }
    }
}

/// `part` is relative to the start of `extent`.
async fn request_part(
    store: &dyn ObjectStore,
    path: &Path,
    extent: Extent,
    part: &Range<u64>,
) -> Result<Body, DownloadError> {
    let Range { start, end } = extent.range();
    let options = GetOptions::new().with_range(Some(start + part.start..start + part.end));
    let response = store.get_opts(path, options).await.map_err(wrap_store_error)?;
    let actual = response.meta.size;
    let has_valid_size = if matches!(extent, Extent::Whole(_)) { actual == end } else { actual >= end };
    if !has_valid_size {
        return Err(DownloadError::SizeMismatch { actual, expected: end });
    }
    Ok(match response.payload {
        // The stream of a local file would have chunks of only 8 KiB.
        GetResultPayload::File(..) => stream::once(response.bytes()).boxed(),
        GetResultPayload::Stream(body) => body,
    })
}

fn wrap_store_error(error: object_store::Error) -> DownloadError {
    DownloadError::Store(convert_store_error(error).into())
}

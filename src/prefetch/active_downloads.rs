//! The download tasks that are running.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tokio::task::{AbortHandle, JoinError, JoinSet};

use super::{
    bandwidth::MIN_ADAPTIVE_BANDWIDTH,
    cache::{Cache, CacheKey, PART_BYTES},
    download::Downloader,
    error::PrefetchError,
    options::PrefetchOptions,
    rate_limiter::RateLimiter,
};
use crate::{engine::StateFile, store::Stores};

pub type FinishedDownload = (CacheKey, Result<(), PrefetchError>);

struct Download {
    total_bytes: u64,
    completed_bytes: Arc<AtomicU64>,
    task: AbortHandle,
}

pub struct ActiveDownloads {
    downloader: Arc<Downloader>,
    connection_count: u64,
    tasks: JoinSet<FinishedDownload>,
    downloads: HashMap<CacheKey, Download>,
}

impl ActiveDownloads {
    pub fn new(stores: Arc<Stores>, cache: Cache, options: &PrefetchOptions) -> Self {
        let initial_limit = options.adaptive_bandwidth.then_some(MIN_ADAPTIVE_BANDWIDTH);
        let rate_limiter = RateLimiter::new(options.bandwidth.map(|size| size.0).or(initial_limit));
        Self {
            downloader: Arc::new(Downloader::new(
                stores,
                cache,
                options.connection_count.into(),
                rate_limiter,
            )),
            connection_count: options.connection_count.into(),
            tasks: JoinSet::new(),
            downloads: HashMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.downloads.is_empty()
    }

    pub fn contains(&self, key: CacheKey) -> bool {
        self.downloads.contains_key(&key)
    }

    /// Whether the running downloads have enough remaining work to keep every connection busy.
    pub fn is_saturated(&self) -> bool {
        let get_remaining_bytes =
            |download: &Download| download.total_bytes.saturating_sub(download.completed_bytes.load(Relaxed));
        let remaining_bytes: u64 = self.downloads.values().map(get_remaining_bytes).sum();
        remaining_bytes >= self.connection_count * PART_BYTES
            || self.downloads.len() as u64 >= 2 * self.connection_count
    }

    pub fn spawn_download(&mut self, key: CacheKey, file: StateFile, is_trial: bool) {
        let (total_bytes, completed_bytes) = (file.extent.size(), Arc::new(AtomicU64::new(0)));
        let (downloader, counter) = (self.downloader.clone(), completed_bytes.clone());
        let task = self.tasks.spawn(async move {
            let result = downloader.fetch_file(key, &file, &counter, is_trial).await;
            (key, result.map_err(|error| PrefetchError::Download { uri: file.uri, error }))
        });
        self.downloads.insert(key, Download { total_bytes, completed_bytes, task });
    }

    /// Waits for a task to end. Its download counts as running until `remove` is called.
    pub async fn join_next(&mut self) -> Option<Result<FinishedDownload, JoinError>> {
        self.tasks.join_next().await
    }

    pub fn remove(&mut self, key: CacheKey) {
        self.downloads.remove(&key);
    }

    /// Aborts the downloads for which `should_continue` is false, and returns their keys.
    pub fn abort_unless(&mut self, should_continue: impl Fn(CacheKey) -> bool) -> Vec<CacheKey> {
        let mut aborted_keys = Vec::new();
        for (key, download) in self.downloads.extract_if(|key, _| !should_continue(*key)) {
            download.task.abort();
            aborted_keys.push(key);
        }
        aborted_keys
    }

    pub fn set_bandwidth(&self, bytes_per_second: u64) {
        self.downloader.rate_limiter.set_limit(bytes_per_second);
    }

    pub fn set_unthrottled(&self, is_unthrottled: bool) {
        self.downloader.rate_limiter.set_unthrottled(is_unthrottled);
    }

    /// Returns the bytes received from the store since the process started.
    pub fn get_received_bytes(&self) -> u64 {
        self.downloader.received_bytes.load(Relaxed)
    }

    pub fn sum_in_flight_bytes(&self) -> u64 {
        self.downloads.values().map(|download| download.completed_bytes.load(Relaxed)).sum()
    }
}

//! Counts the read requests of one poll, so that the next poll can be scheduled by its cost.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use futures::stream::BoxStream;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, path::Path,
};

/// The first attempt and the store client's retries.
pub const REQUESTS_PER_FAILURE: u32 = 6;
/// S3 and GCS return at most this many entries per request.
const LIST_PAGE_SIZE: usize = 1000;

#[derive(Clone, Copy, Debug, Default)]
pub struct PollCost {
    pub request_count: u32,
    pub list_count: u32,
}

#[derive(Debug)]
pub struct CountingStore {
    inner: Arc<dyn ObjectStore>,
    request_count: AtomicU32,
    list_count: AtomicU32,
}

impl CountingStore {
    pub fn new(inner: Arc<dyn ObjectStore>) -> Self {
        Self { inner, request_count: AtomicU32::new(0), list_count: AtomicU32::new(0) }
    }

    pub fn get_cost(&self) -> PollCost {
        PollCost {
            request_count: self.request_count.load(Relaxed),
            list_count: self.list_count.load(Relaxed),
        }
    }

    /// Counts `request` as failed until it returns, because a failure cancels its concurrent requests.
    async fn count_request<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        self.request_count.fetch_add(REQUESTS_PER_FAILURE, Relaxed);
        let result = request.await;
        if !matches!(result, Err(Error::Generic { .. })) {
            self.request_count.fetch_sub(REQUESTS_PER_FAILURE - 1, Relaxed);
        }
        result
    }
}

impl fmt::Display for CountingStore {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.inner, formatter)
    }
}

#[async_trait]
impl ObjectStore for CountingStore {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.count_request(self.inner.get_opts(path, options)).await
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.list_count.fetch_add(1, Relaxed);
        let listing = self.count_request(self.inner.list_with_delimiter(prefix)).await?;
        let extra_page_count = (listing.objects.len() + listing.common_prefixes.len()) / LIST_PAGE_SIZE;
        self.request_count.fetch_add(extra_page_count as u32, Relaxed);
        Ok(listing)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.list_count.fetch_add(1, Relaxed);
        self.request_count.fetch_add(1, Relaxed);
        self.inner.list(prefix)
    }

    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.inner.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}

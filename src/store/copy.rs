//! Copies objects of any size atomically, with a server-side copy where the store supports one.

use std::{ops::Range, time::Duration};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{
    GetOptions, ObjectMeta, ObjectStoreExt,
    aws::AmazonS3,
    multipart::{MultipartStore, PartId},
    signer::{HeaderName, Method, SignedUrlOptions, Signer},
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    checksum::Hasher,
    clients::Stores,
    error::{StoreError, StoreResult, convert_store_error},
    location::Location,
};
use crate::api::{location::StoreKind, names::compute_short_hash};

const MAX_CONCURRENT_REQUESTS: usize = 16;
const BUFFERED_PART_BYTES: u64 = 8 << 20;
const SERVER_SIDE_PART_BYTES: u64 = 256 << 20;
const MAX_PART_COUNT: u64 = 10_000;
const MAX_ATTEMPTS: u32 = 6;
const MAX_UPLOAD_RECORD_BYTES: u64 = 16 << 10;

pub struct Copier<'a> {
    stores: &'a Stores,
    /// Holds an `UploadRecord` for each unfinished multipart upload, because not every store can list them.
    uploads_directory: Location,
    http: reqwest::Client,
    permits: Semaphore,
}

#[derive(Serialize, Deserialize)]
struct UploadRecord {
    uri: String,
    id: String,
}

/// The body of S3's response to a copy request. The body can report an error although the status is 200.
#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase")]
struct CopyResponse {
    e_tag: Option<String>,
    code: Option<String>,
}

impl<'a> Copier<'a> {
    pub fn new(stores: &'a Stores, uploads_directory: Location) -> Result<Self> {
        let http = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        let http = http.connect_timeout(Duration::from_secs(5)).timeout(Duration::from_secs(300)).build()?;
        Ok(Self { stores, uploads_directory, http, permits: Semaphore::new(MAX_CONCURRENT_REQUESTS) })
    }

    /// Runs `copies`, each given as source, target and size. If a source was deleted, finishes the other copies
    /// and then returns `StoreError::NotFound`.
    pub async fn copy_all(
        &self,
        copies: impl IntoIterator<Item = (Location, Location, u64)>,
    ) -> StoreResult<()> {
        self.copy_each(copies, |_, _, _| {}).await
    }

    /// Like `copy_all`. Calls `on_copied` with the target, the size and the CRC of each finished copy.
    pub async fn copy_each(
        &self,
        copies: impl IntoIterator<Item = (Location, Location, u64)>,
        mut on_copied: impl FnMut(&Location, u64, Option<String>),
    ) -> StoreResult<()> {
        let copy = async |(from, to, size)| match self.copy_object(&from, &to, size).await {
            Ok(crc64) => Ok((to, size, crc64)),
            Err(error) => Err(error.add_context(format!("cannot copy {from} to {to}"))),
        };
        let (mut results, mut overall_result) =
            (stream::iter(copies).map(copy).buffer_unordered(MAX_CONCURRENT_REQUESTS), Ok(()));
        while let Some(result) = results.next().await {
            match result {
                Ok((to, size, crc64)) => on_copied(&to, size, crc64),
                Err(error @ StoreError::NotFound(_)) => overall_result = overall_result.and(Err(error)),
                Err(error @ StoreError::Other(_)) => return Err(error),
            }
        }
        overall_result
    }

    /// Returns the CRC of the content if it passed through this process in order.
    async fn copy_object(&self, from: &Location, to: &Location, size: u64) -> StoreResult<Option<String>> {
        let (source, target) = (self.stores.get_client(from)?, self.stores.get_client(to)?);
        let signer = target.signer.as_ref().filter(|_| from.kind == StoreKind::S3);
        // In the other stores, `ObjectStore::copy` creates a hard link or is not atomic.
        let has_native_copy =
            from.shares_store_with(to) && matches!(to.kind, StoreKind::Gcs | StoreKind::Azure);
        if has_native_copy {
            return target
                .objects
                .copy(&from.path, &to.path)
                .await
                .map(|()| None)
                .map_err(convert_store_error);
        }
        let part_size = if signer.is_some() { SERVER_SIDE_PART_BYTES } else { BUFFERED_PART_BYTES };
        if size <= part_size {
            let _permit = self.acquire_permit().await?;
            return match signer {
                Some(signer) => {
                    self.copy_in_s3(signer, from, to, SignedUrlOptions::new()).await.map(|_| None)
                }
                None => {
                    let bytes = self
                        .stores
                        .read_object(from, 1024)
                        .await?
                        .ok_or_else(StoreError::new_missing_object)?;
                    let crc64 = Hasher::new_crc64().hash_bytes(&bytes);
                    self.stores.write_object(to, bytes.into()).await.map(|()| Some(crc64))
                }
            };
        }

        // Spark may overwrite a file, and all parts must come from the same version.
        let version = source.objects.head(&from.path).await.map_err(convert_store_error)?;
        let parts = split_into_parts(version.size, part_size);
        let Some(uploads) = &target.uploads else {
            let mut upload = target.objects.put_multipart(&to.path).await.map_err(convert_store_error)?;
            let copied = async {
                let mut hasher = Hasher::new_crc64();
                for part in parts {
                    let _permit = self.acquire_permit().await?;
                    let bytes = self.read_part(from, &version, part).await?;
                    hasher.update(&bytes);
                    upload.put_part(bytes.into()).await.map_err(convert_store_error)?;
                }
                upload.complete().await.map(|_| Some(hasher.finalize())).map_err(convert_store_error)
            };
            let copied = copied.await;
            if copied.is_err() {
                upload.abort().await.ok();
            }
            return copied;
        };
        let copy_part = async |id: &String, index: usize, part: Range<u64>| {
            let _permit = self.acquire_permit().await?;
            let Some(signer) = signer else {
                let bytes = self.read_part(from, &version, part).await?;
                return uploads
                    .put_part(&to.path, id, index, bytes.into())
                    .await
                    .map_err(convert_store_error);
            };
            let request = build_part_copy_request(id, index, part, &version)?;
            Ok(PartId { content_id: self.copy_in_s3(signer, from, to, request).await? })
        };
        self.run_multipart_upload(&**uploads, to, parts, copy_part).await.map(|()| None)
    }

    async fn acquire_permit(&self) -> Result<SemaphorePermit<'_>> {
        Ok(self.permits.acquire().await?)
    }

    async fn read_part(&self, from: &Location, version: &ObjectMeta, part: Range<u64>) -> StoreResult<Bytes> {
        let options = GetOptions::new().with_range(Some(part)).with_if_match(version.e_tag.clone());
        let response = self
            .stores
            .get_object_store(from)?
            .get_opts(&from.path, options)
            .await
            .map_err(convert_store_error)?;
        response.bytes().await.map_err(convert_store_error)
    }

    async fn run_multipart_upload(
        &self,
        uploads: &dyn MultipartStore,
        to: &Location,
        parts: impl Iterator<Item = Range<u64>>,
        copy_part: impl AsyncFn(&String, usize, Range<u64>) -> StoreResult<PartId>,
    ) -> StoreResult<()> {
        let id = uploads.create_multipart(&to.path).await.map_err(convert_store_error)?;
        let record_name = compute_short_hash(&id);
        let copied = async {
            let upload = UploadRecord { uri: to.to_string(), id: id.clone() };
            self.stores
                .write_object(
                    &self.uploads_directory.child(&record_name),
                    serde_json::to_vec(&upload).map_err(anyhow::Error::new)?,
                )
                .await?;
            let parts = stream::iter(parts.enumerate()).map(|(index, part)| copy_part(&id, index, part));
            let parts = parts.buffered(MAX_CONCURRENT_REQUESTS).try_collect().await?;
            uploads.complete_multipart(&to.path, &id, parts).await.map(drop).map_err(convert_store_error)
        };
        let copied = copied.await;
        if copied.is_ok() || uploads.abort_multipart(&to.path, &id).await.is_ok() {
            self.stores.delete_objects(&self.uploads_directory, [record_name]).await?;
        }
        copied
    }

    /// Aborts the recorded uploads, so no process may be copying. A file is an `UploadRecord` only if its name is
    /// the hash of the upload id that it contains.
    pub async fn abort_unfinished_uploads(&self) -> StoreResult<()> {
        for (record_name, object) in self.stores.list_directory(&self.uploads_directory).await?.files {
            if object.size > MAX_UPLOAD_RECORD_BYTES || hex::decode(&record_name).is_err() {
                continue;
            }
            let bytes = self
                .stores
                .read_object(&self.uploads_directory.child(&record_name), 1)
                .await?
                .unwrap_or_default();
            let upload = serde_json::from_slice::<UploadRecord>(&bytes).ok();
            let Some(UploadRecord { uri, id }) =
                upload.filter(|upload| compute_short_hash(&upload.id) == record_name)
            else {
                continue;
            };
            let target: Location = uri.parse()?;
            let uploads = self
                .stores
                .get_client(&target)?
                .uploads
                .with_context(|| format!("the store of {target} has no multipart uploads"))?;
            match uploads.abort_multipart(&target.path, &id).await.map_err(convert_store_error) {
                Ok(()) | Err(StoreError::NotFound(_)) => {}
                Err(error) => return Err(error.add_context(format!("cannot abort an upload to {target}"))),
            }
            self.stores.delete_objects(&self.uploads_directory, [record_name]).await?;
        }
        Ok(())
    }

    /// Sends a presigned copy request and returns the ETag. `object_store` cannot copy between buckets, or more
    /// than 5 GiB.
    async fn copy_in_s3(
        &self,
        signer: &AmazonS3,
        from: &Location,
        to: &Location,
        request: SignedUrlOptions,
    ) -> StoreResult<String> {
        const ESCAPED: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC.remove(b'/');
        let source = format!("{}/{}", from.authority, utf8_percent_encode(from.path.as_ref(), ESCAPED));
        let request = request.with_signed_header(
            HeaderName::from_static("x-amz-copy-source"),
            source.parse().map_err(anyhow::Error::new)?,
        );
        let mut attempt = 0;
        loop {
            let url = signer.signed_url_opts(Method::PUT, &to.path, Duration::from_secs(600), &request).await;
            let put =
                self.http.put(url.map_err(convert_store_error)?).headers(request.signed_headers.clone());
            let response = async {
                let response = put.header("content-length", "0").send().await?;
                reqwest::Result::Ok((response.status(), response.text().await?))
            };
            let failure = match response.await {
                // A presigned URL is a credential.
                Err(error) => error.without_url().into(),
                Ok((status, text)) => match quick_xml::de::from_str(&text).unwrap_or_default() {
                    CopyResponse { e_tag: Some(e_tag), .. } if status.is_success() => return Ok(e_tag),
                    CopyResponse { code, .. } => match code.unwrap_or_default().as_str() {
                        "NoSuchKey" | "PreconditionFailed" => {
                            return Err(StoreError::new_not_found("the source was deleted or overwritten"));
                        }
                        code if status.is_client_error() && status != 429 => {
                            return Err(StoreError::Other(anyhow!("{status}: {code}")));
                        }
                        code => anyhow!("{status}: {code}"),
                    },
                },
            };
            attempt += 1;
            if attempt == MAX_ATTEMPTS {
                return Err(StoreError::Other(failure));
            }
            tokio::time::sleep(Duration::from_millis(100 << attempt)).await;
        }
    }
}

/// Returns an S3 `UploadPartCopy` request, which fails if the source no longer has the ETag of `version`.
fn build_part_copy_request(
    upload_id: &str,
    index: usize,
    part: Range<u64>,
    version: &ObjectMeta,
) -> Result<SignedUrlOptions> {
    let range = format!("bytes={}-{}", part.start, part.end - 1);
    let e_tag = version.e_tag.as_deref().context("the store returned no ETag for the source")?;
    Ok(SignedUrlOptions::new()
        .with_query([("partNumber", (index + 1).to_string().as_str()), ("uploadId", upload_id)])
        .with_signed_header(HeaderName::from_static("x-amz-copy-source-range"), range.parse()?)
        .with_signed_header(HeaderName::from_static("x-amz-copy-source-if-match"), e_tag.parse()?))
}

/// Returns byte ranges of `default_part_size`, or larger ones if there would be more than `MAX_PART_COUNT`.
fn split_into_parts(size: u64, default_part_size: u64) -> impl Iterator<Item = Range<u64>> {
    let part_size = default_part_size.max(size.div_ceil(MAX_PART_COUNT));
    (0..size.div_ceil(part_size)).map(move |index| index * part_size..size.min((index + 1) * part_size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_the_object_within_the_part_count_limit() {
        for size in [1, BUFFERED_PART_BYTES, BUFFERED_PART_BYTES + 1, (5 << 40) + 3] {
            let parts: Vec<_> = split_into_parts(size, BUFFERED_PART_BYTES).collect();
            assert!(parts.len() as u64 <= MAX_PART_COUNT);
            assert_eq!((parts[0].start, parts[parts.len() - 1].end), (0, size));
            assert!(parts.windows(2).all(|pair| pair[0].end == pair[1].start));
        }
    }
}

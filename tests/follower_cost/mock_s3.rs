//! An S3 server on loopback that serves listings and ranged reads from memory, and counts requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use percent_encoding::percent_decode_str;
use statestore::api::names::compute_short_hash;

#[derive(Default)]
pub struct Bucket {
    pub objects: BTreeMap<String, Vec<u8>>,
    /// A URI substring, and the status code that is returned for each request that matches it.
    pub failure: Option<(&'static str, StatusCode)>,
    pub request_count: u32,
}

#[derive(Clone)]
pub struct MockS3 {
    pub endpoint: String,
    bucket: Arc<Mutex<Bucket>>,
}

impl MockS3 {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let store =
            Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), bucket: Arc::default() };
        let router = Router::new().fallback(handle_request).with_state(store.clone());
        tokio::spawn(axum::serve(listener, router).into_future());
        store
    }

    pub fn lock(&self) -> MutexGuard<'_, Bucket> {
        self.bucket.lock().unwrap()
    }

    pub fn put_object(&self, key: &str, content: impl Into<Vec<u8>>) {
        self.lock().objects.insert(key.to_owned(), content.into());
    }

    /// Returns the number of requests in the next `seconds`.
    pub async fn count_requests(&self, seconds: u64) -> u32 {
        let initial_count = self.lock().request_count;
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        self.lock().request_count - initial_count
    }
}

async fn handle_request(State(store): State<MockS3>, uri: Uri, headers: HeaderMap) -> Response {
    let mut bucket = store.lock();
    bucket.request_count += 1;
    if let Some((_, status)) = bucket.failure.filter(|(pattern, _)| uri.to_string().contains(pattern)) {
        return status.into_response();
    }
    if let Some(query) = uri.query().filter(|query| query.contains("list-type")) {
        let prefix = query.split('&').find_map(|pair| pair.strip_prefix("prefix=")).unwrap_or_default();
        return list_objects(&bucket, &percent_decode_str(prefix).decode_utf8_lossy()).into_response();
    }
    let Some(content) = bucket.objects.get(uri.path().trim_start_matches("/state/")) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let (get_header, etag) = (|name| headers.get(name)?.to_str().ok(), compute_short_hash(content));
    if get_header("if-none-match") == Some(&etag) {
        return StatusCode::NOT_MODIFIED.into_response();
    }
    let Some((first, last)) =
        get_header("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'))
    else {
        return ([("etag", etag)], content.clone()).into_response();
    };
    let headers = [("etag", etag), ("content-range", format!("bytes {first}-{last}/{}", content.len()))];
    let part = content[first.parse().unwrap()..=last.parse().unwrap()].to_vec();
    (StatusCode::PARTIAL_CONTENT, headers, part).into_response()
}

fn list_objects(bucket: &Bucket, prefix: &str) -> String {
    let objects = bucket.objects.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
    let (mut contents, mut directories) = (String::new(), BTreeSet::new());
    for (key, content) in objects {
        if let Some((directory, _)) = key[prefix.len()..].split_once('/') {
            directories.insert(directory);
        } else {
            let (size, etag) = (content.len(), compute_short_hash(content));
            contents += &format!(
                "<Contents><Key>{key}</Key><Size>{size}</Size><ETag>{etag}</ETag>\
                 <LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            );
        }
    }
    for directory in directories {
        contents += &format!("<CommonPrefixes><Prefix>{prefix}{directory}/</Prefix></CommonPrefixes>");
    }
    format!("<ListBucketResult>{contents}</ListBucketResult>")
}

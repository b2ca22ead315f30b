//! An in-memory S3 server on loopback, with one bucket named `bucket` and injectable faults.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Router,
    body::Bytes,
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use jiff::{SignedDuration, Timestamp};
use percent_encoding::percent_decode_str;
use statestore::store::Hasher;

use crate::workspace::Workspace;

/// Small, so that most listings have several pages.
const PAGE_SIZE: usize = 7;

#[derive(Clone)]
pub struct Object {
    pub content: Vec<u8>,
    e_tag: String,
    modified: Timestamp,
}

#[derive(Default)]
pub struct Bucket {
    pub objects: BTreeMap<String, Object>,
    /// The method and key of each request. A listing is `LIST` and a server-side copy is `COPY`.
    pub requests: Vec<(String, String)>,
    /// The store's clock minus the local one.
    pub clock_offset: SignedDuration,
    /// As in Azure, or S3 with SSE-KMS: each write has a new ETag, whatever the content.
    pub has_opaque_etags: bool,
    /// A listing of this prefix returns one entry, `IsTruncated` and no continuation token.
    pub truncated_prefix: Option<String>,
    /// A write to a key that contains this substring blocks until this field is `None`.
    pub blocked_keys: Option<&'static str>,
    pub blocked_write_count: usize,
}

impl Bucket {
    /// Returns the new ETag.
    pub fn put_object(&mut self, key: &str, content: Vec<u8>) -> String {
        let e_tag = match self.has_opaque_etags {
            true => format!("\"{:032x}\"", fastrand::u128(..)),
            false => format!("\"{}\"", Hasher::new_md5().hash_bytes(&content)),
        };
        let modified = Timestamp::now() + self.clock_offset;
        self.objects.insert(key.to_owned(), Object { content, e_tag: e_tag.clone(), modified });
        e_tag
    }

    pub fn list_keys(&self, prefix: &str) -> Vec<String> {
        self.objects.keys().filter(|key| key.starts_with(prefix)).cloned().collect()
    }

    pub fn count_requests(&self, method: &str, prefix: &str) -> usize {
        self.requests.iter().filter(|request| request.0 == method && request.1.starts_with(prefix)).count()
    }

    fn build_listing(&self, query: &BTreeMap<String, String>) -> String {
        let prefix = query.get("prefix").cloned().unwrap_or_default();
        let mut entries = BTreeMap::new();
        for (key, Object { content, e_tag, modified }) in &self.objects {
            let Some(rest) = key.strip_prefix(&prefix) else { continue };
            if let Some((name, _)) = rest.split_once('/').filter(|_| query.contains_key("delimiter")) {
                let xml = format!("<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>");
                entries.insert(format!("{prefix}{name}/"), xml);
            } else {
                let properties = format!("<Size>{}</Size><ETag>{e_tag}</ETag>", content.len());
                let time = format!("<LastModified>{modified}</LastModified>");
                entries
                    .insert(key.clone(), format!("<Contents><Key>{key}</Key>{properties}{time}</Contents>"));
            }
        }
        let is_truncated = self.truncated_prefix.as_ref() == Some(&prefix);
        let mut rest = entries.range(query.get("continuation-token").cloned().unwrap_or_default()..);
        let mut page: Vec<_> = rest
            .by_ref()
            .take(if is_truncated { 1 } else { PAGE_SIZE })
            .map(|(_, xml)| xml.as_str())
            .collect();
        // S3 groups the XML elements by element name.
        page.sort_unstable();
        let end = match rest.next() {
            _ if is_truncated => "<IsTruncated>true</IsTruncated>".to_owned(),
            Some((key, _)) => {
                format!("<IsTruncated>true</IsTruncated><NextContinuationToken>{key}</NextContinuationToken>")
            }
            None => "<IsTruncated>false</IsTruncated>".to_owned(),
        };
        format!("<ListBucketResult>{}{end}</ListBucketResult>", page.concat())
    }

    fn read_object(&self, key: &str, headers: &HeaderMap) -> Response {
        let Some(Object { content, e_tag, modified }) = self.objects.get(key) else {
            return StatusCode::NOT_FOUND.into_response();
        };
        let time = modified.strftime("%a, %d %b %Y %T GMT").to_string();
        let metadata = [("etag", e_tag.clone()), ("last-modified", time)];
        let Some(range) = headers.get("range") else { return (metadata, content.clone()).into_response() };
        let (first, last) = range.to_str().unwrap().trim_start_matches("bytes=").split_once('-').unwrap();
        let [first, last] = [first, last].map(|offset| offset.parse::<usize>().unwrap());
        let range = [("content-range", format!("bytes {first}-{last}/{}", content.len()))];
        (StatusCode::PARTIAL_CONTENT, metadata, range, content[first..=last].to_vec()).into_response()
    }

    fn delete_objects(&mut self, request: &str) -> String {
        let keys = request.split("<Key>").skip(1).map(|rest| rest.split_once("</Key>").unwrap().0);
        let mut results = String::new();
        for key in keys {
            self.objects.remove(key);
            results += &format!("<Deleted><Key>{key}</Key></Deleted>");
        }
        format!("<DeleteResult>{results}</DeleteResult>")
    }
}

type SharedBucket = Arc<Mutex<Bucket>>;

async fn handle_request(
    State(bucket): State<SharedBucket>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let parse_key = |path: &str| {
        let path = percent_decode_str(path).decode_utf8().unwrap();
        path.trim_start_matches('/').trim_start_matches("bucket").trim_start_matches('/').to_owned()
    };
    let key = parse_key(uri.path());
    let is_blocked = || bucket.lock().unwrap().blocked_keys.is_some_and(|text| key.contains(text));
    if method == Method::PUT && is_blocked() {
        bucket.lock().unwrap().blocked_write_count += 1;
        while is_blocked() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    let url = reqwest::Url::parse(&format!("http://127.0.0.1{uri}")).unwrap();
    let query: BTreeMap<_, _> = url.query_pairs().into_owned().collect();
    let source = headers.get("x-amz-copy-source").map(|source| parse_key(source.to_str().unwrap()));
    let mut bucket = bucket.lock().unwrap();
    let (operation, response) = match (method.as_str(), source) {
        ("GET", _) if query.contains_key("list-type") => {
            ("LIST", bucket.build_listing(&query).into_response())
        }
        (name @ ("GET" | "HEAD"), _) => (name, bucket.read_object(&key, &headers)),
        ("PUT", Some(source)) => match bucket.objects.get(&source).cloned() {
            Some(object) => {
                let e_tag = bucket.put_object(&key, object.content);
                ("COPY", format!("<CopyObjectResult><ETag>{e_tag}</ETag></CopyObjectResult>").into_response())
            }
            None => {
                ("COPY", (StatusCode::NOT_FOUND, "<Error><Code>NoSuchKey</Code></Error>").into_response())
            }
        },
        ("PUT", None) => ("PUT", [("etag", bucket.put_object(&key, body.into()))].into_response()),
        ("POST", _) => ("DELETE", bucket.delete_objects(str::from_utf8(&body).unwrap()).into_response()),
        (name, _) => (name, StatusCode::METHOD_NOT_ALLOWED.into_response()),
    };
    bucket.requests.push((operation.to_owned(), query.get("prefix").cloned().unwrap_or(key)));
    response
}

pub struct MockS3 {
    bucket: SharedBucket,
    _runtime: tokio::runtime::Runtime,
}

impl MockS3 {
    /// Returns the server and a workspace that uses it. The bucket's `live/` holds the same queries as the workspace's.
    pub fn start() -> (Self, Workspace) {
        let (bucket, mut workspace) = (SharedBucket::default(), Workspace::new());
        for (path, content) in workspace.read_files("live") {
            bucket.lock().unwrap().put_object(&format!("live/{path}"), content);
        }
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        workspace.environment = vec![
            ("AWS_ENDPOINT_URL", format!("http://{}", listener.local_addr().unwrap())),
            ("AWS_ACCESS_KEY_ID", "test".to_owned()),
            ("AWS_SECRET_ACCESS_KEY", "test".to_owned()),
        ];
        let router = Router::new().fallback(handle_request).with_state(bucket.clone());
        runtime.spawn(axum::serve(listener, router).into_future());
        (Self { bucket, _runtime: runtime }, workspace)
    }

    pub fn lock(&self) -> MutexGuard<'_, Bucket> {
        self.bucket.lock().unwrap()
    }

    pub fn wait_until(&self, description: &str, predicate: impl Fn(&Bucket) -> bool) {
        let deadline = std::time::Instant::now() + Duration::from_secs(60);
        while !predicate(&self.lock()) {
            assert!(std::time::Instant::now() < deadline, "timed out waiting for {description}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Writes a savepoint where Flink would, and adopts it as the snapshot `id` of `s3://bucket/archive`.
    pub fn adopt_savepoint(&self, workspace: &Workspace, id: &str) {
        let directory = format!("archive/snapshots/{id}/{}", crate::workspace::SAVEPOINT);
        for (name, content) in crate::workspace::build_savepoint() {
            self.lock().put_object(&format!("{directory}/{name}"), content);
        }
        workspace.run_command(&format!("adopt s3://bucket/archive s3://bucket/{directory} --id={id}"));
    }
}

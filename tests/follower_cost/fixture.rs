//! Synthetic checkpoints in a `MockS3`, and follower processes that read them.

use std::{
    ffi::OsStr,
    fs,
    io::{Cursor, Write},
    ops::Range,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use statestore::prefetch::cache::{Cache, CacheKey};
use tempfile::TempDir;

use crate::mock_s3::MockS3;

pub const LOCATION: &str = "s3://state/job";
const FILE_CONTENT: &str = "content";

pub fn format_sst_key(partition: u32, version: u32) -> String {
    format!("job/state/0/{partition}/SSTs/{version}.sst")
}

pub fn write_spark_snapshot(store: &MockS3, partition: u32, version: u32) {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file("metadata", zip::write::SimpleFileOptions::default()).unwrap();
    let sst = json!({"dfsSstFileName": format!("{version}.sst"), "sizeBytes": FILE_CONTENT.len()});
    write!(zip, "v1\n{}", json!({"sstFiles": [sst]})).unwrap();
    store.put_object(&format_sst_key(partition, version), FILE_CONTENT);
    store.put_object(&format!("job/state/0/{partition}/{version}.zip"), zip.finish().unwrap().into_inner());
}

/// Writes a snapshot of each partition, and the commit of the batch that produces `version`.
pub fn write_spark_batch(store: &MockS3, partition_count: u32, version: u32) {
    (0..partition_count).for_each(|partition| write_spark_snapshot(store, partition, version));
    store.put_object(&format!("job/commits/{}", version - 1), "v1\n{}");
}

/// Replaces the last checkpoint with one in which subtask `index` has the SST `job/shared/<ssts[index]>`, and its
/// own `MANIFEST` at `job/shared/manifest-<id>-<index>`.
pub fn write_flink_checkpoint(store: &MockS3, id: i64, ssts: &[&str]) {
    let encode_text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let one = 1i32.to_be_bytes();
    let operator = [&one[..], &[0; 25], &(ssts.len() as i32).to_be_bytes()].concat();
    let mut metadata = [&b"\x49\x60\x67\x2d\0\0\0\x03"[..], &id.to_be_bytes(), &[0; 4], &operator].concat();
    for (index, sst) in (0i32..).zip(ssts) {
        metadata.extend(
            [&index.to_be_bytes()[..], &[0; 8], &[5], &[0; 8], &encode_text("backend"), &[0; 9]].concat(),
        );
        for (name, key) in [
            ("000001.sst", format!("job/shared/{sst}")),
            ("MANIFEST-1", format!("job/shared/manifest-{id}-{index}")),
        ] {
            store.put_object(&key, FILE_CONTENT);
            let (size, uri) = ((FILE_CONTENT.len() as i64).to_be_bytes(), format!("s3://state/{key}"));
            metadata.extend([&one[..], &encode_text(name), &[2], &size, &encode_text(&uri)].concat());
        }
        metadata.extend([0; 9]);
    }
    let mut bucket = store.lock();
    bucket.objects.insert(format!("job/chk-{id}/_metadata"), metadata);
    bucket.objects.remove(&format!("job/chk-{}/_metadata", id - 1));
}

pub struct Follower {
    process: Child,
    directory: TempDir,
}

impl Follower {
    /// Starts a follower that caches `partitions`, or the whole state if that is `None`. The environment
    /// variable `FOLLOWER_BINARY` selects another build for comparison.
    pub fn start(store: &MockS3, partitions: Option<Range<u32>>) -> Self {
        let mut arguments = Vec::from_iter(partitions.is_some().then(|| "--on-demand".to_owned()));
        arguments.extend(
            partitions.into_iter().flatten().map(|index| format!("--keep={LOCATION}/state/0/{index}")),
        );
        Self::start_in(tempfile::tempdir().unwrap(), store, &arguments)
    }

    pub fn start_in(directory: TempDir, store: &MockS3, arguments: &[impl AsRef<OsStr>]) -> Self {
        let binary = std::env::var("FOLLOWER_BINARY").unwrap_or(env!("CARGO_BIN_EXE_statestore").into());
        let mut command = Command::new(binary);
        command.args(["prefetch", LOCATION, "--follow", "--rocksdb-only", "--into"]).arg(directory.path());
        command.args(arguments);
        let credentials = [("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test")];
        command.env_clear().envs(credentials).env("AWS_ENDPOINT_URL", &store.endpoint);
        Self { process: command.stderr(Stdio::null()).spawn().unwrap(), directory }
    }

    /// Writes the file `name` atomically by renaming it, as the agent does.
    pub fn write_control_file(&self, name: &str, content: &str) {
        let temporary_path = self.directory.path().join("control.next");
        fs::write(&temporary_path, content).unwrap();
        fs::rename(temporary_path, self.directory.path().join(name)).unwrap();
    }

    pub fn announce_revision(&self, revision: u32, follower_count: u32) {
        let announcement =
            json!({"followerCount": follower_count, "revisions": {LOCATION: revision.to_string()}});
        self.write_control_file("announcement.json", &announcement.to_string());
    }

    /// Writes a request as a hook does.
    pub fn request_file(&self, key: &str) {
        let uri = format!("s3://state/{key}");
        let object = Cache::new(self.directory.path()).get_object_path(CacheKey::from_name(&uri));
        self.write_control_file(&format!("wanted/{}", object.file_name().unwrap().display()), &uri);
    }

    pub fn has_cached(&self, key: &str) -> bool {
        Cache::new(self.directory.path())
            .get_object_path(CacheKey::from_name(&format!("s3://state/{key}")))
            .exists()
    }

    pub async fn wait_until_cached(&self, key: &str) {
        wait_until(key, || self.has_cached(key)).await;
    }

    /// Returns `Value::Null` until the follower has written `status.json`.
    pub fn read_status(&self) -> Value {
        let json = fs::read(self.directory.path().join("status.json")).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// The timeout is shorter than the 100 s between the probes of one of 50 idle followers.
pub async fn wait_until(description: &str, predicate: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !predicate() {
        assert!(Instant::now() < deadline, "timed out waiting for {description}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

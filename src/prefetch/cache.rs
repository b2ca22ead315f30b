//! The cache directory. The hook reads the same layout, which docs/architecture.md describes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind, Read, Write},
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use crc_fast::{CrcAlgorithm, Digest};
use sha2::{Digest as _, Sha256};
use tracing::debug;

use super::direct_io::{self, AlignedBuffer, BUFFER_BYTES};
use crate::{
    api::names::FOLLOWER_STATUS_FILE,
    protocol::{
        AgentCommand, Announcement, ControlFile, FollowerStatus, MAX_COMMAND_BYTES, decode_message,
        encode_message,
    },
};

/// The unit in which a file is downloaded, checksummed and resumed.
pub const PART_BYTES: u64 = 8 << 20;

const CHECKSUM_ALGORITHM: CrcAlgorithm = CrcAlgorithm::Crc64Nvme;

const OBJECTS_DIRECTORY: &str = "objects";
const PARTIAL_DIRECTORY: &str = "partial";
const CHECKSUMS_DIRECTORY: &str = "sums";
const REQUESTS_DIRECTORY: &str = "wanted";
const HEARTBEAT_FILE: &str = "heartbeat";
const MAX_REQUEST_BYTES: u64 = 4096;
/// For `Unthrottle` and `ExpectPartitions`, which the operator repeats every few seconds while they apply.
const COMMAND_TTL: Duration = Duration::from_secs(10);
/// After this time without a new announcement, the follower polls the store.
const ANNOUNCEMENT_TTL: Duration = Duration::from_secs(20);

/// A file's name in the cache: the SHA-256 of its URI, with `#<offset>` appended for a segment of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheKey([u8; 32]);

impl CacheKey {
    pub fn from_name(name: &str) -> Self {
        Self(Sha256::digest(name).into())
    }
}

pub struct DiskSpace {
    pub free_bytes: u64,
    capacity_bytes: u64,
}

impl DiskSpace {
    pub fn compute_headroom_bytes(&self, headroom_percent: u8) -> u64 {
        self.capacity_bytes / 100 * u64::from(headroom_percent)
    }
}

#[derive(Clone)]
pub struct Cache {
    root: PathBuf,
}

impl Cache {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    /// The cache may be deleted at any moment, so every poll calls this.
    pub fn create_directories(&self) -> io::Result<()> {
        [OBJECTS_DIRECTORY, PARTIAL_DIRECTORY, CHECKSUMS_DIRECTORY, REQUESTS_DIRECTORY]
            .iter()
            .try_for_each(|directory| fs::create_dir_all(self.root.join(directory)))
    }

    /// Makes this process the only writer until the returned file is dropped. Returns `None` if another process
    /// holds the lock.
    pub fn try_lock(&self) -> io::Result<Option<File>> {
        self.create_directories()?;
        let directory = File::open(&self.root)?;
        match directory.try_lock() {
            Ok(()) => Ok(Some(directory)),
            Err(fs::TryLockError::WouldBlock) => Ok(None),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }

    pub fn get_object_path(&self, key: CacheKey) -> PathBuf {
        self.get_path(OBJECTS_DIRECTORY, key)
    }

    pub fn get_root_path(&self) -> &Path {
        &self.root
    }

    pub fn get_requests_path(&self) -> PathBuf {
        self.root.join(REQUESTS_DIRECTORY)
    }

    /// Returns when a file was last published or deleted.
    pub fn get_objects_change_time(&self) -> io::Result<SystemTime> {
        fs::metadata(self.root.join(OBJECTS_DIRECTORY))?.modified()
    }

    pub fn list_object_keys(&self) -> io::Result<HashSet<CacheKey>> {
        self.list_keys(OBJECTS_DIRECTORY).map(HashSet::from_iter)
    }

    pub fn get_object_size(&self, key: CacheKey) -> Option<u64> {
        fs::metadata(self.get_object_path(key)).ok().map(|metadata| metadata.len())
    }

    /// Returns the published files and their sizes.
    pub fn list_objects(&self) -> io::Result<HashMap<CacheKey, u64>> {
        let add_size = |key| Some((key, self.get_object_size(key)?));
        Ok(self.list_keys(OBJECTS_DIRECTORY)?.into_iter().filter_map(add_size).collect())
    }

    /// Deletes every published or partial file for which `should_keep` is false. Ignores files whose names are
    /// not keys.
    pub fn retain_files(&self, should_keep: impl Fn(CacheKey) -> bool) -> io::Result<()> {
        for directory in [OBJECTS_DIRECTORY, PARTIAL_DIRECTORY, CHECKSUMS_DIRECTORY] {
            for key in self.list_keys(directory)?.into_iter().filter(|key| !should_keep(*key)) {
                remove_if_exists(&self.get_path(directory, key))?;
            }
        }
        Ok(())
    }

    /// Verifies a published file against its checksums. Deletes it and returns false if it is corrupt.
    pub fn scrub_object(&self, key: CacheKey) -> io::Result<bool> {
        let file = match direct_io::open_file(OpenOptions::new().read(true), &self.get_object_path(key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
            file => file?,
        };
        let is_intact = self.list_unverified_parts(key, &file, file.metadata()?.len()).is_empty();
        if !is_intact {
            remove_if_exists(&self.get_object_path(key))?;
        }
        Ok(is_intact)
    }

    /// Starts or resumes a file of `size` bytes. Also returns the parts that remain to be written.
    pub fn open_partial_file(
        &self,
        key: CacheKey,
        size: u64,
    ) -> io::Result<(Arc<PartialFile>, Vec<Range<u64>>)> {
        let (partial_path, mut options) = (self.get_path(PARTIAL_DIRECTORY, key), OpenOptions::new());
        let buffered = options.read(true).write(true).create(true).open(&partial_path)?;
        let direct = (size >= BUFFER_BYTES as u64)
            .then(|| direct_io::open_file(&options, &partial_path))
            .transpose()?;
        let mut checksums =
            OpenOptions::new().append(true).create(true).open(self.get_path(CHECKSUMS_DIRECTORY, key))?;
        let missing_parts = if size > 0 && buffered.metadata()?.len() == size {
            self.list_unverified_parts(key, direct.as_ref().unwrap_or(&buffered), size)
        } else {
            if checksums.metadata()?.len() > 0 {
                checksums.set_len(0)?;
            }
            // Spark does not pass the expected size to the hook, which reads it from this line.
            checksums.write_all(format!("{size}\n").as_bytes())?;
            buffered.set_len(size)?;
            if let Some(file) = &direct {
                // The file system serializes direct writes that must allocate blocks.
                rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, size).ok();
            }
            split_into_parts(size).collect()
        };
        let object_path = self.get_object_path(key);
        Ok((Arc::new(PartialFile { buffered, direct, checksums, partial_path, object_path }), missing_parts))
    }

    /// Returns the keys of the files that hooks are waiting for.
    pub fn list_requests(&self) -> Vec<CacheKey> {
        self.list_keys(REQUESTS_DIRECTORY).unwrap_or_default()
    }

    /// Returns the name in the request for `key`, or `None` until the hook has written all of it.
    pub fn read_request_name(&self, key: CacheKey) -> Option<String> {
        let request = File::open(self.get_path(REQUESTS_DIRECTORY, key)).ok()?;
        let name = io::read_to_string(request.take(MAX_REQUEST_BYTES)).ok()?;
        (CacheKey::from_name(&name) == key).then_some(name)
    }

    /// Updates the request's mtime, which keeps the hook waiting. If that fails, deletes the request, so that the
    /// engine downloads the file itself.
    pub fn touch_request(&self, key: CacheKey) {
        use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};
        // `UTIME_NOW` needs only write access. An explicit time would need ownership of the file.
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let times = Timestamps { last_access: now, last_modification: now };
        let path = self.get_path(REQUESTS_DIRECTORY, key);
        if let Err(error) = utimensat(CWD, &path, &times, AtFlags::SYMLINK_NOFOLLOW) {
            debug!(path = %path.display(), %error, "cannot touch a hook's request");
            self.delete_request(key);
        }
    }

    /// Ends the hook's wait for `key`. If the deletion fails, the wait times out.
    pub fn delete_request(&self, key: CacheKey) {
        let path = self.get_path(REQUESTS_DIRECTORY, key);
        if let Err(error) = remove_if_exists(&path) {
            debug!(path = %path.display(), %error, "cannot delete a hook's request");
        }
    }

    /// A hook waits for files only while the heartbeat's mtime is recent.
    pub fn write_heartbeat(&self) -> io::Result<()> {
        fs::write(self.root.join(HEARTBEAT_FILE), "\n")
    }

    /// Whether the operator has sent `AgentCommand::Unthrottle` within `COMMAND_TTL`.
    pub fn is_unthrottled(&self) -> bool {
        self.is_recent(ControlFile::Unthrottle, COMMAND_TTL)
    }

    /// Returns when the agent last wrote `file`.
    pub fn get_command_time(&self, file: ControlFile) -> Option<SystemTime> {
        fs::metadata(self.root.join(file.as_str())).and_then(|metadata| metadata.modified()).ok()
    }

    /// Returns the partitions of the last `AgentCommand::AssignPartitions`, which does not expire.
    pub fn read_assignment(&self) -> Option<BTreeSet<String>> {
        match self.read_command(ControlFile::Assignment)? {
            AgentCommand::AssignPartitions(directories) => Some(directories),
            _ => None,
        }
    }

    /// Returns the partitions of an `AgentCommand::ExpectPartitions` that was sent within `COMMAND_TTL`.
    pub fn read_expected_partitions(&self) -> BTreeSet<String> {
        let file = ControlFile::ExpectedPartitions;
        match self.is_recent(file, COMMAND_TTL).then(|| self.read_command(file)).flatten() {
            Some(AgentCommand::ExpectPartitions(directories)) => directories,
            _ => BTreeSet::new(),
        }
    }

    /// An announcement that is older than `ANNOUNCEMENT_TTL` loses its `revisions`.
    pub fn read_announcement(&self) -> Announcement {
        let Some(AgentCommand::Announce(mut announcement)) = self.read_command(ControlFile::Announcement)
        else {
            return Announcement::default();
        };
        if !self.is_recent(ControlFile::Announcement, ANNOUNCEMENT_TTL) {
            announcement.revisions.clear();
        }
        announcement
    }

    /// Returns the disk usage of the partial files.
    pub fn measure_partial_bytes(&self) -> io::Result<u64> {
        let get_allocated_bytes = |key| {
            fs::metadata(self.get_path(PARTIAL_DIRECTORY, key)).map_or(0, |metadata| metadata.blocks() * 512)
        };
        Ok(self.list_keys(PARTIAL_DIRECTORY)?.into_iter().map(get_allocated_bytes).sum())
    }

    /// Returns the default status if there is no readable one.
    pub fn read_status(&self) -> FollowerStatus {
        self.read_json_file(FOLLOWER_STATUS_FILE)
            .and_then(|json| decode_message(&json).ok())
            .unwrap_or_default()
    }

    pub fn write_status(&self, status: &FollowerStatus) -> io::Result<()> {
        let temporary_path = self.root.join(format!("{FOLLOWER_STATUS_FILE}.next"));
        fs::write(&temporary_path, encode_message(status)?)?;
        fs::rename(temporary_path, self.root.join(FOLLOWER_STATUS_FILE))
    }

    pub fn get_publish_time(&self, key: CacheKey) -> Option<SystemTime> {
        fs::metadata(self.get_object_path(key)).and_then(|metadata| metadata.modified()).ok()
    }

    pub fn measure_disk_space(&self) -> io::Result<DiskSpace> {
        let disk = rustix::fs::statvfs(&self.root)?;
        Ok(DiskSpace {
            free_bytes: disk.f_bavail * disk.f_frsize,
            capacity_bytes: disk.f_blocks * disk.f_frsize,
        })
    }

    fn is_recent(&self, file: ControlFile, ttl: Duration) -> bool {
        self.get_command_time(file).is_some_and(|time| time.elapsed().unwrap_or_default() < ttl)
    }

    /// Returns `None` if `file` is absent or cannot be decoded.
    fn read_command(&self, file: ControlFile) -> Option<AgentCommand> {
        let result = AgentCommand::decode_body(file, &self.read_json_file(file.as_str())?);
        result.inspect_err(|error| debug!(file = file.as_str(), %error, "ignoring a control file")).ok()
    }

    fn read_json_file(&self, name: &str) -> Option<Vec<u8>> {
        let mut json = Vec::new();
        File::open(self.root.join(name)).ok()?.take(MAX_COMMAND_BYTES as u64).read_to_end(&mut json).ok()?;
        Some(json)
    }

    fn get_path(&self, directory: &str, key: CacheKey) -> PathBuf {
        self.root.join(directory).join(hex::encode(key.0))
    }

    fn list_keys(&self, directory: &str) -> io::Result<Vec<CacheKey>> {
        let mut keys = Vec::new();
        for entry in fs::read_dir(self.root.join(directory))? {
            let mut key = [0; 32];
            if hex::decode_to_slice(entry?.file_name().as_encoded_bytes(), &mut key).is_ok() {
                keys.push(CacheKey(key));
            }
        }
        Ok(keys)
    }

    /// Returns the parts of `file` whose checksum is absent or wrong. Checksums are not synced together with the
    /// data, so after a crash a recorded checksum alone does not prove that its part was written.
    fn list_unverified_parts(&self, key: CacheKey, file: &File, size: u64) -> Vec<Range<u64>> {
        let journal = fs::read_to_string(self.get_path(CHECKSUMS_DIRECTORY, key)).unwrap_or_default();
        let parse_entry = |line: &str| {
            let (offset, checksum) = line.split_once(' ')?;
            offset.parse().ok().zip(checksum.parse().ok())
        };
        let checksums: BTreeMap<u64, u64> = journal.lines().filter_map(parse_entry).collect();
        let mut buffer = AlignedBuffer::default();
        let mut compute_checksum = |part: &Range<u64>| {
            let mut digest = Digest::new(CHECKSUM_ALGORITHM);
            for offset in part.clone().step_by(BUFFER_BYTES) {
                digest.update(buffer.read_at(file, offset).ok()?);
            }
            Some(digest.finalize())
        };
        split_into_parts(size)
            .filter(|part| {
                checksums.get(&part.start).is_none_or(|expected| compute_checksum(part) != Some(*expected))
            })
            .collect()
    }
}

/// A file that is being downloaded. The hook cannot see it until it is published.
pub struct PartialFile {
    /// For the last bytes of the file. They go through the page cache, because RocksDB reads them first.
    buffered: File,
    /// For full buffers.
    direct: Option<File>,
    checksums: File,
    partial_path: PathBuf,
    object_path: PathBuf,
}

impl PartialFile {
    pub fn create_writer(self: &Arc<Self>, part: Range<u64>, mut buffer: AlignedBuffer) -> PartWriter {
        buffer.clear();
        PartWriter {
            file: self.clone(),
            offset: part.start,
            part,
            digest: Digest::new(CHECKSUM_ALGORITHM),
            buffer,
        }
    }

    pub fn publish(&self) -> io::Result<()> {
        self.buffered.sync_data()?;
        fs::rename(&self.partial_path, &self.object_path)
    }
}

/// Writes one part, one buffer at a time.
pub struct PartWriter {
    file: Arc<PartialFile>,
    part: Range<u64>,
    offset: u64,
    digest: Digest,
    pub buffer: AlignedBuffer,
}

impl PartWriter {
    /// Writes `buffer`. After the last bytes of the part, also appends the part's checksum.
    pub fn flush(&mut self) -> io::Result<()> {
        let (file, bytes) = (&self.file, self.buffer.as_bytes());
        let direct = file.direct.as_ref().filter(|_| self.buffer.is_full());
        self.digest.update(bytes);
        direct.unwrap_or(&file.buffered).write_all_at(bytes, self.offset)?;
        self.offset += bytes.len() as u64;
        self.buffer.clear();
        if self.offset == self.part.end {
            // The leading line break terminates a line that a crash has truncated.
            let line = format!("\n{} {}\n", self.part.start, self.digest.finalize());
            (&file.checksums).write_all(line.as_bytes())?;
        }
        Ok(())
    }
}

fn split_into_parts(size: u64) -> impl Iterator<Item = Range<u64>> {
    (0..size).step_by(PART_BYTES as usize).map(move |start| start..size.min(start + PART_BYTES))
}

fn remove_if_exists(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE_SIZE: u64 = 2 * PART_BYTES + 5;

    fn write_part(partial_file: &Arc<PartialFile>, part: &Range<u64>) {
        let mut writer = partial_file.create_writer(part.clone(), AlignedBuffer::default());
        for chunk in vec![7; (part.end - part.start) as usize].chunks(BUFFER_BYTES) {
            writer.buffer.append(chunk);
            writer.flush().unwrap();
        }
    }

    fn flip_bit(path: &Path, offset: u64) {
        OpenOptions::new().write(true).open(path).unwrap().write_all_at(&[6], offset).unwrap();
    }

    /// The hook's unit tests assert the same keys.
    #[test]
    fn keys_match_the_keys_that_the_hook_computes() {
        let fixture = include_str!("../../tests/fixtures/protocol/cache-keys.tsv");
        assert!(fixture.lines().count() >= 5);
        for (uri, expected_key) in fixture.lines().map(|line| line.split_once('\t').unwrap()) {
            let path = Cache::new("/cache".as_ref()).get_object_path(CacheKey::from_name(uri));
            assert_eq!(path, Path::new("/cache/objects").join(expected_key), "{uri}");
        }
    }

    #[test]
    fn resumed_file_keeps_only_the_parts_that_match_their_checksums() {
        let directory = tempfile::tempdir().unwrap();
        let (cache, key) = (Cache::new(directory.path()), CacheKey::from_name("s3://b/a"));
        cache.create_directories().unwrap();
        let (partial_file, parts) = cache.open_partial_file(key, FILE_SIZE).unwrap();
        write_part(&partial_file, &parts[0]);
        write_part(&partial_file, &parts[1]);
        flip_bit(&partial_file.partial_path, PART_BYTES + 1);

        assert_eq!(cache.open_partial_file(key, FILE_SIZE).unwrap().1, parts[1..]);
        assert!(cache.list_objects().unwrap().is_empty());
    }

    #[test]
    fn scrubbing_deletes_a_file_with_a_flipped_bit() {
        let directory = tempfile::tempdir().unwrap();
        let (cache, key) = (Cache::new(directory.path()), CacheKey::from_name("s3://b/a"));
        cache.create_directories().unwrap();
        let (partial_file, parts) = cache.open_partial_file(key, FILE_SIZE).unwrap();
        parts.iter().for_each(|part| write_part(&partial_file, part));
        partial_file.publish().unwrap();
        assert!(cache.scrub_object(key).unwrap());
        assert_eq!(cache.list_objects().unwrap(), [(key, FILE_SIZE)].into());

        flip_bit(&cache.get_object_path(key), FILE_SIZE - 1);
        assert!(!cache.scrub_object(key).unwrap());
        assert!(cache.list_objects().unwrap().is_empty());
    }
}

//! The errors that keep a cache incomplete. Each message includes its causes, because it goes into the status.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum PrefetchError {
    /// The poll of a checkpoint location failed. `PollSchedule` retries it.
    #[error("{0:#}")]
    CheckpointUnreadable(anyhow::Error),
    #[error("cannot use the cache directory: {0}")]
    CacheUnusable(io::Error),
    #[error("the checkpoint does not fit on the disk, with {headroom_percent}% of the disk left free")]
    DiskFull { headroom_percent: u8 },
    #[error("cannot fetch {uri}: {error}")]
    Download { uri: String, error: DownloadError },
}

#[derive(Debug, thiserror::Error)]
pub enum DownloadError {
    #[error("{0:#}")]
    Store(anyhow::Error),
    #[error("cannot write to the cache: {0}")]
    CacheWrite(io::Error),
    #[error("the object has {actual} bytes, but the checkpoint expects {expected}")]
    SizeMismatch { actual: u64, expected: u64 },
    #[error("the store sent more bytes than the requested range")]
    ResponseTooLong,
    #[error("the store sent fewer bytes than the requested range")]
    ResponseTooShort,
}

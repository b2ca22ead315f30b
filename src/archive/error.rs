//! The errors of archive operations, classified by what the caller does next.

use crate::store::StoreError;

pub type ArchiveResult<T> = Result<T, ArchiveError>;

/// Each variant holds the message with its chain of causes.
#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    /// The request is invalid or the snapshot is corrupt, so a retry would fail in the same way.
    #[error(transparent)]
    Permanent(anyhow::Error),
    /// An object was deleted or replaced during the operation. A checkpoint copy restarts from a new listing.
    #[error(transparent)]
    NotFound(anyhow::Error),
    /// Any other failure, such as an unreachable store. The whole command may be retried.
    #[error(transparent)]
    Transient(anyhow::Error),
}

impl From<StoreError> for ArchiveError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::NotFound(error) => Self::NotFound(error),
            StoreError::Other(error) => Self::Transient(error),
        }
    }
}

/// Never returns `Permanent`, so an `ArchiveError` must not be wrapped with `anyhow::Context` and converted back.
impl From<anyhow::Error> for ArchiveError {
    fn from(error: anyhow::Error) -> Self {
        StoreError::from(error).into()
    }
}

impl From<serde_json::Error> for ArchiveError {
    fn from(error: serde_json::Error) -> Self {
        Self::Transient(error.into())
    }
}

/// Like `anyhow::bail!`, but returns `ArchiveError::Permanent`.
macro_rules! bail_permanent {
    ($($message:tt)+) => {
        return Err($crate::archive::error::ArchiveError::Permanent(anyhow::anyhow!($($message)+)))
    };
}

/// Like `anyhow::ensure!`, but returns `ArchiveError::Permanent`.
macro_rules! ensure_permanent {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::archive::error::ArchiveError::Permanent(anyhow::anyhow!($($message)+)));
        }
    };
}

pub(super) use {bail_permanent, ensure_permanent};

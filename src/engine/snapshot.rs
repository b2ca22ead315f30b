//! The strategies by which an engine takes a snapshot, and the file layouts that the archive needs for each.

use std::collections::BTreeMap;

use anyhow::Result;
use async_trait::async_trait;
use jiff::Timestamp;

use crate::{
    api::SavepointFormat,
    store::{DirectoryListing, Location, Stores},
};

#[derive(Clone, Copy, strum::EnumIs)]
pub enum SnapshotStrategy {
    /// The engine writes savepoints into the snapshot's directory, and the archive adopts them. A job starts
    /// directly from a savepoint.
    Savepoint(&'static dyn SavepointLayout),
    /// The archive copies the job's checkpoint directories. A restore copies them to a new location.
    CheckpointCopy(&'static dyn CheckpointLayout),
}

impl SnapshotStrategy {
    pub fn savepoint_layout(self) -> Option<&'static dyn SavepointLayout> {
        match self {
            Self::Savepoint(layout) => Some(layout),
            Self::CheckpointCopy(_) => None,
        }
    }

    pub fn checkpoint_layout(self) -> Option<&'static dyn CheckpointLayout> {
        match self {
            Self::Savepoint(_) => None,
            Self::CheckpointCopy(layout) => Some(layout),
        }
    }

    /// Returns whether a job's checkpoints can reference the files of the snapshot that the job started from.
    pub fn can_jobs_claim_snapshots(self) -> bool {
        match self {
            Self::Savepoint(_) => true,
            Self::CheckpointCopy(_) => false,
        }
    }
}

/// The names that an engine writes in a snapshot's directory. They prove that the archive may delete an object.
pub trait SavepointLayout: Sync {
    /// Returns whether `name` has the form of a savepoint's directory name.
    fn is_savepoint_directory(&self, name: &str) -> bool;

    /// Returns whether `path`, relative to a snapshot's directory, is a savepoint's file or its temporary form.
    fn is_savepoint_file(&self, path: &str) -> bool;
}

/// What the archive must know to copy a checkpoint directory and to restore the copy elsewhere.
///
/// Every `path` is relative to the checkpoint directory.
#[async_trait]
pub trait CheckpointLayout: Sync {
    /// Returns whether `listing` is a checkpoint directory that has both commits and state.
    fn is_stateful_directory(&self, listing: &DirectoryListing) -> bool;

    /// Returns the size, by path, of each file that a coordinator reads to resume from `checkpoint_id`. The files
    /// that the workers read are in the checkpoint's `RestoreSet`.
    async fn list_coordinator_files(
        &self,
        stores: &Stores,
        directory: &Location,
        checkpoint_id: i64,
    ) -> Result<BTreeMap<String, u64>>;

    /// Returns whether any of `paths` belongs to a stateful operator.
    fn has_state_files(&self, paths: &[&str]) -> bool;

    /// Returns the path of the first state store that `checkpoint_id` wrote and that `paths` has no file of.
    async fn find_missing_store(
        &self,
        stores: &Stores,
        directory: &Location,
        checkpoint_id: i64,
        paths: &[&str],
    ) -> Result<Option<String>>;

    /// Returns whether `name` has the form of the RocksDB files that snapshots share in the archive's pool.
    fn is_pool_file(&self, name: &str) -> bool;

    /// Returns the path of the file that holds the id of the query that owns a checkpoint directory.
    fn identity_path(&self) -> &'static str;

    /// Returns the content for `identity_path` in a restored directory. `original` is the snapshot's file, and
    /// `restored` is the file that an earlier attempt at the same restore wrote.
    fn assign_identity(&self, original: &[u8], restored: Option<&[u8]>) -> Result<Vec<u8>>;

    /// Returns whether the file at `path` references other files by absolute path.
    fn has_absolute_paths(&self, path: &str) -> bool;

    /// Returns the `content` of such a file, with its absolute paths moved to `directory`.
    fn rewrite_paths(&self, content: &[u8], directory: &Location) -> Result<Vec<u8>>;

    /// Returns whether the engine resumes from a directory as soon as `file` exists. A restore writes such
    /// files last.
    fn is_resume_marker(&self, file: &Location) -> bool;

    /// Returns `None` if the engine's file sinks need no preparation for a restore.
    fn file_sink_log(&self) -> Option<&'static FileSinkLog>;
}

/// The format of the log in which a file sink records its committed batches.
pub struct FileSinkLog {
    /// The log's directory, relative to the sink's path.
    pub directory: &'static str,
    /// The content of an entry that lists no output file.
    pub empty_entry: &'static [u8],
    /// Returns the names of the entries that a log needs in order to continue after a batch, oldest first.
    pub list_entry_names: fn(i64) -> Vec<String>,
}

/// One attempt to take a savepoint of each job of a coordinator.
pub struct SavepointRequest<'a> {
    /// Requests with the same id start only one savepoint, unless the coordinator was replaced.
    pub attempt_id: String,
    pub directory: &'a str,
    pub format: SavepointFormat,
    /// After an interrupted attempt, the time from which the job's exception history is searched for the cause.
    pub interrupted_since: Option<Timestamp>,
    /// Whether to trigger the savepoint although a worker's access cannot be probed.
    pub allows_unverified_access: bool,
}

/// In ascending order of severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SavepointFailure {
    /// The coordinator could not start or finalize the savepoint. The job is unaffected.
    OnCoordinator,
    /// The job failed over during the savepoint, perhaps because of the savepoint.
    Interrupted,
    /// The savepoint blocked checkpoints for the whole checkpoint timeout.
    TimedOut,
    /// Flink counts this against `tolerable-failed-checkpoints`, and by default restarts the job.
    OnWorker,
}

/// The result of polling a coordinator for the sources of a snapshot.
#[derive(Clone, Debug, PartialEq)]
pub enum SnapshotSources {
    /// The snapshot cannot be taken yet, for the given reason.
    NotRunning(&'static str),
    /// The workers' write access is being probed. No savepoint is triggered in this state or the next two.
    VerifyingAccess(String),
    AccessDenied(String),
    AccessUnverified(String),
    InProgress,
    Failed(String),
    SavepointFailed(SavepointFailure, String),
    /// The URIs of the savepoints to adopt, or of the checkpoint directories to copy.
    Found(Vec<String>),
}

/// One savepoint or query of a restored snapshot.
pub struct RestoredPart<'a> {
    /// The name of the part's directory in the snapshot.
    pub name: &'a str,
    pub checkpoint_id: i64,
    /// The directory from which the job starts.
    pub directory: &'a Location,
}

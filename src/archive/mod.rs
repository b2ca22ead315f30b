//! One job's snapshots in a store.
//!
//! ```text
//! snapshots/<id>/manifest.json   written last, and deleted first
//! snapshots/<id>/statestore.json records which objects statestore wrote, while there is no manifest
//! snapshots/<id>/<part>/         a savepoint, or a query's checkpoint directory without its SSTs
//! pool/                          Spark's SSTs, which snapshots share
//! statestore-pool.json           the ETag or CRC of each object in the pool
//! holds/<id>                     prevents the deletion of a snapshot that a job is about to start from
//! leases/, uploads/              the operations and multipart uploads in progress
//! ```

mod directory;
mod error;
pub mod file_sink;
mod integrity;
mod layout;
mod lease;
mod manifest;
mod ownership;
mod pool;
mod prune;
mod restore;
mod take;
mod target;

pub use self::{
    directory::Archive,
    error::{ArchiveError, ArchiveResult},
    manifest::Manifest,
    prune::PruneOutcome,
    restore::SnapshotSelector,
    take::SnapshotOptions,
};

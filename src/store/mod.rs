//! Locations in an object store or a file system, and the clients that access them.

mod checksum;
mod clients;
mod copy;
mod error;
mod list_validation;
mod listing;
mod location;
mod objects;

pub use self::{
    checksum::Hasher,
    clients::{INSTANCE_CREDENTIALS_VARIABLE, Stores},
    copy::Copier,
    error::{StoreError, StoreResult, convert_store_error},
    listing::DirectoryListing,
    location::{Location, strip_credentials},
    objects::read_body,
};
pub use crate::api::location::StoreKind;

/// The directories in a job's archive. None of them may contain a checkpoint directory.
pub const ARCHIVE_DIRECTORIES: [&str; 5] = ["snapshots", "pool", "holds", "leases", "uploads"];

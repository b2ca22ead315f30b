//! The custom resources, their validation, and the names that the components share.

mod byte_size;
pub mod condition;
mod crds;
pub mod decode;
mod field_error;
pub mod location;
mod memory_plan;
mod message_limit;
pub mod names;
mod profile;
mod profile_status;
mod reason;
pub mod reference;
mod restore;
mod restore_request;
mod rocksdb;
mod schedule;
mod size_limits;
mod snapshot;
mod store_access;
pub mod validation;
pub mod yaml;

pub use byte_size::{ByteSize, parse_quantity};
pub use crds::build_crds;
pub use memory_plan::*;
pub use message_limit::truncate_message;
pub use profile::*;
pub use profile_status::*;
pub use reason::*;
pub use restore::*;
pub use restore_request::*;
pub use rocksdb::*;
pub use schedule::Schedule;
pub use size_limits::*;
pub use snapshot::*;
pub use store_access::VolumeClaim;

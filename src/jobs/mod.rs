//! The specs and outcomes of the follower, placeholder, archive and probe Jobs. No I/O.

pub mod archive_job;
pub mod follower_job;
pub mod placeholder;
pub mod probe_job;
mod settings;
pub mod store_pod;

pub use self::settings::JobSettings;

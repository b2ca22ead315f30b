//! Fills a cache directory with the files of checkpoints, once or for as long as the job runs.
//!
//! `run` is the event loop. `Watcher` polls the store and builds a `PrefetchPlan`, and `Prefetcher` downloads
//! the planned files, serves the hooks' requests and reports the status.

mod active_downloads;
mod backoff;
mod bandwidth;
mod blocking;
pub mod cache;
mod cache_events;
mod command_reader;
mod counting_store;
mod direct_io;
mod disk_manager;
mod download;
mod error;
mod failure_tracker;
mod hook_requests;
mod inventory;
mod meter;
mod on_demand;
mod options;
mod plan;
mod prefetcher;
mod rate_limiter;
mod retry;
mod run;
mod schedule;
mod scrub;
mod status_reporter;
mod warmth;
mod watcher;

pub use self::{options::PrefetchOptions, run::run};

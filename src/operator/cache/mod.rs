//! Watches, indexes and the latest reports of agents and coordinators.

pub mod agents;
pub mod cluster;
pub mod index;
mod invalid_objects;
pub mod job_views;
pub mod oom_kills;
pub mod published_templates;
pub mod reachability;
pub mod rocksdb_metrics;
pub mod route_tables;
mod signal_tracker;
pub mod triggers;
mod ttl_cache;
mod watch_set;
pub mod watches;

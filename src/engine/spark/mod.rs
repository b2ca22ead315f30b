//! Spark Structured Streaming, 3.5 and 4.x.

mod checkpoint;
mod completeness;
mod driver;
mod implementation;
mod layout;
mod pod_detection;
mod preview;
mod query_id;
mod query_metadata;
mod records;
mod rocksdb;
mod settings;
mod sink_log;
mod snapshot;
mod versions;

pub(super) use implementation::Spark;

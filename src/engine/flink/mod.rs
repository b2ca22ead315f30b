//! Apache Flink 1.20 and 2.x.

mod access;
mod checkpoint;
mod command;
mod config;
mod failover;
mod file_collector;
mod full_checkpoints;
mod hook_client;
mod implementation;
mod job_view;
mod layout;
mod memory;
pub mod metadata;
pub mod partition_name;
mod partitions;
mod pod_detection;
mod preview;
mod reader;
mod redaction;
pub mod reserve;
mod rest;
mod revision;
mod rocksdb;
mod rocksdb_metrics;
mod savepoint;
mod settings;
mod snapshot;
mod temporary_directories;
mod workers;

pub(super) use implementation::Flink;

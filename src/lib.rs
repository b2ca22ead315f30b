//! statestore keeps the state of streaming jobs warm on the nodes that they will recover on.
//!
//! A module imports only modules that follow it in this order: `cli`, `operator`, `webhook`, `agent`, `jobs`,
//! `placement`, `prefetch`, `archive`, `mutation`, `engine`, `kubernetes`, `store`, `protocol`, `api`.

mod agent;
pub mod api;
pub mod archive;
pub mod cli;
pub mod engine;
#[cfg(test)]
mod fixtures;
mod jobs;
mod kubernetes;
pub mod mutation;
mod operator;
pub mod placement;
pub mod prefetch;
pub mod protocol;
pub mod store;
mod webhook;

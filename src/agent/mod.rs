//! The node agent: a CSI driver for inline volumes. It depends on neither the operator nor the API server.

mod csi;
mod directories;
mod disk;
mod memory_sampler;
mod mounts;
mod options;
mod request;
mod run;
mod server;
mod state;
mod trash;
mod usage;

pub use self::{options::AgentOptions, run::run};

//! Plans replicas and routes. Pure: no Kubernetes client and no I/O.

mod coverage;
mod input;
mod reassignment;
mod replicas;
mod routes;
mod spread;
pub mod standby_nodes;
mod targets;
#[cfg(test)]
mod tests;

pub use self::{
    input::{PartitionAssignments, Placement, PlacementInput, ReplicaNode, Worker},
    routes::build_initial_routes,
    spread::Suitability,
};

//! Helpers for pods, scheduling, resources and evictions.

pub mod capacity;
pub mod drain;
pub mod events;
pub mod eviction;
pub mod karpenter;
pub mod pod;
pub mod resources;
pub mod scheduling;
pub mod signals;

/// The name under which the operator applies objects and reports events.
pub const FIELD_MANAGER: &str = "statestore";

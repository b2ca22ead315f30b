//! Profile + pod → mutated pod. No I/O: the webhook, `render` and the templates all use [`mutate_pod`].

mod capacity;
mod edit;
mod environment;
mod error;
mod memory;
mod mutate;
mod placement;
mod platform;
mod reserve;
pub mod selinux;
mod spread;
pub mod templates;
mod volumes;

pub use self::{
    capacity::mutate_within_capacity,
    environment::{HOOK_OPTION_KEY, format_coordinator_hook_option, is_jemalloc_preloaded},
    error::MutationError,
    mutate::{MutatedPod, mutate_pod, mutate_pod_unconstrained},
    placement::is_spot_node,
    platform::{Constraints, Platform},
    volumes::{build_state_volume, has_agent_volume},
};

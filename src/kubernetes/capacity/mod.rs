//! Decides whether the cluster can grant what a profile adds to a worker. No I/O.
//!
//! The original size is known to work. A larger worker may be rejected or never be scheduled, and the job
//! would then stay down.

mod increase;
mod limit_range;
mod nodes;
mod pod_level;
pub mod quota;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::core::v1::{LimitRange, Node, Pod, ResourceQuota};

use self::increase::Increase;
use super::resources::NodeUsage;
use crate::api::Signal;

#[derive(Default)]
pub struct Capacity {
    /// `limit_ranges` and `quotas` are those of the pod's namespace.
    pub limit_ranges: Vec<Arc<LimitRange>>,
    pub quotas: Vec<Arc<ResourceQuota>>,
    pub nodes: Vec<Arc<Node>>,
    /// Keyed by node name.
    pub signals: HashMap<String, Signal>,
    pub usage: Arc<NodeUsage>,
}

impl Capacity {
    /// Returns why `mutated` cannot have more of `resource` than `original`, if it has more and cannot.
    pub fn find_denial(&self, original: &Pod, mutated: &Pod, resource: &str) -> Option<String> {
        let increase = Increase { original, mutated, resource };
        (self.limit_ranges.iter().find_map(|range| limit_range::find_denial(range, &increase)))
            .or_else(|| self.quotas.iter().find_map(|quota| quota::find_denial(quota, &increase)))
            .or_else(|| pod_level::find_denial(&increase))
            .or_else(|| nodes::find_denial(&self.nodes, &self.signals, &self.usage, &increase))
    }
}

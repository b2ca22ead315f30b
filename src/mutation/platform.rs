//! The properties of the installation and the cluster that affect a mutation.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::Pod;

use crate::api::StateStoreProfile;

/// Settings of the whole installation.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Platform {
    /// A label of the nodes that the node agent runs on (the chart's agent.nodeSelector); repeatable
    #[arg(long = "agent-node-label", value_name = "KEY=VALUE", value_parser = parse_label)]
    pub agent_node_labels: Vec<(String, String)>,
    /// Give workers an emptyDir volume, because there is no node agent (the chart's agent.enabled=false)
    #[arg(long)]
    pub empty_dir: bool,
    /// The cluster assigns each namespace an SELinux level and rejects any other, as OpenShift does
    #[arg(long)]
    pub cluster_assigns_selinux_level: bool,
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("expected KEY=VALUE")
}

impl Platform {
    /// Returns the labels that a node must have to provide the volumes of `profile`.
    pub fn get_required_node_labels(&self, profile: &StateStoreProfile) -> BTreeMap<String, String> {
        self.agent_node_labels.iter().cloned().chain(profile.spec.volume.node_selector.clone()).collect()
    }
}

/// The cluster state that the webhook observed. `render` and the templates observe none, and use the default.
#[derive(Clone, Debug, Default)]
pub struct Constraints {
    /// `None` if it is unknown whether Karpenter provisions nodes.
    pub has_karpenter: Option<bool>,
    /// The pods of the profile. They are needed only if Karpenter may provision nodes.
    pub profile_pods: Vec<Arc<Pod>>,
    /// Why a worker must keep the job's own memory size.
    pub memory_denial: Option<String>,
    /// Why a worker cannot have the memory of reserve slots.
    pub reserve_denial: Option<String>,
    /// Why a worker must not request `volume.size`.
    pub disk_denial: Option<String>,
}

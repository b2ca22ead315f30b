//! The command line of `statestore operator`.

use crate::{jobs::JobSettings, kubernetes::signals::SignalTable, mutation::Platform};

#[derive(clap::Args, Debug, Default)]
pub struct Options {
    /// The namespace of the operator and the node agents
    #[arg(long, env = "POD_NAMESPACE")]
    pub namespace: String,
    /// The identity of this replica in the leader election
    #[arg(long, env = "POD_NAME")]
    pub replica: String,
    /// The image of the follower and archive Jobs
    #[arg(long)]
    pub image: String,
    /// The pull policy of that image
    #[arg(long, default_value = "IfNotPresent")]
    pub image_pull_policy: String,
    /// The name of the webhook's Service, Secret and configuration; if omitted, pods are not mutated
    #[arg(long)]
    pub webhook: Option<String>,
    /// The PriorityClass of the placeholder pods that hold empty nodes; if omitted, none are created
    #[arg(long)]
    pub placeholder_priority_class: Option<String>,
    /// The table of node termination signals, as JSON
    #[arg(long)]
    pub signals: SignalTable,
    #[command(flatten)]
    pub platform: Platform,
}

impl Options {
    pub(super) fn to_job_settings(&self) -> JobSettings {
        JobSettings {
            image: self.image.clone(),
            image_pull_policy: self.image_pull_policy.clone(),
            cluster_assigns_selinux_level: self.platform.cluster_assigns_selinux_level,
            placeholder_priority_class: self.placeholder_priority_class.clone(),
        }
    }
}

//! The options of `statestore agent`.

use std::path::PathBuf;

use crate::api::names::{CSI_DRIVER, RUNTIME_SOURCE};

#[derive(clap::Args, Debug)]
pub struct AgentOptions {
    /// The node's name
    #[arg(long, env = "NODE_NAME")]
    pub(super) node: String,
    /// This pod's uid, which report and command requests must send as their bearer token
    #[arg(long, env = "POD_UID", hide_env_values = true)]
    pub(super) pod_uid: String,
    /// Where the node's local disk is mounted in this container
    #[arg(long)]
    pub(super) disk: PathBuf,
    /// The kubelet's directory, at the same path in this container as on the node
    #[arg(long, default_value = "/var/lib/kubelet")]
    pub(super) kubelet: PathBuf,
    /// The directory that contains the hook and jemalloc
    #[arg(long, default_value = RUNTIME_SOURCE)]
    pub(super) runtime: PathBuf,
    /// Where the node's cgroups are mounted in this container
    #[arg(long, default_value = "/cgroups")]
    pub(super) cgroups: PathBuf,
    /// How long a cache is kept after its follower has stopped
    #[arg(long, default_value_t = 600)]
    pub(super) cache_retention_seconds: u64,
}

impl AgentOptions {
    pub(super) fn get_kubelet_pods_path(&self) -> PathBuf {
        self.kubelet.join("pods")
    }

    /// When it registers a driver, the kubelet sends the socket's percent-encoded path as the HTTP/2
    /// authority, which h2 rejects. The `@` turns the encoded part into user info, where it is valid.
    pub(super) fn get_socket_path(&self) -> PathBuf {
        self.kubelet.join(format!("plugins_registry/agent@{CSI_DRIVER}.sock"))
    }
}

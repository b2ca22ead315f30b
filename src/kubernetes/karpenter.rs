//! Detects Karpenter by its API group, which also covers EKS Auto Mode and pools without a node.

use std::time::Duration;

use kube::Client;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tracing::warn;

const API_GROUP: &str = "karpenter.sh";
const POLL_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct KarpenterDetector(Mutex<Option<bool>>);

impl KarpenterDetector {
    /// Returns `None` until the API server has responded.
    pub fn is_installed(&self) -> Option<bool> {
        *self.0.lock()
    }

    pub async fn poll_forever(&self, client: &Client) {
        loop {
            let response = timeout(POLL_INTERVAL, client.list_api_groups()).await;
            match response.map_err(anyhow::Error::from).and_then(|groups| Ok(groups?)) {
                Ok(list) => {
                    let is_installed = list.groups.iter().any(|group| group.name == API_GROUP);
                    *self.0.lock() = Some(is_installed);
                }
                Err(error) => warn!(%error, "cannot list API groups to detect {API_GROUP}"),
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

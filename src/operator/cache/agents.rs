//! The operator's client for the node agents: their latest reports, their reachability, and commands to them.

use std::{
    collections::HashMap,
    io::ErrorKind,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, runtime::reflector::Store};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tracing::{debug, warn};

use super::{
    reachability::{MIN_PROBE_INTERVAL, Reachability, Unreachability},
    ttl_cache::TtlCache,
};
use crate::{
    api::{StateStoreProfile, names::AGENT_PORT},
    kubernetes::pod::PodExt,
    protocol::{
        AgentCommand, NodeReport, REPORT_PATH,
        http::{self, HttpError},
    },
};

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// Long enough for an agent to restart without its node losing its standby role.
const REPORT_TTL: Duration = Duration::from_secs(60);
const MAX_CONCURRENT_REQUESTS: usize = 64;
const MAX_CONCURRENT_PROBES: usize = 256;

/// By node name.
pub type NodeReports = HashMap<String, Arc<NodeReport>>;

pub struct AgentClient {
    http: reqwest::Client,
    pods: Store<Pod>,
    /// The latest report of each agent, by node name.
    reports: TtlCache<String, Arc<NodeReport>>,
    first_polled_at: OnceLock<Instant>,
    reachability: Mutex<Reachability>,
}

struct AgentEndpoint {
    node: String,
    address: SocketAddr,
    /// The agent's bearer token. Obtaining it requires the permission to read the agent's pod.
    pod_uid: String,
}

impl AgentClient {
    pub fn new(http: reqwest::Client, pods: Store<Pod>) -> Self {
        Self {
            http,
            pods,
            reports: TtlCache::new(REPORT_TTL),
            first_polled_at: OnceLock::new(),
            reachability: Mutex::default(),
        }
    }

    /// Whether every agent has had `REPORT_TTL` to respond since this replica became the leader.
    pub fn has_grace_period_elapsed(&self) -> bool {
        self.first_polled_at.get().is_some_and(|time| time.elapsed() > REPORT_TTL)
    }

    pub fn list_reports(&self) -> NodeReports {
        self.reports.iter().collect()
    }

    pub fn list_unreachable_nodes(&self) -> HashMap<String, Unreachability> {
        self.reachability.lock().list_unreachable_nodes()
    }

    pub async fn poll_forever(&self) {
        let poll_reports = async {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                self.refresh_all_reports().await;
            }
        };
        let probe_nodes = async {
            loop {
                let start = tokio::time::Instant::now();
                self.probe_nodes().await;
                let interval = self.reachability.lock().get_probe_interval();
                tokio::time::sleep_until(start + interval).await;
            }
        };
        tokio::join!(poll_reports, probe_nodes);
    }

    pub async fn refresh_all_reports(&self) {
        self.first_polled_at.get_or_init(Instant::now);
        self.refresh_reports(|_| true).await;
    }

    /// Fetches the reports of the nodes for which `is_selected` is true.
    pub async fn refresh_reports(&self, is_selected: impl Fn(&str) -> bool) {
        let fetch_report = |endpoint| self.fetch_report(endpoint);
        stream::iter(self.list_endpoints(is_selected))
            .for_each_concurrent(MAX_CONCURRENT_REQUESTS, fetch_report)
            .await;
    }

    /// Sends `command` to the followers of `job` on the nodes for which `is_selected` is true. A failure is logged
    /// and not retried, because the next reconcile sends the command again if it still applies.
    pub async fn send_command(
        &self,
        profile: &StateStoreProfile,
        job: &str,
        command: &AgentCommand,
        is_selected: impl Fn(&str) -> bool,
    ) {
        let path = &command.build_path(&profile.namespace().unwrap_or_default(), &profile.name_any(), job);
        let body = match command.encode_body() {
            Ok(body) => body,
            Err(error) => return warn!(path, %error, "cannot encode a command"),
        };
        let endpoints = self.list_endpoints(is_selected);
        if endpoints.is_empty() {
            debug!(path, "cannot send a command, because no selected node has an agent with an IP address");
        }
        let send = |endpoint| self.put_command(endpoint, command, path, body.clone());
        stream::iter(endpoints).for_each_concurrent(MAX_CONCURRENT_REQUESTS, send).await;
    }

    async fn put_command(
        &self,
        AgentEndpoint { node, address, pod_uid }: AgentEndpoint,
        command: &AgentCommand,
        path: &str,
        body: String,
    ) {
        let request = self.http.put(format!("http://{address}{path}")).bearer_auth(pod_uid).body(body);
        match http::send_request(request).await {
            Ok(()) => {}
            Err(error) if error.is_not_found() => {
                debug!(
                    node,
                    path, "cannot send a command, because the follower has not mounted its volume yet"
                );
            }
            // The next reconcile sends another announcement, so a warning would repeat every few seconds.
            Err(error) if matches!(command, AgentCommand::Announce(_)) => {
                debug!(node, path, %error, "cannot send an announcement");
            }
            Err(error) => {
                warn!(
                    node,
                    path,
                    error = format!("{:#}", anyhow::Error::new(error)),
                    "cannot send a command"
                );
            }
        }
    }

    async fn fetch_report(&self, AgentEndpoint { node, address, pod_uid }: AgentEndpoint) {
        let request = self.http.get(format!("http://{address}{REPORT_PATH}")).bearer_auth(pod_uid);
        match http::fetch_message(request).await {
            Ok(Some(report)) => self.reports.insert(node, Arc::new(report)),
            Err(HttpError::Decode(error)) => warn!(node, %error, "cannot decode the agent's report"),
            result => debug!(node, error = ?result.err(), "cannot fetch the agent's report"),
        }
    }

    fn list_endpoints(&self, is_selected: impl Fn(&str) -> bool) -> Vec<AgentEndpoint> {
        let build_endpoint = |pod: &Arc<Pod>| {
            Some(AgentEndpoint {
                node: pod.node_name().filter(|node| is_selected(node))?.to_owned(),
                address: http::get_pod_address(pod, AGENT_PORT).ok()?,
                pod_uid: pod.uid()?,
            })
        };
        self.pods.state().iter().filter_map(build_endpoint).collect()
    }

    async fn probe_nodes(&self) {
        let probe_node = async |(node, address)| (node, is_reachable(address).await);
        let probes = stream::iter(list_probe_targets(&self.pods.state())).map(probe_node);
        self.record_probe_results(probes.buffer_unordered(MAX_CONCURRENT_PROBES).collect().await);
    }

    fn record_probe_results(&self, results: Vec<(String, bool)>) {
        let mut reachability = self.reachability.lock();
        let previously_unreachable = reachability.list_unreachable_nodes();
        reachability.record_probe_results(results);
        for node in reachability
            .list_unreachable_nodes()
            .keys()
            .filter(|node| !previously_unreachable.contains_key(*node))
        {
            warn!(node, "the node does not respond to TCP probes, so new workers avoid it");
        }
        // An expired report would end its node's standby role. While the operator is partitioned from a node,
        // the report's `disk` is kept and its other measurements become unknown.
        for node in reachability.partitioned_nodes() {
            if let Some(entry) = self.reports.get(node).filter(|entry| entry.age() > REPORT_TTL / 2) {
                let report = NodeReport { disk: entry.value.disk.clone(), ..NodeReport::default() };
                self.reports.insert(node.clone(), Arc::new(report));
            }
        }
    }
}

/// Omits an agent that is starting or terminating, since its address can be unreachable on a healthy node.
fn list_probe_targets(agents: &[Arc<Pod>]) -> Vec<(String, SocketAddr)> {
    let ready_agents = agents.iter().filter(|pod| pod.is_live() && pod.has_condition("Ready"));
    ready_agents
        .filter_map(|pod| Some((pod.node_name()?.to_owned(), http::get_pod_address(pod, AGENT_PORT).ok()?)))
        .collect()
}

/// A live kernel accepts the connection while the agent is paused, and refuses it while the agent restarts.
async fn is_reachable(address: SocketAddr) -> bool {
    match tokio::time::timeout(MIN_PROBE_INTERVAL, TcpStream::connect(address)).await {
        Ok(Ok(_)) => true,
        Ok(Err(error)) => error.kind() == ErrorKind::ConnectionRefused,
        Err(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use kube::runtime::reflector::store::Writer;
    use serde_json::json;

    use super::*;
    use crate::fixtures::{build_timestamp, build_worker_with};

    #[tokio::test]
    async fn paused_or_crashed_agent_is_reachable() {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = socket.local_addr().unwrap();
        assert!(is_reachable(address).await);
        let _listener = socket.listen(1).unwrap();
        assert!(is_reachable(address).await);
    }

    #[test]
    fn starting_or_terminating_agent_is_not_probed() {
        let build_agent = |node, ready, deletion_time: Option<_>| {
            let status = json!({"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": ready}]});
            build_worker_with(
                "agent",
                node,
                json!({"metadata": {"deletionTimestamp": deletion_time}, "status": status}),
            )
        };
        let agents = [
            build_agent("n1", "True", None),
            build_agent("n2", "False", None),
            build_agent("n3", "True", Some(build_timestamp(0))),
        ];
        assert_eq!(list_probe_targets(&agents).into_iter().map(|(node, _)| node).collect::<String>(), "n1");
    }

    #[tokio::test(start_paused = true)]
    async fn disks_stay_known_while_the_operator_is_partitioned() {
        let count_reports = async |is_n2_reachable| {
            let agents = AgentClient::new(http::build_client().unwrap(), Writer::default().as_reader());
            let report =
                NodeReport { peak_memory_bytes: [("worker".into(), 1)].into(), ..NodeReport::default() };
            agents.reports.insert("n1".into(), Arc::new(report));
            tokio::time::advance(REPORT_TTL * 3 / 4).await;
            agents.record_probe_results(vec![
                ("n0".into(), true),
                ("n1".into(), false),
                ("n2".into(), is_n2_reachable),
            ]);
            tokio::time::advance(REPORT_TTL / 4).await;
            assert!(agents.list_reports().values().all(|report| report.peak_memory_bytes.is_empty()));
            agents.list_reports().len()
        };
        assert_eq!([count_reports(false).await, count_reports(true).await], [1, 0]);
    }
}

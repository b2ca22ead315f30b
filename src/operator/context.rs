//! The clients, caches and settings that all reconcilers share.

use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::{NamespaceResourceScope, api::core::v1::Pod};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::Semaphore;

use super::{
    cache::{
        agents::AgentClient,
        cluster::ClusterCache,
        job_views::CoordinatorPoller,
        oom_kills::OomKills,
        published_templates::{PUBLISHED_VERSION_TTL, PublishedTemplates},
        rocksdb_metrics::RocksDbMetricsCollector,
        route_tables::{ROUTE_TABLE_TTL, RouteTables},
        triggers::{self, TriggerReceivers},
        watches,
    },
    metrics::Metrics,
    options::Options,
    priority_gate::PriorityGate,
};
use crate::{
    api::StateStoreProfile,
    jobs::JobSettings,
    kubernetes::{events::EventPublisher, karpenter::KarpenterDetector},
    protocol::http,
    webhook::ClusterView,
};

/// Each request in flight uses its own connection to the API server.
pub const MAX_CONCURRENT_STATUS_WRITES: usize = 16;

pub struct Context {
    pub options: Options,
    pub job_settings: JobSettings,
    pub client: Client,
    pub http: reqwest::Client,
    pub cache: ClusterCache,
    pub agents: AgentClient,
    pub events: EventPublisher,
    pub karpenter: KarpenterDetector,
    pub oom_kills: OomKills,
    pub priority_gate: PriorityGate,
    pub status_write_permits: Semaphore,
    pub metrics: Metrics,
    pub rocksdb_metrics: RocksDbMetricsCollector,
    pub route_tables: RouteTables,
    pub templates: PublishedTemplates,
    pub views: CoordinatorPoller,
    pub hook_jar: Vec<u8>,
}

impl Context {
    /// The returned future runs the watches. While it is polled, it updates `cache` and sends triggers.
    pub fn new(
        options: Options,
        client: Client,
        hook_jar: Vec<u8>,
    ) -> Result<(Arc<Self>, TriggerReceivers, impl Future<Output = ()>)> {
        let http = http::build_client()?;
        let (senders, receivers) = triggers::create_channels();
        let (cache, watches) =
            watches::watch_cluster(&client, &options.namespace, options.signals.clone(), &senders);
        let context = Self {
            job_settings: options.to_job_settings(),
            agents: AgentClient::new(http.clone(), cache.agents.clone()),
            events: EventPublisher::new(client.clone()),
            karpenter: KarpenterDetector::default(),
            oom_kills: OomKills::default(),
            priority_gate: PriorityGate::default(),
            status_write_permits: Semaphore::new(MAX_CONCURRENT_STATUS_WRITES),
            metrics: Metrics::default(),
            rocksdb_metrics: RocksDbMetricsCollector::new(http.clone()),
            route_tables: RouteTables::new(ROUTE_TABLE_TTL),
            templates: PublishedTemplates::new(PUBLISHED_VERSION_TTL),
            views: CoordinatorPoller::new(http.clone(), senders.profiles),
            hook_jar,
            options,
            client,
            http,
            cache,
        };
        Ok((Arc::new(context), receivers, watches))
    }

    /// Returns the API for objects of kind `K` in the namespace of `object`.
    pub fn get_api<K>(&self, object: &impl Resource) -> Api<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), &object.namespace().unwrap_or_default())
    }
}

impl ClusterView for Context {
    fn has_karpenter(&self) -> Option<bool> {
        self.karpenter.is_installed()
    }

    fn list_pods(&self, profile: &StateStoreProfile) -> Vec<Arc<Pod>> {
        self.cache.list_pods(profile)
    }

    fn find_denial(&self, namespace: &str, original: &Pod, mutated: &Pod, resource: &str) -> Option<String> {
        self.cache.get_capacity(namespace).find_denial(original, mutated, resource)
    }
}

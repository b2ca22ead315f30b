//! Publishes Kubernetes events. A failure to write one is logged and not returned.

use std::time::Duration;

use kube::{
    Client, Resource, ResourceExt,
    runtime::events::{Event, EventType, Recorder},
};
use tracing::{info, warn};

use crate::api::{Reason, truncate_message};

const PUBLISH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct EventPublisher(Recorder);

impl EventPublisher {
    pub fn new(client: Client) -> Self {
        Self(Recorder::new(client, super::FIELD_MANAGER.into()))
    }

    pub async fn publish_normal(
        &self,
        object: &impl Resource<DynamicType = ()>,
        reason: impl Reason,
        note: &str,
    ) {
        self.publish(object, EventType::Normal, reason.as_str(), note).await;
    }

    pub async fn publish_warning(
        &self,
        object: &impl Resource<DynamicType = ()>,
        reason: impl Reason,
        note: &str,
    ) {
        self.publish(object, EventType::Warning, reason.as_str(), note).await;
    }

    async fn publish(
        &self,
        object: &impl Resource<DynamicType = ()>,
        type_: EventType,
        reason: &str,
        note: &str,
    ) {
        info!(namespace = object.namespace(), name = object.name_any(), reason, note, "event");
        // The recorder merges events that differ only in their note, so `action` contains a hash of `note`.
        let action = format!("Report-{}", crate::api::names::compute_short_hash(note));
        let event = Event {
            type_,
            reason: reason.into(),
            note: Some(truncate_message(note)),
            action,
            secondary: None,
        };
        let reference = object.object_ref(&());
        match tokio::time::timeout(PUBLISH_TIMEOUT, self.0.publish(&event, &reference)).await {
            Ok(Ok(())) => {}
            failure => warn!(reason, ?failure, "cannot write an event"),
        }
    }
}

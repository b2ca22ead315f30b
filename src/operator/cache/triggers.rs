//! The channels through which watches and pollers request a reconcile.

use std::{any::type_name, sync::Arc};

use futures::{
    StreamExt,
    channel::mpsc::{self, UnboundedReceiver, UnboundedSender},
};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::reflector::ObjectRef;
use tracing::warn;

use crate::api::{StateRestore, StateSnapshot, StateStoreProfile};

#[derive(Clone)]
pub struct TriggerSender<T>(UnboundedSender<T>);

#[derive(Clone)]
pub struct TriggerSenders {
    pub profiles: TriggerSender<ObjectRef<StateStoreProfile>>,
    pub restores: TriggerSender<ObjectRef<StateRestore>>,
    pub snapshots: TriggerSender<ObjectRef<StateSnapshot>>,
    /// Carries the pod and not a reference, because an evicted pod may be deleted before the receiver runs.
    pub pods: TriggerSender<Arc<Pod>>,
}

pub struct TriggerReceivers {
    pub profiles: UnboundedReceiver<ObjectRef<StateStoreProfile>>,
    pub restores: UnboundedReceiver<ObjectRef<StateRestore>>,
    pub snapshots: UnboundedReceiver<ObjectRef<StateSnapshot>>,
    pub pods: UnboundedReceiver<Arc<Pod>>,
}

pub fn create_channels() -> (TriggerSenders, TriggerReceivers) {
    let (profile_sender, profiles) = mpsc::unbounded();
    let (restore_sender, restores) = mpsc::unbounded();
    let (snapshot_sender, snapshots) = mpsc::unbounded();
    let (pod_sender, pods) = mpsc::unbounded();
    let senders = TriggerSenders {
        profiles: TriggerSender(profile_sender),
        restores: TriggerSender(restore_sender),
        snapshots: TriggerSender(snapshot_sender),
        pods: TriggerSender(pod_sender),
    };
    (senders, TriggerReceivers { profiles, restores, snapshots, pods })
}

impl<T> TriggerSender<T> {
    /// Logs a failure. The channel closes only when the controllers stop, which also ends the process.
    pub fn send(&self, trigger: T) {
        if let Err(error) = self.0.unbounded_send(trigger) {
            warn!(channel = type_name::<T>(), %error, "cannot trigger a reconcile");
        }
    }
}

impl TriggerReceivers {
    /// Drains the channels while this replica is not the leader. A new leader reconciles every object.
    pub async fn discard_all(&mut self) {
        tokio::join!(
            self.profiles.by_ref().count(),
            self.restores.by_ref().count(),
            self.snapshots.by_ref().count(),
            self.pods.by_ref().count(),
        );
    }
}

//! The current termination signal of each node. This is the only caller of `SignalTable` and `drain`.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use kube::{
    ResourceExt,
    runtime::reflector::{ObjectRef, Store},
};
use parking_lot::Mutex;

use crate::{
    api::Signal,
    kubernetes::{drain, signals::SignalTable},
};

pub struct SignalTracker {
    table: SignalTable,
    nodes: Store<Node>,
    /// The events that match a rule in `table`, by node name.
    events: Mutex<HashMap<String, Vec<Event>>>,
    /// The nodes that have matched a rule. No other node has a signal, so `list_signals` evaluates only these.
    candidate_nodes: Mutex<HashSet<String>>,
}

impl SignalTracker {
    pub fn new(table: SignalTable, nodes: Store<Node>) -> Self {
        Self { table, nodes, events: Mutex::default(), candidate_nodes: Mutex::default() }
    }

    /// Records a change of `node`. Returns whether the node has a signal.
    pub fn record_node(&self, node: &Node) -> bool {
        let has_signal = self.match_rules(&node.name_any(), Some(node)).is_some();
        if has_signal {
            self.candidate_nodes.lock().insert(node.name_any());
        }
        has_signal
    }

    /// If `event` matches a rule, records it and returns the name of its node.
    pub fn record_event(&self, event: &Event) -> Option<String> {
        let now = Timestamp::now();
        let node_name =
            event.involved_object.name.clone().filter(|_| self.table.matches_event(event, now))?;
        let is_retained = |stored: &Event| {
            self.table.matches_event(stored, now) && stored.metadata.name != event.metadata.name
        };
        {
            // Released before `candidate_nodes` is locked, because `list_signals` locks in the opposite order.
            let mut events = self.events.lock();
            events.retain(|_, node_events| {
                node_events.retain(is_retained);
                !node_events.is_empty()
            });
            events.entry(node_name.clone()).or_default().push(event.clone());
        }
        self.candidate_nodes.lock().insert(node_name.clone());
        Some(node_name)
    }

    /// Returns the most severe signal of the node. A node that does not exist has the signal `node-deleted`.
    pub fn find_signal(&self, node_name: &str) -> Option<Signal> {
        self.match_rules(node_name, self.get_node(node_name).as_deref())
    }

    /// Like `find_signal`, but the signal is advisory while Karpenter's drain waits for one of `pods`.
    pub fn find_signal_for_pods(&self, node_name: &str, pods: &[Arc<Pod>]) -> Option<Signal> {
        Some(self.downgrade_if_drain_blocked(node_name, self.find_signal(node_name)?, pods))
    }

    /// Returns the signals of the existing nodes, by node name.
    pub fn list_signals(&self) -> HashMap<String, Signal> {
        let mut candidate_nodes = self.candidate_nodes.lock();
        let find_entry =
            |name: &String| Some((name.clone(), self.match_rules(name, Some(&*self.get_node(name)?))?));
        let signals: HashMap<_, _> = candidate_nodes.iter().filter_map(find_entry).collect();
        candidate_nodes.retain(|name| signals.contains_key(name));
        signals
    }

    /// Like `list_signals`, with the downgrade of `find_signal_for_pods`.
    pub fn list_signals_for_pods(&self, pods: &[Arc<Pod>]) -> HashMap<String, Signal> {
        let downgrade_entry = |(node_name, signal): (String, Signal)| {
            let signal = self.downgrade_if_drain_blocked(&node_name, signal, pods);
            (node_name, signal)
        };
        self.list_signals().into_iter().map(downgrade_entry).collect()
    }

    fn downgrade_if_drain_blocked(&self, node_name: &str, signal: Signal, pods: &[Arc<Pod>]) -> Signal {
        let node = self.get_node(node_name);
        let Some(node) = node.filter(|node| drain::is_drain_blocked(node, pods, Timestamp::now())) else {
            return signal;
        };
        let mut undeleted_node = Node::clone(&node);
        undeleted_node.metadata.deletion_timestamp = None;
        drain::select_signal(signal, self.match_rules(node_name, Some(&undeleted_node)))
    }

    fn match_rules(&self, node_name: &str, node: Option<&Node>) -> Option<Signal> {
        let events = self.events.lock();
        self.table.find_node_signal(node, events.get(node_name).map_or(&[], Vec::as_slice), Timestamp::now())
    }

    fn get_node(&self, node_name: &str) -> Option<Arc<Node>> {
        self.nodes.get(&ObjectRef::new(node_name))
    }
}

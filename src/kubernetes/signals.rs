//! Matches the signals that a node is terminating or a worker is lost. No I/O.

use std::{cmp::Reverse, collections::BTreeMap, str::FromStr};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use kube::ResourceExt;
use serde::Deserialize;

use super::{
    pod::PodExt,
    scheduling::{CORDON_TAINT, list_taints},
};
use crate::api::{Cause, Severity, Signal, condition::to_stored_time, names::compute_short_hash};

const DEFAULT_NOTICE_SECONDS: u32 = 30;
/// An event is never withdrawn, so its signal expires after this time.
const EVENT_TTL: SignedDuration = SignedDuration::from_mins(10);

/// The rules of the chart's signals.yaml, merged with the user's overrides and keyed by signal name.
#[derive(Deserialize, Clone, Debug, Default)]
pub struct SignalTable(BTreeMap<String, Rule>);

#[derive(Deserialize, Clone, Debug)]
#[serde(rename_all = "camelCase")]
struct Rule {
    severity: Severity,
    #[serde(flatten)]
    source: Source,
    value: Option<String>,
    message: Option<String>,
    notice_seconds: Option<u32>,
    #[serde(default)]
    disabled: bool,
}

#[derive(Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
enum Source {
    Taint(String),
    Label(String),
    Condition(String),
    Event(String),
}

/// The content of a taint, label, condition or event that a rule's `source` names.
#[derive(Default)]
struct SourceValue {
    value: String,
    message: String,
    since: Option<Timestamp>,
}

impl FromStr for SignalTable {
    type Err = serde_json::Error;

    fn from_str(json: &str) -> Result<Self, Self::Err> {
        let mut table: Self = serde_json::from_str(json)?;
        table.0.retain(|_, rule| !rule.disabled);
        Ok(table)
    }
}

impl SignalTable {
    /// Whether a rule names the reason of `event`, and the event has not expired at `now`.
    pub fn matches_event(&self, event: &Event, now: Timestamp) -> bool {
        let source = Source::Event(event.reason.clone().unwrap_or_default());
        self.0.values().any(|rule| rule.source == source) && is_event_recent(event, now)
    }

    /// Returns the most severe signal of `node`, which is `None` if the node was deleted. Among signals of equal
    /// severity, the earliest deadline takes precedence.
    pub fn find_node_signal(&self, node: Option<&Node>, events: &[Event], now: Timestamp) -> Option<Signal> {
        // Part of the signal's id, because a recreated or rebooted node can have the same name and the same taint.
        let boot_id = node.and_then(|node| Some(&node.status.as_ref()?.node_info.as_ref()?.boot_id));
        let node_identity = (node.and_then(ResourceExt::uid), boot_id);
        let build_signal =
            |name: &str, severity, cause, source: &SourceValue, notice_seconds: Option<u32>| {
                let since = source.since.map_or(now, |since| since.min(now));
                let notice =
                    SignedDuration::from_secs(notice_seconds.unwrap_or(DEFAULT_NOTICE_SECONDS).into());
                Signal {
                    name: name.to_owned(),
                    id: compute_short_hash(format!(
                        "{node_identity:?} {name} {} {:?}",
                        source.value, source.since
                    )),
                    since: to_stored_time(since),
                    deadline: (severity == Severity::Imminent).then(|| to_stored_time(since + notice)),
                    severity,
                    cause,
                }
            };
        let Some(node) = node else {
            return Some(build_signal(
                "node-deleted",
                Severity::Gone,
                Cause::NodeLost,
                &SourceValue::default(),
                None,
            ));
        };
        let deletion_signal = node.metadata.deletion_timestamp.as_ref().map(|time| {
            let source = SourceValue { since: Some(time.0), ..SourceValue::default() };
            build_signal("node-deleting", Severity::Imminent, Cause::NodeNotice, &source, None)
        });
        self.list_matching_rules(node, events, now)
            .iter()
            .map(|(name, rule, source)| {
                build_signal(name, rule.severity, rule.get_cause(), source, rule.notice_seconds)
            })
            .chain(deletion_signal)
            .max_by_key(|signal| (signal.severity, Reverse(signal.deadline.clone())))
    }

    /// Returns each rule that matches `node` or its `events`, with its name and the value that it matched.
    fn list_matching_rules(
        &self,
        node: &Node,
        events: &[Event],
        now: Timestamp,
    ) -> Vec<(&String, &Rule, SourceValue)> {
        // An event that is older than the node belongs to a previous node of the same name.
        let is_current = |event: &&Event| {
            is_event_recent(event, now) && get_creation_time(*event) >= get_creation_time(node)
        };
        let events: Vec<_> = events.iter().filter(is_current).collect();
        let mut matches: Vec<_> = self
            .0
            .iter()
            .filter_map(|(name, rule)| Some((name, rule, rule.find_match(node, &events)?)))
            .collect();
        // One condition can have several meanings that only its message distinguishes, so a rule with a `message`
        // overrides the rules for the same source that have none.
        let overridden_sources: Vec<_> = matches
            .iter()
            .filter(|(_, rule, _)| rule.message.is_some())
            .map(|&(_, rule, _)| &rule.source)
            .collect();
        matches.retain(|(_, rule, _)| rule.message.is_some() || !overridden_sources.contains(&&rule.source));
        matches
    }
}

impl Rule {
    fn find_match(&self, node: &Node, events: &[&Event]) -> Option<SourceValue> {
        self.list_source_values(node, events).into_iter().find(|source| {
            self.value.as_ref().is_none_or(|value| *value == source.value)
                && self.message.as_ref().is_none_or(|substring| source.message.contains(substring))
        })
    }

    fn list_source_values(&self, node: &Node, events: &[&Event]) -> Vec<SourceValue> {
        match &self.source {
            Source::Taint(key) => list_taints(node)
                .filter(|taint| taint.key == *key)
                .map(|taint| SourceValue { value: taint.value.unwrap_or_default(), ..SourceValue::default() })
                .collect(),
            Source::Label(key) => (node.labels().get(key).into_iter())
                .map(|value| SourceValue { value: value.clone(), ..SourceValue::default() })
                .collect(),
            Source::Condition(condition_type) => {
                (node.status.iter().flat_map(|status| status.conditions.iter().flatten()))
                    .filter(|condition| condition.type_ == *condition_type)
                    // A rule without a `value` matches only the status `True`.
                    .filter(|condition| self.value.is_some() || condition.status == "True")
                    .map(|condition| SourceValue {
                        value: condition.status.clone(),
                        message: condition.message.clone().unwrap_or_default(),
                        since: condition.last_transition_time.as_ref().map(|time| time.0),
                    })
                    .collect()
            }
            Source::Event(reason) => (events.iter())
                .filter(|event| event.reason.as_ref() == Some(reason))
                .map(|event| SourceValue {
                    message: event.message.clone().unwrap_or_default(),
                    since: get_creation_time(*event),
                    ..SourceValue::default()
                })
                .collect(),
        }
    }

    fn get_cause(&self) -> Cause {
        match &self.source {
            _ if self.severity == Severity::Gone => Cause::NodeLost,
            Source::Taint(key) if key == CORDON_TAINT => Cause::NodeCordoned,
            Source::Taint(_) => Cause::TerminationTaint,
            _ => Cause::NodeNotice,
        }
    }
}

/// Whether `event` last occurred within `EVENT_TTL` of `now`.
fn is_event_recent(event: &Event, now: Timestamp) -> bool {
    let series_time = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
    let last_time = series_time.map(|time| time.0).or(event.last_timestamp.as_ref().map(|time| time.0));
    // The event's author sets this time, and a time far in the future would never expire.
    let last_time = last_time.filter(|time| time.duration_since(now) < EVENT_TTL);
    last_time.or(get_creation_time(event)).is_some_and(|time| now.duration_since(time) < EVENT_TTL)
}

fn get_creation_time(object: &impl ResourceExt) -> Option<Timestamp> {
    object.creation_timestamp().map(|time| time.0)
}

/// Returns why `pod` is stopping or has stopped, regardless of the state of its node.
pub fn find_worker_loss_cause(pod: &Pod) -> Option<Cause> {
    if pod.has_condition("DisruptionTarget") {
        Some(Cause::Evicted)
    } else {
        (!pod.is_live()).then_some(Cause::WorkerStopped)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{build_node_with, build_timestamp};

    fn build_table(overrides: Value) -> SignalTable {
        let mut table =
            crate::api::yaml::parse_documents(include_str!("../../charts/statestore/signals.yaml")).unwrap();
        json_patch::merge(&mut table[0], &overrides);
        table[0].to_string().parse().unwrap()
    }

    fn build_taint_patch(keys: &[&str]) -> Value {
        let taints: Vec<_> =
            keys.iter().map(|key| json!({"key": key, "value": "x", "effect": "NoSchedule"})).collect();
        json!({"spec": {"taints": taints}})
    }

    fn build_condition_patch(condition_type: &str, status: &str, message: &str) -> Value {
        json!({"status": {"conditions": [{"type": condition_type, "status": status, "message": message}]}})
    }

    fn get_signal_name(table: &SignalTable, node_patch: Value) -> String {
        table
            .find_node_signal(Some(&build_node_with("n1", node_patch)), &[], build_timestamp(0))
            .map(|signal| signal.name)
            .unwrap_or_default()
    }

    #[test]
    fn most_severe_signal_is_selected_and_spot_priority_is_no_signal() {
        let table = build_table(json!({}));
        let mut deletion_patch = build_taint_patch(&["karpenter.sh/disrupted"]);
        deletion_patch["metadata"] = json!({"deletionTimestamp": build_timestamp(0)});
        for (node_patch, expected) in [
            (build_taint_patch(&["kubernetes.azure.com/scalesetpriority", "karpenter.sh/unregistered"]), ""),
            (json!({"spec": {"unschedulable": true}}), "cordon"),
            (build_taint_patch(&[CORDON_TAINT, "aws-node-termination-handler/spot-itn"]), "aws-spot"),
            (
                build_taint_patch(&[
                    "ToBeDeletedByClusterAutoscaler",
                    "aws-node-termination-handler/spot-itn",
                ]),
                "autoscaler-deletion",
            ),
            (
                build_taint_patch(&["ToBeDeletedByClusterAutoscaler", "node.kubernetes.io/out-of-service"]),
                "out-of-service",
            ),
            (deletion_patch, "node-deleting"),
            (build_condition_patch("PreemptionScheduled", "False", ""), ""),
        ] {
            assert_eq!(get_signal_name(&table, node_patch), expected);
        }
        assert_eq!(table.find_node_signal(None, &[], build_timestamp(0)).unwrap().severity, Severity::Gone);
    }

    #[test]
    fn rule_with_a_message_overrides_the_general_rule_of_a_condition() {
        let get_name = |condition_type, status, message| {
            get_signal_name(&build_table(json!({})), build_condition_patch(condition_type, status, message))
        };
        assert_eq!(get_name("Ready", "False", "PLEG is not healthy"), "not-ready");
        assert_eq!(get_name("Ready", "False", "[node is shutting down]"), "shutdown");
        assert_eq!(
            get_name("PreemptionScheduled", "True", "SpotRebalanceRecommendation Advisory"),
            "aks-rebalance"
        );
    }

    #[test]
    fn event_expires_after_ten_minutes_and_does_not_apply_to_a_recreated_node() {
        let event = json!({"metadata": {"creationTimestamp": build_timestamp(100)}, "involvedObject": {}, "reason": "SpotInterrupted"});
        let events = [serde_json::from_value(event).unwrap()];
        let get_deadline = |node_creation_second, now_second| {
            let node = build_node_with(
                "n1",
                json!({"metadata": {"creationTimestamp": build_timestamp(node_creation_second)}}),
            );
            Some(
                build_table(json!({}))
                    .find_node_signal(Some(&node), &events, build_timestamp(now_second))?
                    .deadline?
                    .0,
            )
        };
        assert_eq!(
            [get_deadline(0, 105), get_deadline(0, 800), get_deadline(101, 105)],
            [Some(build_timestamp(220)), None, None]
        );
    }

    #[test]
    fn user_overrides_add_and_disable_rules() {
        let table = build_table(
            json!({"custom": {"severity": "Imminent", "taint": "custom", "value": "x"}, "cordon": {"disabled": true}}),
        );
        assert_eq!(
            [
                get_signal_name(&table, build_taint_patch(&["custom"])),
                get_signal_name(&table, build_taint_patch(&[CORDON_TAINT]))
            ],
            ["custom", ""]
        );
    }
}

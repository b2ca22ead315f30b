//! Standard Kubernetes status conditions.

use jiff::Timestamp;
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::reason::{ConditionType, ProfileReason, Reason};

/// The new value of a condition, without the transition time, which depends on the stored condition.
#[derive(Debug, PartialEq)]
pub struct ConditionUpdate<R = ProfileReason> {
    pub condition_type: ConditionType,
    pub is_true: bool,
    pub reason: R,
    pub message: String,
}

impl<R: Reason> ConditionUpdate<R> {
    pub fn new_true(condition_type: ConditionType, reason: R, message: impl Into<String>) -> Self {
        Self { condition_type, is_true: true, reason, message: message.into() }
    }

    pub fn new_false(condition_type: ConditionType, reason: R, message: impl Into<String>) -> Self {
        Self { is_true: false, ..Self::new_true(condition_type, reason, message) }
    }

    /// Returns the condition to store. It keeps the transition time from `stored` unless its status has changed.
    pub fn into_condition(self, stored: &[Condition], generation: Option<i64>, now: Timestamp) -> Condition {
        let status = if self.is_true { "True" } else { "False" };
        let unchanged = stored.iter().find(|old| self.condition_type.matches(old) && old.status == status);
        Condition {
            type_: self.condition_type.as_str().into(),
            status: status.into(),
            reason: self.reason.as_str().into(),
            message: self.message,
            observed_generation: generation,
            last_transition_time: unchanged
                .map_or_else(|| to_stored_time(now), |old| old.last_transition_time.clone()),
        }
    }
}

/// Truncates `time` to whole seconds, so that it equals the value that the API server stores. A time before 1970
/// becomes the epoch, because the API server rejects a whole status that contains a negative year.
pub fn to_stored_time(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second().max(0)).unwrap_or(time))
}

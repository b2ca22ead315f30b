//! The phase and the `Restored` condition of a StateRestore, and the event that reports a change of its reason.

use jiff::Timestamp;

use crate::{
    api::{
        ConditionType, Reason, RestorePhase, RestoreReason, RestoreStatus, StateRestore,
        condition::ConditionUpdate,
    },
    operator::context::Context,
};

/// The next phase of a restore, with the reason and message of its condition.
pub struct PhaseUpdate {
    pub phase: RestorePhase,
    pub reason: RestoreReason,
    pub message: String,
}

impl PhaseUpdate {
    pub fn new(phase: RestorePhase, reason: RestoreReason, message: impl Into<String>) -> Self {
        Self { phase, reason, message: message.into() }
    }

    /// Returns `status` with this phase and condition. The condition is true only in the phase `Completed`.
    pub fn into_status(self, restore: &StateRestore, status: RestoreStatus, now: Timestamp) -> RestoreStatus {
        let Self { phase, reason, message } = self;
        let is_true = phase == RestorePhase::Completed;
        let condition = ConditionUpdate { condition_type: ConditionType::Restored, is_true, reason, message };
        let stored_conditions = restore.status.as_ref().map_or(&[][..], |stored| &stored.conditions);
        let generation = restore.metadata.generation;
        let conditions = vec![condition.into_condition(stored_conditions, generation, now)];
        RestoreStatus { observed_generation: generation, phase, conditions, ..status }
    }
}

/// A condition whose reason differs from the stored one.
pub struct ReasonChange<'a> {
    reason: RestoreReason,
    message: &'a str,
    has_failed: bool,
}

impl<'a> ReasonChange<'a> {
    /// Returns `None` if `next_status` has the same reason as the stored status of `restore`.
    pub fn from_status(restore: &StateRestore, next_status: &'a RestoreStatus) -> Option<Self> {
        let condition = next_status.conditions.first()?;
        let reason = RestoreReason::from_condition(condition)?;
        let stored_condition = restore.status.as_ref().and_then(|status| status.conditions.first());
        let has_failed = next_status.phase == RestorePhase::Failed;
        stored_condition.is_none_or(|stored| !reason.matches(stored)).then_some(Self {
            reason,
            message: &condition.message,
            has_failed,
        })
    }

    pub async fn publish_event(&self, restore: &StateRestore, context: &Context) {
        if self.has_failed {
            context.events.publish_warning(restore, self.reason, self.message).await;
        } else {
            context.events.publish_normal(restore, self.reason, self.message).await;
        }
    }
}

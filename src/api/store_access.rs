//! The types and validation rules that `spec.checkpoints` and `spec.snapshots` share for access to a store.

use kube::{KubeSchema, core::Rule};
use serde::{Deserialize, Serialize};

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct VolumeClaim {
    /// Names a PersistentVolumeClaim that pods on several nodes can mount.
    #[schemars(length(max = 253))]
    #[x_kube(validation = build_object_name_rule())]
    pub name: String,
    /// Specifies the path at which the job's pods mount the claim.
    #[schemars(length(max = 253))]
    #[x_kube(validation = Rule::new("self.matches('^(/[A-Za-z0-9_][A-Za-z0-9._-]*)+/?$')").message("must be an absolute path"))]
    pub mount_path: String,
    /// Specifies the user ID that owns the files in the volume. A restore uses it when the job has no worker to
    /// copy the user ID from.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub run_as_user: Option<i64>,
}

pub(super) fn build_object_name_rule() -> Rule {
    Rule::new("self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')")
        .message("must be the name of an object: lower-case letters, digits, '-' and '.'")
}

pub(super) fn build_single_identity_rule() -> Rule {
    Rule::new("!(has(self.secretName) && has(self.serviceAccountName))").message(
        "set secretName or serviceAccountName, not both: the Secret's keys would hide the account's identity",
    )
}

/// Returns the rule that a `file` location needs a claim. Without one, a Job would write to its container's file
/// system.
pub(super) fn build_volume_claim_rule() -> Rule {
    Rule::new(
        "!self.location.startsWith('file:') || has(self.volumeClaim) && \
         (self.location + '/').contains(self.volumeClaim.mountPath)",
    )
    .message("is required for a file location, which must lie below its mountPath")
    .field_path(".volumeClaim")
}

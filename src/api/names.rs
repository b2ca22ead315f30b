//! Labels, annotations, paths and ports that more than one component uses.

use sha2::{Digest, Sha256};

/// The label with which a job's pods opt in. The value is the name of a profile.
pub const PROFILE_LABEL: &str = "statestore.dev/profile";
/// On a follower Job, the name of its profile. On a follower's pod, a non-empty value attracts new workers to the
/// node through pod affinity.
pub const STANDBY_FOR_LABEL: &str = "statestore.dev/standby-for";
/// On a placeholder Job and its pod, the name of the profile.
pub const PLACEHOLDER_FOR_LABEL: &str = "statestore.dev/placeholder-for";
/// On a worker in a cluster with Karpenter, the index of the group of workers with which it may share a node.
pub const SPREAD_GROUP_LABEL: &str = "statestore.dev/spread-group";
/// The topology key whose domains are single nodes.
pub const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
/// The name of the streaming job, on followers, restores and Spark's pods.
pub const JOB_LABEL: &str = "statestore.dev/job";
/// On archive Jobs and their pods, the uid of the object that owns the Job.
pub const ARCHIVE_JOB_LABEL: &str = "statestore.dev/task-for";
/// Karpenter's annotation for a pod that its drain must not evict.
pub const DO_NOT_DISRUPT_ANNOTATION: &str = "karpenter.sh/do-not-disrupt";
/// On a mutated pod, the version of the profile that was applied.
pub const VERSION_ANNOTATION: &str = "statestore.dev/profile-version";
/// On a mutated worker, its `MemoryPlan`. A second admission adds no memory to a pod that has this annotation.
pub const MEMORY_ANNOTATION: &str = "statestore.dev/memory";
/// On a worker that runs with the job's original memory size, the reason why no memory was added.
pub const MEMORY_DENIAL_ANNOTATION: &str = "statestore.dev/memory-denial";
/// On a TaskManager that has no reserve slots, the cause and the fix.
pub const RESERVE_DENIAL_ANNOTATION: &str = "statestore.dev/reserve-denial";
/// On a worker that does not request `volume.size`, the reason why the request was omitted.
pub const DISK_DENIAL_ANNOTATION: &str = "statestore.dev/disk-denial";
/// The `compute_short_hash` of a node's name, because the name can be too long for a label value. The label is on a
/// follower's pod, on a node that a placeholder avoids and, in a cluster with Karpenter, on a node that workers avoid.
pub const NODE_ID_LABEL: &str = "statestore.dev/node-id";

/// The input of a TaskManager's hook: `<slot count> <managed bytes of each slot> <network bytes of all slots>`.
pub const RESERVE_VARIABLE: &str = "STATESTORE_RESERVE_SLOTS";

pub const MEMORY_RESOURCE: &str = "memory";
/// A worker requests `volume.size` either as this extended resource, which the operator advertises, or as
/// `EPHEMERAL_STORAGE`.
pub const DISK_RESOURCE: &str = "statestore.dev/disk";
pub const EPHEMERAL_STORAGE: &str = "ephemeral-storage";

pub const CSI_DRIVER: &str = "statestore.dev";
/// The CSI volume attributes. `contents` is `state` or `runtime`, and a state volume also names its profile and
/// job.
pub const CONTENTS_ATTRIBUTE: &str = "contents";
pub const PROFILE_ATTRIBUTE: &str = "profile";
pub const JOB_ATTRIBUTE: &str = "job";
pub const LOCAL_DISK_ATTRIBUTE: &str = "localDisk";
pub const LOCAL_DISK_REQUIRED: &str = "Required";
pub const STATE_CONTENTS: &str = "state";
pub const RUNTIME_CONTENTS: &str = "runtime";

/// The mount path of the job's directory, which contains `cache` and `pods/<pod uid>`.
pub const STATE_MOUNT: &str = "/statestore";
pub const CACHE_DIRECTORY: &str = "cache";
pub const PODS_DIRECTORY: &str = "pods";
/// The follower writes its status in the cache directory, and the hook writes its status in the pod's directory.
pub const FOLLOWER_STATUS_FILE: &str = "status.json";
pub const HOOK_STATUS_FILE: &str = "hook.json";

/// The mount path of the hook and jemalloc in a worker.
pub const RUNTIME_MOUNT: &str = "/opt/statestore";
pub const HOOK_JAR: &str = "statestore-hook.jar";
pub const JEMALLOC_LIBRARY: &str = "libjemalloc.so.2";
/// A file that contains the path of jemalloc, which a pod mounts in `/etc`.
pub const PRELOAD_FILE: &str = "ld.so.preload";
/// The directory of the hook and jemalloc in the statestore image.
pub const RUNTIME_SOURCE: &str = "/usr/lib/statestore";

/// The subdirectory of a job's archive that contains one directory per snapshot.
pub const SNAPSHOTS_DIRECTORY: &str = "snapshots";
/// The exit code of `statestore archive` for an error that a retry cannot fix.
pub const PERMANENT_ERROR_EXIT_CODE: u8 = 3;

/// The port on which a node agent serves its report.
pub const AGENT_PORT: u16 = 9750;
/// The port of the operator's probes, metrics and list of disks.
pub const OPERATOR_PORT: u16 = 8080;
/// The chart's name for the operator's Deployment, service account and Lease.
pub const OPERATOR_NAME: &str = "statestore-operator";
pub const OPERATOR_LABELS: &str = "app.kubernetes.io/name=statestore,app.kubernetes.io/component=operator";
pub const AGENT_LABELS: &str = "app.kubernetes.io/name=statestore,app.kubernetes.io/component=agent";

/// Returns the first ten hex digits of the SHA-256 of `content`, for use in a name or a version.
pub fn compute_short_hash(content: impl AsRef<[u8]>) -> String {
    hex::encode(&Sha256::digest(content)[..5])
}

/// Escapes `text` for a container argument or environment variable, in which the kubelet would expand `$(NAME)`.
pub fn escape_variable_references(text: &str) -> String {
    text.replace('$', "$$")
}

/// Returns a DNS label of at most 63 characters that starts with `prefix` and is unique to `identity`.
pub fn build_child_name(prefix: &str, role: &str, identity: &str) -> String {
    let prefix: String = prefix
        .chars()
        .map(|character| if character.is_ascii_alphanumeric() { character.to_ascii_lowercase() } else { '-' })
        .take(50 - role.len())
        .collect();
    format!("{}-{role}-{}", prefix.trim_matches('-'), compute_short_hash(identity))
        .trim_start_matches('-')
        .to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn child_name_is_a_dns_label_for_any_job_name() {
        for prefix in ["orders", "My_Job.v2", "___", &"x".repeat(63)] {
            let name = build_child_name(prefix, "standby", prefix);
            assert!(name.len() <= 63 && !name.starts_with('-'), "{name}");
            assert!(
                name.chars().all(|character| character.is_ascii_lowercase()
                    || character.is_ascii_digit()
                    || character == '-'),
                "{name}"
            );
        }
    }
}

//! A pod's role in its job, and the input and output of an engine's part of a pod mutation.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::tuning::Tuning;
use crate::api::{MemoryPart, ProfileSpec, names::PROFILE_LABEL};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A JobManager or a driver.
    Coordinator,
    /// A TaskManager or an executor.
    Worker,
}

/// The streaming job that a pod belongs to, and the pod's role in that job.
#[derive(Clone, Debug, PartialEq)]
pub struct JobMember {
    pub role: Role,
    /// `None` in a pod template, which any job can use.
    pub job: Option<String>,
    /// The index of the container that runs the engine.
    pub container_index: usize,
}

/// The contents of the job's configuration files, by file name.
pub type ConfigFiles = BTreeMap<String, String>;

pub struct ConfigureInput<'a> {
    /// The profile's name.
    pub profile: &'a str,
    pub spec: &'a ProfileSpec,
    pub tuning: &'a Tuning,
    pub pod: &'a Pod,
    pub member: &'a JobMember,
    /// `None` if the job's configuration files cannot be read.
    pub config: Option<&'a ConfigFiles>,
    /// The pod's private directory on the state volume.
    pub working_directory: &'a str,
    pub is_template: bool,
    /// False if a worker's memory must fit inside the limit that the job defines.
    pub can_add_memory: bool,
    /// Whether the job is known to keep all of its state on the heap.
    pub is_state_on_heap: bool,
}

/// The engine-specific part of a pod mutation.
#[derive(Debug, Default)]
pub struct EngineMutation {
    /// The container's new arguments, or `None` if they are unchanged.
    pub args: Option<Vec<String>>,
    /// Environment variables, which override those that the pod defines.
    pub variables: Vec<(&'static str, String)>,
    /// Java system properties. Those that the pod defines take precedence.
    pub properties: Vec<(String, String)>,
    /// Whether the pod runs the hook.
    pub needs_hook: bool,
    /// Whether a coordinator must start without the hook when the profile's ConfigMap is absent.
    pub is_hook_optional: bool,
    /// Whether the image may overwrite `LD_PRELOAD` before it starts the JVM.
    pub loses_ld_preload: bool,
    pub spread: WorkerSpread,
    pub memory: WorkerMemory,
    /// A worker's reserve slots, or the reason why it can have none. `None` if the engine needs none to take over.
    pub reserve_slots: Option<Result<ReserveSlots, String>>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Default)]
pub struct WorkerMemory {
    /// The parts that the engine is configured to use, as far as its configuration is readable.
    pub engine_parts: Vec<MemoryPart>,
    /// Whether `engine_parts` covers the whole process, and so can size a container without a memory request.
    pub is_complete: bool,
    /// The part name for the container's memory beyond `engine_parts`.
    pub remainder_name: &'static str,
    /// The parts that the engine's own total omits, which are added to the container's memory.
    pub added_parts: Vec<MemoryPart>,
    pub larger_heap: Option<LargerHeap>,
}

/// How far a job's workers must be spread over nodes.
#[derive(Debug, Default)]
pub struct WorkerSpread {
    /// The labels that select the job's workers.
    pub labels: BTreeMap<String, String>,
    pub min_node_count: usize,
    /// Whether each worker should have its own node, even if an autoscaler must add one.
    pub needs_own_node: bool,
}

impl WorkerSpread {
    /// Returns the spread that gives each partition's owner and replicas different nodes. The workers are selected by
    /// the pod's values of `label_keys`.
    pub fn from_replica_count(input: &ConfigureInput, label_keys: &[&str], is_state_on_heap: bool) -> Self {
        let labels = input.pod.labels().iter().filter(|(key, _)| label_keys.contains(&key.as_str()));
        let mut labels: BTreeMap<_, _> = labels.map(|(key, value)| (key.clone(), value.clone())).collect();
        labels.insert(PROFILE_LABEL.to_owned(), input.profile.to_owned());
        let replica_count = if is_state_on_heap { 0 } else { input.spec.recovery.standby_nodes };
        Self {
            labels,
            min_node_count: usize::try_from(replica_count).unwrap_or(0) + 1,
            needs_own_node: false,
        }
    }
}

/// The slots in which a worker runs the partitions of a lost worker.
#[derive(Debug)]
pub struct ReserveSlots {
    /// The value of `RESERVE_VARIABLE`.
    pub variable_value: String,
    /// These parts are added to the container's memory, and do not raise the default headroom.
    pub parts: Vec<MemoryPart>,
}

/// How to enlarge the heap of a worker that keeps its state there.
#[derive(Debug)]
pub enum LargerHeap {
    /// The engine's environment variable for the heap size, and its new value.
    Variable(&'static str, String),
    /// The heap size in bytes, which overrides the size on the engine's command line.
    Override(u64),
}

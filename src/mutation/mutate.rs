//! Applies a profile to a pod.

use std::borrow::Cow;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::Value;

use super::{
    environment,
    error::MutationError,
    memory, placement,
    platform::{Constraints, Platform},
    reserve, selinux, spread, volumes,
};
use crate::{
    api::{MemoryPlan, ProfileSpec, RocksDb, StateStoreProfile, names::*},
    engine::{ConfigFiles, ConfigureInput, Role, Tuning},
};

#[derive(Debug)]
pub struct MutatedPod {
    pub pod: Value,
    pub warnings: Vec<String>,
}

/// Calls [`mutate_pod`] with the default `Constraints`.
pub fn mutate_pod_unconstrained(
    profile: &StateStoreProfile,
    original: &Value,
    config: Option<&ConfigFiles>,
    platform: &Platform,
) -> Result<MutatedPod, MutationError> {
    mutate_pod(profile, original, config, platform, &Constraints::default())
}

/// Returns `original` with `profile` applied, within `constraints`. The mutation is idempotent, and edits raw JSON
/// to preserve fields that this build does not know.
///
/// `config` holds the job's configuration files, if they are available.
pub fn mutate_pod(
    profile: &StateStoreProfile,
    original: &Value,
    config: Option<&ConfigFiles>,
    platform: &Platform,
    constraints: &Constraints,
) -> Result<MutatedPod, MutationError> {
    let name = profile.name_any();
    let typed_pod: Pod = serde_path_to_error::deserialize(original)?;
    let unrecognized = MutationError::Unrecognized(
        profile.spec.engine.implementation().capabilities().unrecognized_pod_message,
    );
    let member = profile.spec.engine.implementation().detect_member(&typed_pod).ok_or(unrecognized)?;
    if member.role == Role::Worker && profile.leaves_workers_unchanged() {
        return Err(MutationError::NoAgent);
    }
    // The agent determines the job of each pod that is created from a template.
    let is_template = typed_pod.metadata.name.is_none() && typed_pod.metadata.generate_name.is_none();
    let job = member.job.as_deref().or((!is_template).then_some(&name));
    // When the webhook is invoked again, it keeps the decision that its first invocation annotated.
    let get_denial = |annotation: &str, cause: Option<&str>| {
        let cause = typed_pod.annotations().get(annotation).map(String::as_str).or(cause);
        cause.filter(|_| member.role == Role::Worker).map(str::to_owned)
    };
    let job_status = job.and_then(|job| profile.find_job(job));
    let has_shortage = job_status.is_some_and(|job| job.memory_shortage_time.is_some());
    let has_reserve_shortage = job_status.is_some_and(|job| job.reserve_shortage_time.is_some());
    let memory_cause =
        constraints.memory_denial.as_deref().or(has_shortage.then_some(memory::SHORTAGE_CAUSE));
    let is_planned = typed_pod.annotations().contains_key(MEMORY_ANNOTATION);
    let memory_denial = get_denial(MEMORY_DENIAL_ANNOTATION, memory_cause.filter(|_| !is_planned));
    let disk_denial = get_denial(DISK_DENIAL_ANNOTATION, constraints.disk_denial.as_deref());
    let reduced_spec = memory_denial.as_ref().map(|_| memory::remove_memory_additions(&profile.spec));
    let (spec, tuning) = compute_effective_spec(reduced_spec.as_ref().unwrap_or(&profile.spec));
    let spec = &*spec;
    let mut engine_mutation = spec.engine.implementation().configure_pod(&ConfigureInput {
        profile: &name,
        spec,
        tuning: &tuning,
        pod: &typed_pod,
        member: &member,
        config,
        is_template,
        can_add_memory: memory_denial.is_none(),
        working_directory: &environment::format_working_directory(),
        is_state_on_heap: profile
            .find_job(member.job.as_ref().unwrap_or(&name))
            .is_some_and(|job| job.state_on_heap),
    });

    let mut pod = original.clone();
    let mut warnings = std::mem::take(&mut engine_mutation.warnings);
    pod["metadata"]["annotations"][VERSION_ANNOTATION] = profile.spec.compute_version().into();
    if let Some(args) = engine_mutation.args.take() {
        pod["spec"]["containers"][member.container_index]["args"] = args.into();
    }
    // A pod cannot start without a ConfigMap that it mounts. A profile without a status is new, and its
    // ConfigMap is about to be created.
    let is_published = profile.status.as_ref().is_none_or(|status| status.templates.is_some());
    let has_agent = member.role == Role::Worker && !platform.empty_dir;
    if engine_mutation.needs_hook && !has_agent && !is_published {
        engine_mutation.needs_hook = false;
        warnings.push("the pod gets no hook, since the profile's ConfigMap could not be written".to_owned());
    }
    if member.role == Role::Worker {
        volumes::mount_state_volume(&mut pod, member.container_index, profile, job, has_agent)?;
        match disk_denial {
            None => volumes::request_disk(&mut pod, member.container_index, profile, has_agent),
            Some(cause) => {
                warnings.push(format!("the pod does not request volume.size: {cause}"));
                pod["metadata"]["annotations"][DISK_DENIAL_ANNOTATION] = cause.into();
            }
        }
    }
    if engine_mutation.needs_hook {
        volumes::mount_runtime_volume(
            &mut pod,
            member.container_index,
            profile,
            has_agent,
            engine_mutation.is_hook_optional,
        )?;
    }
    let container = &mut pod["spec"]["containers"][member.container_index];
    if member.role == Role::Worker {
        environment::configure_worker(container, spec, &engine_mutation);
        if has_agent {
            environment::preload_jemalloc(container, spec, engine_mutation.loses_ld_preload);
        }
        let reserve_denial = memory_denial
            .as_deref()
            .or(constraints.reserve_denial.as_deref())
            .or(has_reserve_shortage.then_some(memory::SHORTAGE_CAUSE));
        let reserve_slots = (engine_mutation.reserve_slots.take().filter(|_| !is_planned))
            .map(|planned| reserve::grant_reserve_slots(planned, engine_mutation.needs_hook, reserve_denial));
        if let Some(cause) = memory_denial {
            warnings.push(format!("the pod keeps the job's own memory size: {cause}"));
            memory::annotate_original_plan(&mut pod, member.container_index, &engine_mutation.memory, cause);
        } else {
            if let Some(plan) = MemoryPlan::from_pod(&typed_pod) {
                memory::restore_planned_limit(&plan, container);
            }
            warnings.extend(memory::raise_memory(
                &mut pod,
                member.container_index,
                &spec.memory,
                &engine_mutation.memory,
                reserve_slots.iter().flatten().next().map_or(&[], |slots| &slots.parts),
            ));
        }
        if let Some(slots) = reserve_slots {
            reserve::record_reserve_slots(&mut pod, member.container_index, slots);
        }
        let spread_rule =
            spread::select_spread_rule(profile, &typed_pod, &engine_mutation, is_template, constraints);
        placement::add_spread_rule(&mut pod, &spread_rule);
        placement::add_worker_affinity(
            &mut pod,
            profile,
            job,
            &spread_rule,
            platform,
            constraints.has_karpenter,
        );
    } else {
        environment::configure_coordinator(container, profile, &engine_mutation);
        placement::add_coordinator_affinity(&mut pod, constraints.has_karpenter);
    }
    if has_agent && !platform.cluster_assigns_selinux_level {
        selinux::set_default_level(&mut pod["spec"], member.container_index, &selinux::derive_level(profile));
    }
    Ok(MutatedPod { pod, warnings })
}

/// Returns `spec` without the sizes above their limits, and without `rocksdb` if that section is invalid. Such a
/// profile can be stored while the webhook is down, or can predate a limit.
pub fn compute_effective_spec(spec: &ProfileSpec) -> (Cow<'_, ProfileSpec>, Tuning) {
    let (bounded_spec, size_errors) = spec.remove_sizes_above_limits();
    let spec = if size_errors.is_empty() { Cow::Borrowed(spec) } else { Cow::Owned(bounded_spec) };
    let tuning = Tuning::from_spec(&spec);
    if tuning.errors.is_empty() {
        return (spec, tuning);
    }
    let untuned_spec = ProfileSpec { rocksdb: RocksDb::default(), ..spec.into_owned() };
    let tuning = Tuning::from_spec(&untuned_spec);
    (Cow::Owned(untuned_spec), tuning)
}

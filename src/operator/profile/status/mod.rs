//! Builds a profile's status from its observation, its plan and the outcome of applying the plan. No I/O.

mod conditions;
mod measurements;
mod memory;
mod nodes;

use jiff::Timestamp;
use kube::ResourceExt;

use super::{apply::ApplyOutcome, disk, observation::ProfileObservation, plan::ProfilePlan};
use crate::{
    api::{
        ProfileReason, ProfileStatus, Reason, StateStoreProfile,
        names::{MEMORY_DENIAL_ANNOTATION, VERSION_ANNOTATION},
    },
    engine::Tuning,
    kubernetes::pod::PodExt,
};

const MAX_LISTED_PODS: usize = 500;

pub fn build_status(
    profile: &StateStoreProfile,
    observed: &ProfileObservation,
    plan: ProfilePlan,
    outcome: &ApplyOutcome,
    now: Timestamp,
) -> ProfileStatus {
    let (bounded_spec, size_errors) = profile.spec.remove_sizes_above_limits();
    let tuning = Tuning::from_spec(&bounded_spec);
    let mut jobs = plan.jobs;
    for job in &mut jobs {
        measurements::add_measurements(profile, observed, &tuning, job, now);
    }
    let current_version = profile.spec.compute_version();
    let unmutated_pods = list_pods_by_version(observed, |version| version.is_none());
    let outdated_pods =
        list_pods_by_version(observed, |version| version.is_some_and(|version| *version != current_version));
    let nodes = nodes::summarize_nodes(profile, observed, &jobs);
    let disk_resource = disk::select_disk_resource(profile, observed);

    let updates = [
        conditions::build_ready_condition(
            observed.is_missing_agents(profile.is_missing_agents(), now),
            conditions::find_spec_error(&size_errors, &tuning),
            outcome.error.as_ref(),
        ),
        conditions::build_pods_current_condition(&unmutated_pods, &outdated_pods),
        conditions::build_local_disk_condition(&nodes.root_disk_nodes),
        conditions::build_jobs_configured_condition(&jobs),
        conditions::build_warm_condition(profile, observed, &jobs),
        memory::build_condition(&jobs, observed.find_denial(MEMORY_DENIAL_ANNOTATION)),
        disk::build_condition(profile, observed, disk_resource),
        conditions::build_coordinators_restart_condition(profile, &jobs),
    ];
    let stored_conditions = profile.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let generation = profile.metadata.generation;
    let were_templates_published = profile.status.as_ref().is_some_and(|status| status.templates.is_some());
    ProfileStatus {
        observed_generation: generation,
        conditions: updates
            .into_iter()
            .chain(plan.snapshots.condition)
            .map(|update| update.into_condition(stored_conditions, generation, now))
            .collect(),
        templates: (outcome.are_templates_published || were_templates_published)
            .then(|| profile.get_templates_name()),
        disk_resource: disk_resource.ok().flatten().map(str::to_owned),
        workers: jobs.iter().map(|job| job.workers).sum(),
        unmutated_pods,
        outdated_pods,
        jobs,
        nodes: nodes.statuses,
    }
}

/// Returns the names of the live pods for whose `VERSION_ANNOTATION` the predicate `is_listed` is true.
fn list_pods_by_version(
    observed: &ProfileObservation,
    is_listed: impl Fn(Option<&String>) -> bool,
) -> Vec<String> {
    let pods = observed
        .pods
        .iter()
        .filter(|pod| pod.is_live() && is_listed(pod.annotations().get(VERSION_ANNOTATION)));
    pods.map(|pod| pod.name_any()).take(MAX_LISTED_PODS).collect()
}

/// Returns the reason and the message of each false condition in `current` whose reason is neither routine nor
/// already in `previous`.
pub fn find_new_failures<'a>(
    previous: Option<&'a ProfileStatus>,
    current: &'a ProfileStatus,
) -> impl Iterator<Item = (ProfileReason, &'a str)> {
    let was_reported = move |reason: ProfileReason| {
        let mut conditions = previous.iter().flat_map(|status| &status.conditions);
        conditions.any(|condition| ProfileReason::from_condition(condition) == Some(reason))
    };
    let false_conditions = current.conditions.iter().filter(|condition| condition.status == "False");
    false_conditions
        .filter_map(|condition| Some((ProfileReason::from_condition(condition)?, condition.message.as_str())))
        .filter(move |(reason, _)| !reason.is_routine() && !was_reported(*reason))
}

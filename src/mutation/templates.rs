//! Renders the mutation as files that a job can include, for clusters that allow no webhooks.

use std::collections::BTreeMap;

use anyhow::Result;
use kube::ResourceExt;

use super::{
    environment::format_working_directory,
    mutate::{compute_effective_spec, mutate_pod_unconstrained},
    platform::Platform,
};
use crate::{
    api::{StateStoreProfile, names::PROFILE_LABEL, yaml},
    engine::{Role, Tuning},
};

pub fn render_template_files(
    profile: &StateStoreProfile,
    platform: &Platform,
) -> Result<BTreeMap<String, String>> {
    // Users keep copies of a template, so it must not depend on the profile's current status.
    let profile = StateStoreProfile { status: None, ..profile.clone() };
    let (name, engine) = (profile.name_any(), profile.spec.engine.implementation());

    let spec = compute_effective_spec(&profile.spec).0;
    let (settings_name, settings) =
        engine.build_settings_file(&name, &spec, &Tuning::from_spec(&spec), &format_working_directory());
    let mut files = BTreeMap::from([(settings_name.to_owned(), settings)]);
    for (role, file) in
        [(Role::Worker, "worker-pod-template.yaml"), (Role::Coordinator, "coordinator-pod-template.yaml")]
    {
        let mut pod =
            mutate_pod_unconstrained(&profile, &engine.build_minimal_pod(role, &name), None, platform)?.pod;
        pod["metadata"]["labels"][PROFILE_LABEL] = name.as_str().into();
        // The engine generates the container's arguments, so those settings go in the settings file instead.
        if let Some(container) = pod["spec"]["containers"][0].as_object_mut() {
            container.remove("args");
        }
        files.insert(file.to_owned(), yaml::to_string(&pod)?);
    }
    Ok(files)
}

//! `statestore render`.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use kube::ResourceExt;
use serde_json::Value;
use similar::TextDiff;

use super::manifests;
use crate::{
    api::{StateStoreProfile, names::PROFILE_LABEL, yaml},
    engine::{ConfigFiles, PodPreview, list_application_kinds, preview_pods},
    mutation::{self, MutationError, Platform},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The file with the StateStoreProfile (- is standard input)
    #[arg(long, value_name = "FILE")]
    profile: PathBuf,
    /// The file with a Pod, Deployment, StatefulSet, Job, FlinkDeployment or SparkApplication (- is standard input)
    #[arg(long, visible_alias = "job", value_name = "FILE")]
    pod: PathBuf,
    /// The job's config.yaml or flink-conf.yaml, which the webhook reads from the pod's ConfigMap
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print a unified diff instead of the whole pod
    #[arg(long)]
    diff: bool,
    #[arg(short, long, value_enum, default_value_t = Format::Yaml)]
    output: Format,
    #[command(flatten)]
    platform: Platform,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Format {
    Yaml,
    Json,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    ensure!(
        arguments.profile != Path::new("-") || arguments.pod != Path::new("-"),
        "only one of --profile and --pod can be standard input"
    );
    let (profiles, file) =
        (manifests::read_valid_objects(&arguments.profile)?, manifests::format_file_name(&arguments.pod));
    let config = arguments.config.as_deref().map(read_config).transpose()?;
    let mut previews = Vec::new();
    let objects = manifests::read_objects(&arguments.pod)?;
    for manifest in &objects {
        previews.extend(preview_pods(manifest).context(file.clone())?);
    }
    ensure!(
        !previews.is_empty(),
        "{file} contains no Pod, Deployment, StatefulSet, Job, {}",
        list_application_kinds().join(" or ")
    );

    let serialize = |pod: &Value| match arguments.output {
        Format::Yaml => yaml::to_string(pod),
        Format::Json => Ok(serde_json::to_string_pretty(pod)? + "\n"),
    };
    let mut texts = Vec::new();
    for PodPreview { pod: original, config: embedded_config } in &previews {
        let label = &original["metadata"]["labels"][PROFILE_LABEL];
        let profile = select_profile(&profiles, label, &arguments.profile)?;
        let mounted_config = find_mounted_config(&profile, original, &objects);
        let (pod, mut warnings) = match mutation::mutate_pod_unconstrained(
            &profile,
            original,
            config.as_ref().or(embedded_config.as_ref()).or(mounted_config.as_ref()),
            &arguments.platform,
        ) {
            Ok(mutated) => (mutated.pod, mutated.warnings),
            Err(error @ MutationError::Malformed(_)) => bail!("{file}: {error}"),
            Err(reason) => (original.clone(), vec![format!("the pod is not changed: {reason}")]),
        };
        if *label != profile.name_any() {
            warnings.push(format!(
                "the webhook applies this profile only to pods with the label {PROFILE_LABEL}: {}",
                profile.name_any()
            ));
        }
        let name = original["metadata"]["name"].as_str().unwrap_or("pod");
        warnings.iter().for_each(|warning| eprintln!("warning: {name}: {warning}"));
        texts.push(match arguments.diff {
            true => TextDiff::from_lines(&serialize(original)?, &serialize(&pod)?)
                .unified_diff()
                .header(name, name)
                .to_string(),
            false => serialize(&pod)?,
        });
    }
    let separator = if matches!(arguments.output, Format::Yaml) && !arguments.diff { "---\n" } else { "" };
    Ok(io::stdout().write_all(texts.join(separator).as_bytes())?)
}

/// Returns the profile that `label` names, or else the only profile in `objects`.
fn select_profile(objects: &[Value], label: &Value, file: &Path) -> Result<StateStoreProfile> {
    let mut profiles: Vec<_> =
        objects.iter().filter(|object| object["kind"] == "StateStoreProfile").collect();
    if profiles.iter().any(|profile| profile["metadata"]["name"] == *label) {
        profiles.retain(|profile| profile["metadata"]["name"] == *label);
    }
    match profiles[..] {
        [profile] => Ok(serde_json::from_value(profile.clone())?),
        _ => bail!(
            "{}: expected one object of kind StateStoreProfile, found {}",
            manifests::format_file_name(file),
            profiles.len()
        ),
    }
}

/// Returns the data of the ConfigMap that the webhook would read for `pod`, if it is one of `objects`.
fn find_mounted_config(profile: &StateStoreProfile, pod: &Value, objects: &[Value]) -> Option<ConfigFiles> {
    let (engine, pod) = (profile.spec.engine.implementation(), serde_json::from_value(pod.clone()).ok()?);
    let name = engine.find_config_map(&pod, &engine.detect_member(&pod)?)?;
    let config_map =
        objects.iter().find(|object| object["kind"] == "ConfigMap" && object["metadata"]["name"] == name)?;
    serde_json::from_value(config_map["data"].clone()).ok()
}

/// A file named `flink-conf.yaml` has the legacy format. Any other file is parsed as a `config.yaml`.
fn read_config(file: &Path) -> Result<ConfigFiles> {
    let text = manifests::read_text(file)?;
    if file.ends_with("flink-conf.yaml") {
        return Ok([("flink-conf.yaml".to_owned(), text)].into());
    }
    yaml::parse_documents(&text).with_context(|| manifests::format_file_name(file))?;
    Ok([("config.yaml".to_owned(), text)].into())
}

//! `statestore status`.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::json;

use super::{
    cluster::ClusterArguments,
    output::{format_optional_cell, format_table},
};
use crate::api::{JobStatus, StateRestore, StateStoreProfile};

const MAX_RESTORES: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// Show only this profile, with each job's memory plan and standby nodes
    profile: Option<String>,
    /// Show the profiles of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    target: ClusterArguments,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let (cluster, all_namespaces) = (arguments.target.connect().await?, arguments.all_namespaces);
    let (mut profiles, mut restores) = tokio::try_join!(
        cluster.list_objects::<StateStoreProfile>(all_namespaces),
        cluster.list_objects::<StateRestore>(all_namespaces)
    )?;
    let scope =
        if all_namespaces { "the cluster".to_owned() } else { format!("namespace {}", cluster.namespace()) };
    if let Some(name) = &arguments.profile {
        profiles.retain(|profile| profile.name_any() == *name);
        restores.retain(|restore| restore.spec.profile == *name);
        anyhow::ensure!(!profiles.is_empty(), "{scope} has no StateStoreProfile {name}");
    }
    restores.sort_by_key(|restore| std::cmp::Reverse(restore.creation_timestamp()));
    restores.truncate(MAX_RESTORES);
    let json = json!({
        "profiles": profiles.iter().map(|profile| json!({"namespace": profile.namespace(), "name": profile.name_any(), "status": profile.status})).collect::<Vec<_>>(),
        "restores": restores.iter().map(|restore| json!({
            "namespace": restore.namespace(), "name": restore.name_any(), "spec": restore.spec, "status": restore.status,
        })).collect::<Vec<_>>(),
    });
    arguments.target.output.print(&json, || match profiles.is_empty() {
        true => format!("{scope} has no StateStoreProfile"),
        false => format_status(&profiles, &restores, &arguments),
    })
}

fn format_status(profiles: &[StateStoreProfile], restores: &[StateRestore], arguments: &Arguments) -> String {
    let qualify_name =
        |namespace: Option<String>, name: &str| match namespace.filter(|_| arguments.all_namespaces) {
            Some(namespace) => format!("{namespace}/{name}"),
            None => name.to_owned(),
        };
    let (mut rows, mut details, mut false_conditions) = (Vec::new(), Vec::new(), Vec::new());
    for profile in profiles {
        let (profile, status) = (
            qualify_name(profile.namespace(), &profile.name_any()),
            profile.status.clone().unwrap_or_default(),
        );
        rows.extend(status.jobs.iter().map(|job| format_job_row(&profile, job)));
        if status.jobs.is_empty() {
            rows.push(std::array::from_fn(|column| format_optional_cell((column == 0).then_some(&profile))));
        }
        details.extend(status.jobs.iter().filter(|_| arguments.profile.is_some()).map(describe_job));
        let failing = status.conditions.iter().filter(|condition| condition.status == "False");
        false_conditions.extend(
            failing
                .map(|condition| format!("{profile}: {} is false: {}", condition.type_, condition.message)),
        );
    }
    let format_restore_row = |restore: &StateRestore| {
        let (status, incident) = (restore.status.clone().unwrap_or_default(), &restore.spec.incident);
        [
            qualify_name(restore.namespace(), &restore.spec.job),
            format_optional_cell(restore.creation_timestamp().as_ref().map(format_age)),
            if incident.is_absent() {
                "Requested".to_owned()
            } else {
                format!("{} on {}", incident.cause, incident.node)
            },
            status.phase.to_string(),
            format_optional_cell(status.files.map(|files| format!("{}%", files.percent_from_cache))),
            format_optional_cell(status.seconds),
        ]
    };
    let header = ["RECOVERY OF", "WHEN", "CAUSE", "PHASE", "CACHED", "SECONDS"];
    let mut parts =
        vec![format_table(["PROFILE", "JOB", "WORKERS", "MEMORY", "PEAK", "DISK", "WARM", "SNAPSHOT"], rows)];
    parts.extend(details);
    parts.extend(
        (!restores.is_empty()).then(|| format_table(header, restores.iter().map(format_restore_row))),
    );
    parts.push(false_conditions.join("\n"));
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n")
}

fn format_job_row(profile: &str, job: &JobStatus) -> [String; 8] {
    let memory = job.memory.as_ref();
    [
        profile.to_owned(),
        job.name.clone(),
        job.workers.to_string(),
        format_optional_cell(memory.map(|memory| memory.limit.format_rounded())),
        format_optional_cell(memory.and_then(|memory| memory.peak).map(|peak| peak.format_rounded())),
        format_optional_cell(job.disk_used.as_ref()),
        format_optional_cell(job.get_min_percent_warm().map(|percent| format!("{percent}%"))),
        format_optional_cell(
            job.snapshots.as_ref().and_then(|snapshots| snapshots.taken_at.as_ref()).map(format_age),
        ),
    ]
}

fn describe_job(job: &JobStatus) -> String {
    let name = &job.name;
    let memory = job
        .memory
        .iter()
        .map(|memory| format!("{name}: {} = {}", memory.limit.format_rounded(), memory.plan.join(" + ")));
    let recommendations = job
        .memory
        .iter()
        .flat_map(|memory| &memory.recommendation)
        .map(|recommendation| format!("{name}: {recommendation}"));
    let standbys = job.standbys.iter().map(|standby| {
        format!(
            "{name}: {} has {}% of {}",
            standby.node,
            standby.percent_warm,
            standby.size.as_deref().unwrap_or("the job's state")
        )
    });
    let next_run = job
        .snapshots
        .iter()
        .flat_map(|snapshots| &snapshots.next_run)
        .map(|time| format!("{name}: the next snapshot is due at {}", time.0));
    let takeover =
        job.takeover.iter().filter_map(|takeover| match (&takeover.reason, takeover.reserve_slots_in_use) {
            (Some(reason), _) => Some(format!("{name}: a lost worker waits for a replacement pod: {reason}")),
            (None, 0) => None,
            (None, count) => Some(format!("{name}: reserve slots in use until the rebalance: {count}")),
        });
    memory
        .chain(recommendations)
        .chain(standbys)
        .chain(takeover)
        .chain(next_run)
        .collect::<Vec<_>>()
        .join("\n")
}

fn format_age(time: &Time) -> String {
    let seconds = Timestamp::now().duration_since(time.0).as_secs().max(0);
    let (unit, unit_seconds) = [("d", 86400), ("h", 3600), ("m", 60)]
        .into_iter()
        .find(|(_, unit_seconds)| seconds >= 2 * unit_seconds)
        .unwrap_or(("s", 1));
    format!("{}{unit} ago", seconds / unit_seconds)
}

//! The checks on a profile that its CRD schema cannot express. No I/O.

use serde::Deserialize;
use serde_json::Value;

use super::tuning::Tuning;
use crate::{
    api::{ProfileSpec, Schedule, validation::FieldError},
    store::{ARCHIVE_DIRECTORIES, Location},
};

/// Returns no error if `manifest` has no `spec` that deserializes, since the schema reports that.
pub fn validate_profile(manifest: &Value) -> Vec<FieldError> {
    let Ok(spec) = ProfileSpec::deserialize(&manifest["spec"]) else { return Vec::new() };
    let schedule_error = spec.snapshots.as_ref().and_then(|snapshots| Schedule::from_spec(snapshots).err());
    let collision = find_location_collision(&spec, manifest["metadata"]["namespace"].as_str());
    let (spec, size_errors) = spec.remove_sizes_above_limits();
    let tuning_errors = Tuning::from_spec(&spec).errors;
    size_errors.into_iter().chain(tuning_errors).chain(schedule_error).chain(collision).collect()
}

/// Returns an error if checkpoints would be written inside a job's archive, which is
/// `snapshots.location/NAMESPACE/JOB`. `namespace` is `None` if the manifest names none.
///
/// A `checkpoints.location` above the archives is allowed, since it only bounds the jobs' directories.
/// `statestore archive copy` checks each of those.
fn find_location_collision(spec: &ProfileSpec, namespace: Option<&str>) -> Option<FieldError> {
    let snapshots: Location = spec.snapshots.as_ref()?.location.parse().ok()?;
    let relative_path = snapshots.get_relative_path(&spec.checkpoints.location)?;
    let [first_segment, job, rest @ ..] = &relative_path.split('/').collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_collision = match rest.first() {
        Some(directory) => {
            ARCHIVE_DIRECTORIES.contains(directory) && namespace.is_none_or(|name| name == *first_segment)
        }
        // The checkpoint location is an archive's root, where a directory could be named `snapshots` or `pool`.
        None => {
            spec.engine.implementation().capabilities().has_user_named_checkpoint_directories
                && namespace == Some(*first_segment)
        }
    };
    is_collision.then(|| FieldError {
        field: "spec.snapshots.location".to_owned(),
        cause: format!(
            "the archive {} would share directories with spec.checkpoints.location, {}; use separate prefixes",
            snapshots.child(first_segment).child(job),
            spec.checkpoints.location
        ),
    })
}

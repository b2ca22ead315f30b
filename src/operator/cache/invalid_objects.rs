//! The custom resources that cannot be deserialized.

use serde_json::Value;

use super::index::OwnerIndex;
use crate::api::decode::InvalidObject;

#[derive(Clone)]
pub struct InvalidObjects {
    pub profiles: OwnerIndex<InvalidObject>,
    pub restores: OwnerIndex<InvalidObject>,
    pub snapshots: OwnerIndex<InvalidObject>,
}

impl InvalidObjects {
    /// Returns the ids in `status.jobs[].startedFrom` of invalid profiles, whose jobs still need those snapshots.
    pub fn list_snapshots_in_use(&self) -> Vec<String> {
        let list_ids = |profile: &InvalidObject| {
            let jobs = profile.status["jobs"].as_array()?.iter();
            let ids = jobs.filter_map(|job| job["startedFrom"].as_array()).flatten();
            Some(ids.filter_map(Value::as_str).map(str::to_owned).collect::<Vec<_>>())
        };
        self.profiles.list_all(list_ids).concat()
    }
}

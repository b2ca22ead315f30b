//! The part of the API that the hooks of all coordinators share. `GET /<pod uid>` returns the engine's report, and
//! `PUT /<pod uid>` accepts a `RouteTable`.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::http;
use crate::api::names::compute_short_hash;

pub const COORDINATOR_HOOK_PORT: u16 = 9751;

pub fn build_hook_url(coordinator: &Pod) -> anyhow::Result<String> {
    let address = http::get_pod_address(coordinator, COORDINATOR_HOOK_PORT)?;
    Ok(format!("http://{address}/{}", coordinator.uid().unwrap_or_default()))
}

/// The text has no version of its own. Routes are sent only to a job whose hook's report has version 1.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteTable {
    /// `OWNER,WORKER,...` by the hook's name of the partition.
    routes: BTreeMap<String, String>,
}

pub struct EncodedRouteTable {
    /// A hook reports this value for the routes that it enforces.
    pub hash: String,
    /// A line with `hash`, and then `OWNER,WORKER,... PARTITION` for each route.
    pub body: String,
}

impl RouteTable {
    /// `owner` identifies where the partition ran when the route was planned. `workers` is in descending preference.
    pub fn insert(&mut self, partition: &str, owner: &str, workers: &[String]) {
        self.routes.insert(partition.to_owned(), format!("{owner},{}", workers.join(",")));
    }

    /// Adds the routes of `other` for the partitions whose name starts with `prefix`.
    pub fn copy_routes(&mut self, other: &Self, prefix: &str) {
        let matching = other.routes.iter().filter(|(partition, _)| partition.starts_with(prefix));
        self.routes.extend(matching.map(|(partition, route)| (partition.clone(), route.clone())));
    }

    pub fn encode(&self) -> EncodedRouteTable {
        let lines = self.format_lines();
        let hash = compute_short_hash(&lines);
        EncodedRouteTable { body: format!("{hash}\n{lines}"), hash }
    }

    fn format_lines(&self) -> String {
        self.routes.iter().map(|(partition, route)| format!("{route} {partition}\n")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn body_starts_with_the_hash_of_its_lines() {
        let mut table = RouteTable::default();
        table.insert("s3://b/a b", "2", &["3".to_owned(), "2".to_owned()]);
        let line = "2,3,2 s3://b/a b\n";
        assert_eq!(table.encode().body, format!("{}\n{line}", compute_short_hash(line)));
    }

    #[test]
    fn only_the_routes_with_the_prefix_are_copied() {
        let (mut previous, mut table) = (RouteTable::default(), RouteTable::default());
        ["a/0", "b/0"].into_iter().for_each(|partition| previous.insert(partition, "1", &["2".to_owned()]));
        table.copy_routes(&previous, "b");
        assert_eq!(table.format_lines(), "1,2 b/0\n");
    }
}

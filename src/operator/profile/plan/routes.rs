//! Decides which route table is sent to which of a job's coordinators.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::Pod;

use crate::{
    engine::{Route, job_pods::JobPods},
    operator::profile::observation::ProfileObservation,
    protocol::route_table::RouteTable,
};

pub struct RouteUpdate {
    pub job: String,
    /// The job's next entry in `ProfileObservation::route_tables`.
    pub table_to_store: Option<Arc<RouteTable>>,
    /// The recipients of `body`. Empty if the job's only coordinator already has the table.
    pub coordinators: Vec<Arc<Pod>>,
    pub body: String,
    /// False if the job's coordinator may still be starting.
    pub is_reachable: bool,
}

/// `routes` has the newly planned routes by job name. Any other job gets its previous table.
pub fn plan_route_updates(
    observed: &ProfileObservation,
    routes: &BTreeMap<String, Vec<Route>>,
) -> Vec<RouteUpdate> {
    let jobs = observed.jobs.iter();
    jobs.filter_map(|(job, pods)| plan_route_update(observed, job, pods, routes.get(job).map(Vec::as_slice)))
        .collect()
}

fn plan_route_update(
    observed: &ProfileObservation,
    job: &str,
    pods: &JobPods,
    routes: Option<&[Route]>,
) -> Option<RouteUpdate> {
    let partitions = observed.get_view(job).and_then(|view| view.partitions.as_ref());
    let previous = observed.route_tables.get(job);
    let planned = partitions.zip(routes);
    let table = match planned {
        // This coordinator has no hook.
        Some((partitions, _))
            if partitions.slots.as_ref().is_some_and(|slots| slots.route_keys.is_empty()) =>
        {
            return None;
        }
        Some((partitions, routes)) => {
            Arc::new(partitions.build_route_table(routes, previous.map(Arc::as_ref)))
        }
        None => previous?.clone(),
    };
    // Slots outlive a coordinator. Its successor needs the routes before it schedules the job, so that each
    // partition returns to the slot that has its local state.
    let has_slots = partitions.is_none_or(|partitions| partitions.slots.is_some());
    let mut coordinators = match has_slots {
        true => pods.select_live_pods().coordinators,
        false => Vec::from_iter(pods.find_coordinator().cloned()),
    };
    let encoded = table.encode();
    // The view has only the leader's hash, so the table of a standby coordinator is unknown.
    if coordinators.len() == 1
        && partitions.is_some_and(|partitions| partitions.routes_version == encoded.hash)
    {
        coordinators.clear();
    }
    Some(RouteUpdate {
        job: job.to_owned(),
        table_to_store: has_slots.then_some(table),
        coordinators,
        body: encoded.body,
        is_reachable: planned.is_some(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        engine::{JobView, Partitions, RouteKey, Slots},
        fixtures::build_coordinator,
    };

    fn build_partitions(has_hook: bool) -> Partitions {
        let key = RouteKey { partition: "1f/v_0".into(), owner: "slot".into() };
        let route_keys = has_hook.then(|| ("0".to_owned(), key)).into_iter().collect();
        Partitions { slots: Some(Slots { route_keys, ..Slots::default() }), ..Partitions::default() }
    }

    /// Plans the update of a job that has one route while its `partitions` are known.
    fn plan_update(
        coordinator_count: usize,
        partitions: Option<Partitions>,
        previous: Option<Arc<RouteTable>>,
    ) -> Option<RouteUpdate> {
        let route = Route { directory: "0".into(), owner: "a".into(), workers: vec!["a".into(), "b".into()] };
        let routes = partitions.is_some().then(|| ("web".to_owned(), vec![route])).into_iter().collect();
        let pods =
            JobPods { coordinators: vec![build_coordinator(); coordinator_count], workers: Vec::new() };
        let observed = ProfileObservation {
            jobs: [("web".into(), pods)].into(),
            views: [("web".into(), Ok(JobView { partitions, ..JobView::default() }))].into(),
            route_tables: previous.map(|table| ("web".to_owned(), table)).into_iter().collect(),
            ..ProfileObservation::default()
        };
        plan_route_updates(&observed, &routes).pop()
    }

    #[test]
    fn table_is_sent_unless_the_only_coordinator_reports_its_hash() {
        let update = plan_update(1, Some(build_partitions(true)), None).unwrap();
        let (hash, lines) = update.body.split_once('\n').unwrap();
        assert_eq!((update.coordinators.len(), lines, update.is_reachable), (1, "slot,a,b 1f/v_0\n", true));

        let partitions = Partitions { routes_version: hash.into(), ..build_partitions(true) };
        let updates = [1, 2].map(|count| plan_update(count, Some(partitions.clone()), None).unwrap());
        assert_eq!(
            updates.map(|update| (update.coordinators.len(), update.table_to_store.is_some())),
            [(0, true), (2, true)]
        );
    }

    #[test]
    fn starting_coordinator_gets_the_previous_table_and_one_without_a_hook_gets_none() {
        let first = plan_update(1, Some(build_partitions(true)), None).unwrap();
        let next = plan_update(1, None, first.table_to_store.clone()).unwrap();
        assert_eq!((next.coordinators.len(), next.body, next.is_reachable), (1, first.body, false));
        assert!(plan_update(1, None, None).is_none());
        assert!(plan_update(1, Some(build_partitions(false)), first.table_to_store).is_none());
    }

    #[test]
    fn table_of_an_engine_without_slots_is_sent_to_one_coordinator_and_not_stored() {
        let update = plan_update(2, Some(Partitions::default()), None).unwrap();
        assert_eq!((update.coordinators.len(), update.table_to_store), (1, None));
    }
}

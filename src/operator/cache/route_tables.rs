//! The last routes of each job whose slots outlive its coordinator.

use std::{sync::Arc, time::Duration};

use super::ttl_cache::TtlCache;
use crate::protocol::route_table::RouteTable;

/// Each reconcile renews the entries of its jobs, so this is the time for which a job may have no pod.
pub const ROUTE_TABLE_TTL: Duration = Duration::from_secs(120);

/// Keyed by the profile's uid and the job's name.
pub type RouteTables = TtlCache<(Option<String>, String), Arc<RouteTable>>;

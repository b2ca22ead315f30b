//! A client for the hooks of a cluster's JobManagers.

use std::sync::Arc;

use anyhow::Result;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;

use crate::protocol::{flink_job_manager::JobManagerReport, http, route_table::build_hook_url};

/// Returns the report of the leading JobManager, or `None` if no JobManager has a usable hook. Fails if a
/// hook accepts the connection and does not respond in time, which says nothing about its job.
pub async fn fetch_report(
    http: &reqwest::Client,
    coordinators: &[Arc<Pod>],
) -> Result<Option<JobManagerReport>> {
    let urls = coordinators.iter().filter_map(|pod| build_hook_url(pod).ok());
    let responses = join_all(urls.map(|url| http::fetch_message::<JobManagerReport>(http.get(url)))).await;
    let mut result = Ok(None);
    for response in responses {
        match response {
            Ok(Some(report)) if !report.jobs.is_empty() => return Ok(Some(report)),
            Ok(Some(report)) if result.is_ok() => result = Ok(Some(report)),
            Err(error) if error.is_read_timeout() => result = Err(error.into()),
            Ok(_) | Err(_) => {}
        }
    }
    result
}

//! `statestore doctor`: collects the observations that `checks` evaluates.

mod checks;

use std::{collections::BTreeMap, fmt::Debug};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, future::try_join_all, stream};
use k8s_openapi::api::{
    apps::v1::Deployment,
    authorization::v1::SubjectAccessReview,
    coordination::v1::Lease,
    core::v1::{Node, Pod},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, PostParams},
    core::Request,
};
use serde::de::DeserializeOwned;
use serde_json::json;

use self::checks::{Check, Verdict};
use super::{
    cluster::{ClusterArguments, Connection, convert_api_error},
    output::format_table,
};
use crate::{
    api::{
        StateStoreProfile,
        decode::Decoded,
        names::{AGENT_LABELS, OPERATOR_NAME, OPERATOR_PORT},
    },
    operator::store_probe,
    protocol::DiskReport,
};

const TERMINATION_HANDLER_LABELS: &str = "app.kubernetes.io/name=aws-node-termination-handler";
/// The verb, group, resource and subresource of each kind of request that the operator sends in a job's namespace.
const REQUIRED_PERMISSIONS: [[&str; 4]; 7] = [
    ["watch", "", "pods", ""],
    ["create", "", "pods", "eviction"],
    ["patch", "", "configmaps", ""],
    ["create", "batch", "jobs", ""],
    ["create", "statestore.dev", "staterestores", ""],
    ["create", "statestore.dev", "statesnapshots", ""],
    ["patch", "statestore.dev", "statestoreprofiles", "status"],
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Check the profiles of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    target: ClusterArguments,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let cluster = arguments.target.connect().await?;
    let client = &cluster.client;
    let name_selector = ListParams::default().fields(&format!("metadata.name={OPERATOR_NAME}"));
    let operator = list_valid_objects::<Deployment>(Api::all(client.clone()), &name_selector).await?.pop();
    let operator = operator.context("statestore is not installed in this cluster; install its chart")?;
    let operator_namespace = &operator.namespace().unwrap_or_default();

    let nodes = list_valid_objects::<Node>(Api::all(client.clone()), &ListParams::default()).await?;
    let select_by_labels = |labels| ListParams::default().labels(labels);
    let agents = list_valid_objects::<Pod>(
        Api::namespaced(client.clone(), operator_namespace),
        &select_by_labels(AGENT_LABELS),
    )
    .await?;
    let handlers = list_valid_objects::<Pod>(
        Api::all(client.clone()),
        &select_by_labels(TERMINATION_HANDLER_LABELS).limit(1),
    )
    .await?;
    let mut results = vec![
        checks::check_operator(&operator),
        checks::check_permissions(find_missing_permissions(&cluster, operator_namespace).await),
    ];
    results.extend(checks::check_disks(&agents, fetch_disk_reports(client, operator_namespace).await));
    results.push(checks::check_signals(&nodes, handlers.first()));

    let container =
        operator.spec.and_then(|spec| spec.template.spec?.containers.into_iter().next()).unwrap_or_default();
    let check = async |profile: StateStoreProfile| {
        eprintln!("listing {} from a pod", profile.spec.checkpoints.location);
        checks::check_profile(
            &profile,
            store_probe::probe_checkpoint_location(client, &profile, &container).await,
        )
    };
    let profiles = cluster.list_objects(arguments.all_namespaces).await?;
    results.extend(stream::iter(profiles).map(check).buffered(8).concat().await);

    arguments.target.output.print(&json!({"checks": results}), || {
        let format_row = |check: &Check| {
            let fix = check.fix.as_ref().map(|fix| format!("\nFix: {fix}")).unwrap_or_default();
            [check.name.clone(), check.verdict.to_string(), format!("{}{fix}", check.finding)]
        };
        format_table(["CHECK", "RESULT", "FINDING"], results.iter().map(format_row))
    })?;
    let failure_count = results.iter().filter(|check| check.verdict == Verdict::Failed).count();
    ensure!(failure_count == 0, "{failure_count} of {} checks failed", results.len());
    Ok(())
}

async fn list_valid_objects<K>(api: Api<Decoded<K>>, parameters: &ListParams) -> Result<Vec<K>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    Ok(api
        .list(parameters)
        .await
        .map_err(convert_api_error)?
        .into_iter()
        .filter_map(Decoded::into_valid)
        .collect())
}

async fn find_missing_permissions(cluster: &Connection, operator_namespace: &str) -> Result<Vec<String>> {
    let reviews = Api::<SubjectAccessReview>::all(cluster.client.clone());
    let find_if_missing = async |[verb, group, resource, subresource]: [&str; 4]| -> Result<_> {
        let review = serde_json::from_value(json!({"metadata": {}, "spec": {
            "user": format!("system:serviceaccount:{operator_namespace}:{OPERATOR_NAME}"),
            "resourceAttributes": {
                "namespace": cluster.namespace(), "verb": verb, "group": group, "resource": resource, "subresource": subresource,
            },
        }}))?;
        let status = reviews.create(&PostParams::default(), &review).await.map_err(convert_api_error)?.status;
        let permission = format!("{verb} {resource}/{subresource}");
        Ok(status.is_none_or(|status| !status.allowed).then(|| permission.trim_end_matches('/').to_owned()))
    };
    Ok(try_join_all(REQUIRED_PERMISSIONS.map(find_if_missing)).await?.into_iter().flatten().collect())
}

/// Fetches each node's disk report from the operator's leader, through the API server's pod proxy.
async fn fetch_disk_reports(
    client: &Client,
    operator_namespace: &str,
) -> Result<BTreeMap<String, DiskReport>> {
    let lease = Api::<Lease>::namespaced(client.clone(), operator_namespace)
        .get(OPERATOR_NAME)
        .await
        .map_err(convert_api_error)?;
    let leader = lease.spec.and_then(|spec| spec.holder_identity).context("the operator has no leader")?;
    let request = Request::new(format!("/api/v1/namespaces/{operator_namespace}/pods"))
        .get_subresource("proxy/disks", &format!("{leader}:{OPERATOR_PORT}"))?;
    client.request(request).await.map_err(convert_api_error)
}

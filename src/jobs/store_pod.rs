//! The pod template of a Job that accesses a streaming job's object store with that job's credentials.

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use serde_json::{Value, json};

use super::JobSettings;
use crate::{
    api::{StateStoreProfile, VolumeClaim, parse_quantity},
    store::{INSTANCE_CREDENTIALS_VARIABLE, Location, StoreKind},
};

pub struct StorePod<'a> {
    profile: &'a StateStoreProfile,
    /// A worker of the job, if one exists. The pod must be able to run on every node that this worker can.
    worker: Option<&'a PodSpec>,
    /// The container of `worker` that runs the engine.
    pub engine_container: Option<&'a Container>,
    /// Whether the pod writes snapshots. Otherwise it only reads.
    is_writer: bool,
}

pub fn build_restricted_security_context() -> Value {
    json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}})
}

impl<'a> StorePod<'a> {
    pub fn new_reader(profile: &'a StateStoreProfile, worker: Option<&'a Pod>) -> Self {
        let member = worker.and_then(|pod| profile.spec.engine.implementation().detect_member(pod));
        let container_index = member.map_or(0, |member| member.container_index);
        let worker = worker.and_then(|pod| pod.spec.as_ref());
        let engine_container = worker.and_then(|spec| spec.containers.get(container_index));
        Self { profile, worker, engine_container, is_writer: false }
    }

    pub fn new_writer(profile: &'a StateStoreProfile, worker: Option<&'a Pod>) -> Self {
        Self { is_writer: true, ..Self::new_reader(profile, worker) }
    }

    /// Returns the worker's `runAsUser` and `runAsGroup`. The id 0 becomes `None`, because the `restricted` Pod
    /// Security Standard forbids root, and the image's default user works equally well.
    pub fn get_user_and_group(&self) -> [Option<i64>; 2] {
        let container_context =
            self.engine_container.and_then(|container| container.security_context.as_ref());
        let pod_context = self.worker.and_then(|spec| spec.security_context.as_ref());
        let user =
            container_context.and_then(|context| context.run_as_user).or_else(|| pod_context?.run_as_user);
        let group =
            container_context.and_then(|context| context.run_as_group).or_else(|| pod_context?.run_as_group);
        [user, group].map(|id| id.filter(|id| *id != 0))
    }

    /// Copies the worker's CPU limit, because a ResourceQuota may require one and the namespace allows that value.
    pub fn build_resources(&self, millicores: u16, memory: &str) -> Value {
        let mut resources = json!({
            "requests": {"cpu": format!("{millicores}m"), "memory": memory},
            "limits": {"memory": "768Mi"},
        });
        let limits =
            self.engine_container.and_then(|container| container.resources.as_ref()?.limits.as_ref());
        if let Some(cpu_limit) = limits.and_then(|limits| limits.get("cpu"))
            && parse_quantity(&cpu_limit.0).is_some_and(|cores| 1000.0 * cores >= millicores.into())
        {
            resources["limits"]["cpu"] = json!(cpu_limit);
        }
        resources
    }

    /// Returns a pod template with one container.
    pub fn build_template(
        &self,
        container_name: &str,
        args: Vec<String>,
        labels: &Value,
        settings: &JobSettings,
    ) -> Value {
        let (worker, [user, group]) = (self.worker, self.get_user_and_group());
        let (secret, service_account) = self.select_credentials();
        let claims = self.list_volume_claims();
        let (volumes, mounts) = self.build_volumes_and_mounts(&claims);
        let mut labels = labels.clone();
        if secret.is_none() && self.has_azure_location() {
            labels["azure.workload.identity/use"] = "true".into();
        }
        json!({"metadata": {"labels": labels}, "spec": {
            "terminationGracePeriodSeconds": 5,
            "enableServiceLinks": false,
            // The pod never calls the Kubernetes API. A cloud workload identity mounts a separate token.
            "automountServiceAccountToken": false,
            "serviceAccountName": service_account.or_else(|| worker?.service_account_name.as_ref()),
            "imagePullSecrets": worker.map(|spec| &spec.image_pull_secrets),
            "tolerations": worker.map(|spec| &spec.tolerations),
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": user.or(claims.iter().find_map(|claim| claim.run_as_user)),
                "runAsGroup": group,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [{
                "name": container_name,
                "image": settings.image,
                "imagePullPolicy": settings.image_pull_policy,
                "args": args,
                "env": self.build_environment(),
                "envFrom": secret.map(|name| json!([{"secretRef": {"name": name}}])),
                "volumeMounts": mounts,
                "resources": self.build_resources(50, "128Mi"),
                "securityContext": build_restricted_security_context(),
            }],
            "volumes": volumes,
        }})
    }

    /// Returns the names of the Secret and the ServiceAccount. A writer uses those of `spec.snapshots` if either is
    /// set there, and every other pod uses those of `spec.checkpoints`.
    fn select_credentials(&self) -> (Option<&'a String>, Option<&'a String>) {
        let spec = &self.profile.spec;
        (spec.snapshots.as_ref().filter(|_| self.is_writer))
            .map(|snapshots| (snapshots.secret_name.as_ref(), snapshots.service_account_name.as_ref()))
            .filter(|(secret, service_account)| secret.is_some() || service_account.is_some())
            .unwrap_or((
                spec.checkpoints.secret_name.as_ref(),
                spec.checkpoints.service_account_name.as_ref(),
            ))
    }

    fn has_azure_location(&self) -> bool {
        let spec = &self.profile.spec;
        let mut locations =
            spec.snapshots.iter().map(|snapshots| &snapshots.location).chain([&spec.checkpoints.location]);
        locations.any(|location| parse_store_kind(location) == Some(StoreKind::Azure))
    }

    fn build_environment(&self) -> Vec<Value> {
        let checkpoints = &self.profile.spec.checkpoints;
        let endpoint_variable = match parse_store_kind(&checkpoints.location) {
            Some(StoreKind::Gcs) => "GOOGLE_BASE_URL",
            Some(StoreKind::Azure) => "AZURE_STORAGE_ENDPOINT",
            // This variable takes precedence over an endpoint in the Secret.
            _ => "AWS_ENDPOINT_URL_S3",
        };
        let has_ca_bundle = checkpoints.ca_config_map.is_some();
        let variables = [
            (endpoint_variable, checkpoints.endpoint.as_deref()),
            ("AWS_REGION", checkpoints.region.as_deref()),
            (INSTANCE_CREDENTIALS_VARIABLE, checkpoints.instance_credentials.then_some("true")),
            ("SSL_CERT_FILE", has_ca_bundle.then_some("/etc/statestore/authority/ca.crt")),
            ("SSL_CERT_DIR", has_ca_bundle.then_some("/etc/ssl/certs")),
            ("HADOOP_CONF_DIR", checkpoints.hadoop_config_map.is_some().then_some("/etc/statestore/hadoop")),
        ];
        variables
            .into_iter()
            .filter_map(|(name, value)| Some(json!({"name": name, "value": value?})))
            .collect()
    }

    /// Returns the claims of the checkpoints and the snapshots, or only the first if their mount paths are equal.
    fn list_volume_claims(&self) -> Vec<&'a VolumeClaim> {
        let spec = &self.profile.spec;
        let snapshot_claim = spec.snapshots.as_ref().and_then(|snapshots| snapshots.volume_claim.as_ref());
        let mut claims: Vec<_> = spec.checkpoints.volume_claim.iter().chain(snapshot_claim).collect();
        claims.dedup_by_key(|claim| claim.mount_path.trim_end_matches('/').to_owned());
        claims
    }

    fn build_volumes_and_mounts(&self, claims: &[&VolumeClaim]) -> (Vec<Value>, Vec<Value>) {
        let checkpoints = &self.profile.spec.checkpoints;
        let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
        for (name, config_map) in
            [("authority", &checkpoints.ca_config_map), ("hadoop", &checkpoints.hadoop_config_map)]
        {
            let Some(config_map) = config_map else { continue };
            volumes.push(json!({"name": name, "configMap": {"name": config_map}}));
            mounts.push(json!({"name": name, "mountPath": format!("/etc/statestore/{name}")}));
        }
        for (claim, name) in claims.iter().zip(["shared-0", "shared-1"]) {
            volumes.push(json!({"name": name, "persistentVolumeClaim": {"claimName": claim.name}}));
            mounts.push(json!({"name": name, "mountPath": claim.mount_path, "readOnly": !self.is_writer}));
        }
        (volumes, mounts)
    }
}

fn parse_store_kind(location: &str) -> Option<StoreKind> {
    Some(location.parse::<Location>().ok()?.kind)
}

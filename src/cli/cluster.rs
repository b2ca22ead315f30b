//! The connection to a cluster, and progress reporting for the commands that wait on the operator.

use std::{collections::HashSet, fmt::Debug, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Client, Config, Resource, ResourceExt,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::output::{Format, strip_control_characters};
use crate::api::{StateStoreProfile, condition::Condition, decode::Decoded};

#[derive(clap::Args)]
pub struct ClusterArguments {
    /// The namespace; by default that of the kubeconfig context
    #[arg(short, long)]
    namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long)]
    context: Option<String>,
    /// The kubeconfig file; by default $KUBECONFIG or ~/.kube/config
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[arg(short, long, value_enum, default_value_t = Format::Table)]
    pub output: Format,
}

impl ClusterArguments {
    pub async fn connect(&self) -> Result<Connection> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let mut config = match &self.kubeconfig {
            Some(file) => Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?,
            None if self.context.is_some() => Config::from_kubeconfig(&options).await?,
            None => Config::infer().await.context("no cluster is configured; set KUBECONFIG")?,
        };
        config.default_namespace = self.namespace.clone().unwrap_or(config.default_namespace);
        config.read_timeout = Some(Duration::from_secs(30));
        Ok(Connection { client: config.try_into()?, printed_warnings: Mutex::default() })
    }
}

pub struct Connection {
    pub client: Client,
    printed_warnings: Mutex<HashSet<String>>,
}

impl Connection {
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub fn get_api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::default_namespaced(self.client.clone())
    }

    /// Omits each invalid object, with one warning on standard error.
    pub async fn list_objects<K>(&self, all_namespaces: bool) -> Result<Vec<K>>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let api = if all_namespaces { Api::all(self.client.clone()) } else { self.get_api::<Decoded<K>>() };
        let objects = match api.list(&ListParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {
                bail!("statestore is not installed in this cluster")
            }
            result => result.with_context(|| format!("cannot list {}", K::plural(&())))?.items,
        };
        let mut printed_warnings = self.printed_warnings.lock();
        for error in objects.iter().filter_map(|object| object.0.as_ref().err()) {
            if printed_warnings.insert(error.to_string()) {
                eprintln!("warning: {}", strip_control_characters(&error.to_string()));
            }
        }
        Ok(objects.into_iter().filter_map(Decoded::into_valid).collect())
    }

    /// Returns the profile `name`, or else the one whose status lists `job`. If no profile lists `job`, which may
    /// have been deleted, returns the namespace's only profile.
    pub async fn find_profile(&self, job: &str, name: Option<&str>) -> Result<StateStoreProfile> {
        let mut profiles: Vec<StateStoreProfile> = self.list_objects(false).await?;
        let names: Vec<_> = profiles.iter().map(ResourceExt::name_any).collect();
        if let Some(name) = name {
            profiles.retain(|profile| profile.name_any() == name);
        } else if profiles.iter().any(|profile| profile.find_job(job).is_some()) {
            profiles.retain(|profile| profile.find_job(job).is_some());
        }
        match <[_; 1]>::try_from(profiles) {
            Ok([profile]) => Ok(profile),
            Err(_) if names.is_empty() => bail!("namespace {} has no StateStoreProfile", self.namespace()),
            Err(_) => bail!("specify --profile as one of: {}", names.join(", ")),
        }
    }
}

pub enum PollResult<T> {
    Waiting(String),
    Done(T),
}

/// Calls `poll` until it returns `Done`, and prints each new progress message to standard error.
pub async fn poll_until_done<T>(mut poll: impl AsyncFnMut() -> Result<PollResult<T>>) -> Result<T> {
    let style = ProgressStyle::with_template("{spinner} {elapsed:>4} {wide_msg}")?;
    let spinner = ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
    loop {
        match poll().await? {
            PollResult::Done(value) => return Ok(value),
            PollResult::Waiting(progress) => {
                let progress = strip_control_characters(&progress);
                if spinner.is_hidden() && spinner.message() != progress {
                    eprintln!("{progress}");
                }
                spinner.set_message(progress);
            }
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

pub fn describe_progress(condition: Option<&Condition>) -> String {
    condition.map_or("waiting for the operator".to_owned(), |condition| condition.message.clone())
}

/// Reduces an error response to the API server's message.
pub fn convert_api_error(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow::anyhow!(status.message),
        other => other.into(),
    }
}

//! Validates a mount request. The pod's author writes its attributes, and the kubelet adds the pod's identity.

use std::{collections::HashMap, path::Path};

use crate::{api::names::*, engine};

// The kubelet overwrites any value that the pod's author gave these attributes.
const KUBELET_PREFIX: &str = "csi.storage.k8s.io/";
const POD_NAME: &str = "csi.storage.k8s.io/pod.name";
const POD_NAMESPACE: &str = "csi.storage.k8s.io/pod.namespace";
const POD_UID: &str = "csi.storage.k8s.io/pod.uid";

/// A single path component, which cannot escape the directory that it is joined to.
#[derive(Clone, Debug, PartialEq)]
pub struct PathComponent(String);

impl PathComponent {
    /// `field` names the source of `text` in the error message.
    pub fn new(field: &str, text: &str) -> Result<Self, String> {
        let is_valid = text.len() <= 63
            && text.starts_with(|character: char| character.is_ascii_alphanumeric())
            && text.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character));
        is_valid.then(|| Self(text.to_owned())).ok_or_else(|| {
            format!(
                "{field} must be 1 to 63 letters, digits, '-', '_' or '.', and start with a letter or digit"
            )
        })
    }
}

impl AsRef<Path> for PathComponent {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

/// Identifies a job's directory on the node.
#[derive(Debug, PartialEq)]
pub struct JobKey {
    pub namespace: PathComponent,
    pub profile: PathComponent,
    pub job: PathComponent,
}

impl JobKey {
    pub fn new(namespace: &str, profile: &str, job: &str) -> Result<Self, String> {
        Ok(Self {
            namespace: PathComponent::new(POD_NAMESPACE, namespace)?,
            profile: PathComponent::new(PROFILE_ATTRIBUTE, profile)?,
            job: PathComponent::new(JOB_ATTRIBUTE, job)?,
        })
    }
}

#[derive(Debug, PartialEq)]
pub enum MountRequest {
    State { job_key: JobKey, pod_uid: PathComponent, needs_local_disk: bool },
    Runtime,
}

impl MountRequest {
    pub fn new(attributes: &HashMap<String, String>, target: &Path, kubelet: &Path) -> Result<Self, String> {
        let known_keys = [CONTENTS_ATTRIBUTE, PROFILE_ATTRIBUTE, JOB_ATTRIBUTE, LOCAL_DISK_ATTRIBUTE];
        if attributes
            .keys()
            .any(|key| !key.starts_with(KUBELET_PREFIX) && !known_keys.contains(&key.as_str()))
        {
            return Err(format!("volumeAttributes may contain only {}", known_keys.join(", ")));
        }
        let get_attribute = |key: &str| attributes.get(key).map(String::as_str);
        let get_or_empty = |key: &str| get_attribute(key).unwrap_or_default();
        let pod_uid = PathComponent::new(POD_UID, get_or_empty(POD_UID))?;
        if pod_uid != parse_pod_uid(target, kubelet)? {
            return Err("the target path belongs to another pod".to_owned());
        }
        match get_attribute(CONTENTS_ATTRIBUTE) {
            Some(RUNTIME_CONTENTS) => Ok(Self::Runtime),
            Some(STATE_CONTENTS) => {
                let job =
                    get_attribute(JOB_ATTRIBUTE).or(get_attribute(POD_NAME).and_then(engine::parse_job_name));
                let (namespace, profile) = (get_or_empty(POD_NAMESPACE), get_or_empty(PROFILE_ATTRIBUTE));
                Ok(Self::State {
                    job_key: JobKey::new(namespace, profile, job.unwrap_or_default())?,
                    pod_uid,
                    needs_local_disk: get_attribute(LOCAL_DISK_ATTRIBUTE) == Some(LOCAL_DISK_REQUIRED),
                })
            }
            _ => Err(format!("{CONTENTS_ATTRIBUTE} must be {STATE_CONTENTS} or {RUNTIME_CONTENTS}")),
        }
    }
}

/// Returns the uid in a `target` of the form `<kubelet>/pods/<uid>/volumes/kubernetes.io~csi/<volume>/mount`.
pub fn parse_pod_uid(target: &Path, kubelet: &Path) -> Result<PathComponent, String> {
    let relative_path = target.strip_prefix(kubelet).ok().and_then(Path::to_str).unwrap_or_default();
    match relative_path.split('/').collect::<Vec<_>>()[..] {
        ["pods", uid, "volumes", "kubernetes.io~csi", volume, "mount"] if volume != ".." => {
            PathComponent::new(POD_UID, uid)
        }
        _ => Err(format!(
            "{} is not a pod's volume below {}; check the chart's agent.kubeletPath",
            target.display(),
            kubelet.display()
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TARGET: &str = "/kubelet/pods/uid-1/volumes/kubernetes.io~csi/statestore/mount";

    fn parse_request(overrides: &[(&str, &str)], target: &str) -> Result<MountRequest, String> {
        let identity = [(POD_NAME, "web-taskmanager-1-2"), (POD_NAMESPACE, "shop"), (POD_UID, "uid-1")];
        let defaults = [(CONTENTS_ATTRIBUTE, STATE_CONTENTS), (PROFILE_ATTRIBUTE, "orders")];
        let pairs = identity.iter().chain(&defaults).chain(overrides);
        let attributes = pairs.map(|(key, value)| (key.to_string(), value.to_string())).collect();
        MountRequest::new(&attributes, target.as_ref(), "/kubelet".as_ref())
    }

    #[test]
    fn job_is_parsed_from_the_pod_name_without_a_job_attribute() {
        let Ok(MountRequest::State { job_key, .. }) = parse_request(&[], TARGET) else { panic!() };
        assert_eq!((job_key.namespace.0.as_str(), job_key.job.0.as_str()), ("shop", "web"));
    }

    #[test]
    fn attributes_cannot_escape_the_namespace_directory() {
        for value in ["..", "../other", "/etc", "a/b", "", ".hidden"] {
            for attribute in [JOB_ATTRIBUTE, PROFILE_ATTRIBUTE] {
                assert!(
                    parse_request(&[(attribute, value)], TARGET).unwrap_err().starts_with(attribute),
                    "{value}"
                );
            }
        }
        assert!(parse_request(&[("namespace", "other")], TARGET).unwrap_err().contains("may contain only"));
    }

    #[test]
    fn target_must_be_a_volume_of_the_requesting_pod() {
        assert!(parse_request(&[], &TARGET.replace("uid-1", "uid-2")).unwrap_err().contains("another pod"));
        assert!(parse_request(&[], "/etc").unwrap_err().contains("agent.kubeletPath"));
        assert!(parse_request(&[], &TARGET.replace("statestore", "..")).is_err());
    }
}

//! Builds and inspects the follower Job, which fills one node's cache with the streaming job's credentials.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Container, Pod},
};
use kube::{Resource, ResourceExt};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::store_pod::{self, StorePod};
use crate::{
    api::{MAX_BANDWIDTH, MAX_DISK_SIZE, StateStoreProfile, names::*},
    jobs::JobSettings,
    mutation::{build_state_volume, selinux},
    protocol::{Assignment, DiskReport, FollowerArguments, decode_message, encode_message},
};

const NODE_ANNOTATION: &str = "statestore.dev/node";
/// The Job's `FollowerArguments`, as versioned JSON.
const ARGUMENTS_ANNOTATION: &str = "statestore.dev/follower-arguments";
/// The user `nobody`. An engine's image may have no user, or one without a numeric id.
const FALLBACK_USER_ID: i64 = 65534;
/// The follower then exits. Its restart reads the Secret again, whose keys may have been rotated.
const UNREADABLE_TIMEOUT_SECONDS: u32 = 300;

pub struct FollowerJobBuilder<'a> {
    pub profile: &'a StateStoreProfile,
    pub job: &'a str,
    pub node: &'a str,
    pub has_local_disk: bool,
    pub checkpoint_directories: &'a [String],
    /// The savepoints in which the checkpoints in `checkpoint_directories` may have SSTs.
    pub claimed_savepoints: &'a [String],
    /// The directories of a requested restore.
    pub restore_directories: &'a [String],
    /// The directories of the partitions to keep. `None` keeps all of the state.
    pub assignment: &'a Option<BTreeSet<String>>,
    /// Whether new workers should prefer `node`.
    pub is_affinity_target: bool,
    /// A worker whose identity, tolerations and image the follower copies.
    pub worker: Option<&'a Pod>,
    /// Selects the second of two names, so that a Job can be created while an identical one that failed exists.
    pub has_alternate_name: bool,
}

pub fn get_node_name(follower: &Job) -> Option<&str> {
    follower.annotations().get(NODE_ANNOTATION).map(String::as_str)
}

fn read_arguments<A: DeserializeOwned>(follower: &Job) -> Option<FollowerArguments<A>> {
    decode_message(follower.annotations().get(ARGUMENTS_ANNOTATION)?.as_bytes()).ok()
}

/// False for a Job from a release without the annotation, or with another protocol version. The planner replaces
/// such a Job.
pub fn has_readable_arguments(follower: &Job) -> bool {
    read_arguments::<IgnoredAny>(follower).is_some()
}

/// Whether `follower` may cache any of the running job's partitions, because its arguments are unreadable, or are
/// from a release whose followers kept all of the state.
pub fn has_unknown_partitions(follower: &Job) -> bool {
    read_arguments::<IgnoredAny>(follower)
        .is_none_or(|arguments| arguments.is_standby() && arguments.assignment.is_none())
}

/// Whether `follower` caches exactly `directories` for a requested restore.
pub fn has_restore_directories(follower: &Job, directories: &[String]) -> bool {
    read_arguments::<IgnoredAny>(follower)
        .is_some_and(|arguments| arguments.restore_directories == directories)
}

/// Returns the directories of the partitions that `follower` keeps. `None` if it keeps all of the state, or if
/// its arguments are unreadable.
pub fn get_assignment(follower: &Job) -> Option<BTreeSet<String>> {
    Some(read_arguments::<Assignment>(follower)?.assignment?.0)
}

/// Whether two Jobs have the same arguments. For Jobs of the same name, only the assignment can differ.
pub fn has_same_arguments(follower: &Job, other: &Job) -> bool {
    follower.annotations().get(ARGUMENTS_ANNOTATION) == other.annotations().get(ARGUMENTS_ANNOTATION)
}

pub fn is_affinity_target(follower: &Job) -> bool {
    let labels = follower.spec.as_ref().and_then(|spec| spec.template.metadata.as_ref()?.labels.as_ref());
    labels.and_then(|labels| labels.get(STANDBY_FOR_LABEL)).is_some_and(|profile| !profile.is_empty())
}

pub fn is_finished(follower: &Job) -> bool {
    let mut conditions = follower.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| {
        matches!(condition.type_.as_str(), "Complete" | "Failed") && condition.status == "True"
    })
}

impl FollowerJobBuilder<'_> {
    /// A Job's template is immutable, so the name includes a hash of the content, and any change creates a new Job.
    /// The hash excludes the assignment, which changes in place.
    pub fn build(&self, settings: &JobSettings) -> serde_json::Result<Job> {
        let labels = json!({
            STANDBY_FOR_LABEL: self.profile.name_any(),
            JOB_LABEL: self.job,
            "app.kubernetes.io/managed-by": "statestore",
        });
        let arguments = self.build_arguments();
        let mut template = self.build_template(&arguments, &labels, settings);
        template["metadata"]["labels"][NODE_ID_LABEL] = compute_short_hash(self.node).into();
        if self.is_affinity_target {
            // An autoscaler would remove a standby node as empty. The operator moves the follower off a draining node.
            template["metadata"]["annotations"] = json!({"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"});
        } else {
            template["metadata"]["labels"][STANDBY_FOR_LABEL] = "".into();
        }
        let annotation = encode_message(&arguments)?;
        let suffix = if self.has_alternate_name { " alternate" } else { "" };
        let identity = format!("{:?} {template}{suffix}", self.profile.uid());
        serde_json::from_value(json!({
            "metadata": {
                "name": build_child_name(self.job, "standby", &identity),
                "labels": labels,
                "annotations": {NODE_ANNOTATION: self.node, ARGUMENTS_ANNOTATION: annotation},
                "ownerReferences": self.profile.owner_ref(&()).as_slice(),
            },
            "spec": {"template": template},
        }))
    }

    fn build_template(&self, arguments: &FollowerArguments, labels: &Value, settings: &JobSettings) -> Value {
        let store_pod = StorePod::new_reader(self.profile, self.worker);
        // The kubelet would replace `$(NAME)` in a directory's name with one of the Secret's values.
        let args = arguments.to_command_line().iter().map(|arg| escape_variable_references(arg)).collect();
        let mut template = store_pod.build_template("prefetch", args, labels, settings);
        let (pod, volume) = (&mut template["spec"], build_state_volume(self.profile, Some(self.job)));
        let push = |list: &mut Value, item| {
            list.as_array_mut().into_iter().for_each(|items| items.push(Value::clone(&item)))
        };
        let node_selector_term =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [self.node]}]});
        pod["restartPolicy"] = "OnFailure".into();
        pod["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [node_selector_term]}}});
        push(
            &mut pod["containers"][0]["volumeMounts"],
            json!({"name": volume["name"], "mountPath": STATE_MOUNT}),
        );
        push(&mut pod["volumes"], volume);
        self.set_selinux_level(pod, store_pod.engine_container, settings);
        // Keeps the engine's image on the node and in its page cache. This is the second container, so
        // its image pull does not delay the downloads, and its failure does not affect them.
        if let Some(engine) = store_pod.engine_container.filter(|_| self.is_affinity_target) {
            let files = self.profile.spec.engine.implementation().capabilities().startup_file_patterns;
            let script = format!(
                "trap exit TERM; while :; do cat {files} $JAVA_HOME/lib/modules >/dev/null 2>&1; sleep 300 & wait; done"
            );
            let ([user, _], mut security_context) =
                (store_pod.get_user_and_group(), store_pod::build_restricted_security_context());
            security_context["runAsUser"] = user.unwrap_or(FALLBACK_USER_ID).into();
            let container = json!({
                "name": "engine",
                "image": engine.image,
                "imagePullPolicy": engine.image_pull_policy,
                "command": ["sh", "-c", script],
                "resources": store_pod.build_resources(1, "16Mi"),
                "securityContext": security_context,
            });
            push(&mut pod["containers"], container);
        }
        template
    }

    /// Gives the follower's `pod` spec the workers' SELinux level. With another level, starting the follower would
    /// relabel the volume, and the workers would lose access to it.
    fn set_selinux_level(&self, pod: &mut Value, engine: Option<&Container>, settings: &JobSettings) {
        let worker = self.worker.and_then(|worker| worker.spec.as_ref());
        if let Some((worker, engine)) = worker.zip(engine)
            && let Some(level) = selinux::get_level(worker, engine)
        {
            let policy = worker.security_context.as_ref().map(|context| &context.se_linux_change_policy);
            pod["securityContext"]["seLinuxOptions"]["level"] = level.into();
            pod["securityContext"]["seLinuxChangePolicy"] = json!(policy);
        } else if !settings.cluster_assigns_selinux_level {
            selinux::set_default_level(pod, 0, &selinux::derive_level(self.profile));
        }
    }

    fn build_arguments(&self) -> FollowerArguments {
        let spec = &self.profile.spec;
        FollowerArguments {
            checkpoint_directories: self.checkpoint_directories.to_vec(),
            claimed_savepoints: self.claimed_savepoints.to_vec(),
            restore_directories: self.restore_directories.to_vec(),
            assignment: self.assignment.clone().map(Assignment),
            bandwidth: spec.recovery.bandwidth.map(|size| size.min(MAX_BANDWIDTH)),
            max_size: spec.recovery.cache_size.map(|size| size.min(MAX_DISK_SIZE)),
            headroom_percent: DiskReport::get_headroom_percent(self.has_local_disk),
            unreadable_timeout_seconds: UNREADABLE_TIMEOUT_SECONDS,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fixtures,
        mutation::{Platform, mutate_pod_unconstrained},
    };

    fn create_builder(profile: &StateStoreProfile) -> FollowerJobBuilder<'_> {
        FollowerJobBuilder {
            profile,
            job: "web",
            node: "n1",
            has_local_disk: true,
            checkpoint_directories: &[],
            restore_directories: &[],
            claimed_savepoints: &[],
            assignment: &None,
            is_affinity_target: true,
            worker: None,
            has_alternate_name: false,
        }
    }

    fn get_follower_level(worker: Option<&Pod>, settings: &JobSettings) -> Value {
        let profile = fixtures::build_profile(json!({}));
        let follower = FollowerJobBuilder { worker, ..create_builder(&profile) };
        json!(follower.build(settings).unwrap())["spec"]["template"]["spec"]["securityContext"]["seLinuxOptions"]["level"].take()
    }

    #[test]
    fn arguments_are_escaped_on_the_command_line_and_read_from_the_annotation() {
        let profile = fixtures::build_profile(json!({}));
        let (assignment, restore_directories) =
            (Some(["s3://b/$(KEY)/0".to_owned()].into()), ["s3://b/$$".to_owned()]);
        let builder = FollowerJobBuilder {
            assignment: &assignment,
            restore_directories: &restore_directories,
            ..create_builder(&profile)
        };
        let mut follower = builder.build(&JobSettings::default()).unwrap();
        let args = json!(follower.spec.take())["template"]["spec"]["containers"][0]["args"].take();
        assert!(
            args.as_array().unwrap().ends_with(&[json!("--await-assignment"), json!("--also=s3://b/$$$$")]),
            "{args}"
        );
        assert_eq!(get_assignment(&follower), assignment);
        assert!(
            has_restore_directories(&follower, &restore_directories) && !has_unknown_partitions(&follower)
        );
    }

    #[test]
    fn assignment_changes_only_the_annotation() {
        let profile = fixtures::build_profile(json!({}));
        let [first, second] = ["s3://b/1f/slots/0", "s3://b/1f/slots/1"].map(|directory| {
            let assignment = &Some([directory.to_owned()].into());
            FollowerJobBuilder { assignment, ..create_builder(&profile) }
                .build(&JobSettings::default())
                .unwrap()
        });
        assert_eq!((first.name_any(), &first.spec), (second.name_any(), &second.spec));
        assert!(!has_same_arguments(&first, &second));
    }

    #[test]
    fn cache_is_limited_by_cache_size_and_not_by_volume_size() {
        let get_max_size = |spec: Value| {
            let profile = fixtures::build_profile(json!({"spec": spec}));
            create_builder(&profile).build_arguments().max_size.map(|size| size.0)
        };
        assert_eq!(get_max_size(json!({"volume": {"size": "1Gi"}})), None);
        assert_eq!(get_max_size(json!({"recovery": {"cacheSize": "2Gi"}})), Some(2 << 30));
    }

    #[test]
    fn follower_has_the_selinux_level_that_admission_gives_workers() {
        let (original, settings) = (fixtures::build_worker("a", "n1"), JobSettings::default());
        let mutated = mutate_pod_unconstrained(
            &fixtures::build_profile(json!({})),
            &json!(*original),
            None,
            &Platform::default(),
        )
        .unwrap()
        .pod;
        let expected_level = mutated["spec"]["securityContext"]["seLinuxOptions"]["level"].as_str().unwrap();
        for worker in [None, Some(&*original), Some(&serde_json::from_value(mutated.clone()).unwrap())] {
            assert_eq!(get_follower_level(worker, &settings), expected_level);
        }
    }

    #[test]
    fn follower_copies_a_user_defined_selinux_level_and_derives_none_on_openshift() {
        let context = json!({"securityContext": {"seLinuxOptions": {"level": "s0:c5,c26"}}});
        let worker = fixtures::build_worker_with("a", "n1", json!({"spec": context}));
        assert_eq!(get_follower_level(Some(&worker), &JobSettings::default()), "s0:c5,c26");
        let settings = JobSettings { cluster_assigns_selinux_level: true, ..JobSettings::default() };
        assert_eq!(get_follower_level(None, &settings), Value::Null);
    }
}

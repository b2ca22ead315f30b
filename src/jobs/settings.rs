//! The installation-wide inputs of every Job's pod spec.

#[derive(Clone, Debug, Default)]
pub struct JobSettings {
    /// The statestore image.
    pub image: String,
    pub image_pull_policy: String,
    /// Whether admission sets the SELinux level of every pod, as on OpenShift.
    pub cluster_assigns_selinux_level: bool,
    /// `None` if placeholders are disabled.
    pub placeholder_priority_class: Option<String>,
}

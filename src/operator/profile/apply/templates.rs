//! Writes a profile's ConfigMap of pod templates.

use anyhow::Result;
use k8s_openapi::{ByteString, api::core::v1::ConfigMap};
use kube::{
    Resource, ResourceExt,
    api::{ObjectMeta, PartialObjectMeta, Patch, PatchParams},
};

use crate::{
    api::{StateStoreProfile, decode::Decoded, names::HOOK_JAR},
    kubernetes::FIELD_MANAGER,
    mutation::{HOOK_OPTION_KEY, format_coordinator_hook_option, templates},
    operator::{
        Context,
        cache::published_templates::{PublishedVersion, TEMPLATE_CHECK_INTERVAL},
    },
};

/// Writes the ConfigMap if the profile's generation has changed, or if a periodic check finds the ConfigMap
/// modified or deleted.
pub async fn publish_templates(profile: &StateStoreProfile, context: &Context) -> Result<()> {
    let generation = profile.metadata.generation;
    let published =
        context.templates.get(&profile.uid()).filter(|entry| entry.value.generation == generation);
    if published.as_ref().is_some_and(|entry| entry.age() < TEMPLATE_CHECK_INTERVAL) {
        return Ok(());
    }
    let (name, config_maps) =
        (profile.get_templates_name(), context.get_api::<Decoded<PartialObjectMeta<ConfigMap>>>(profile));
    let mut config_map_version = None;
    if let Some(published) = published {
        let stored_version =
            config_maps.get_opt(&name).await?.and_then(|config_map| config_map.resource_version());
        config_map_version =
            stored_version.filter(|version| published.value.config_map_version.as_ref() == Some(version));
    }
    if config_map_version.is_none() {
        let owner_references = profile.owner_ref(&()).map(|owner| vec![owner]);
        let mut data = templates::render_template_files(profile, &context.options.platform)?;
        data.insert(HOOK_OPTION_KEY.to_owned(), format_coordinator_hook_option());
        let config_map = ConfigMap {
            metadata: ObjectMeta { name: Some(name.clone()), owner_references, ..ObjectMeta::default() },
            data: Some(data),
            binary_data: Some([(HOOK_JAR.to_owned(), ByteString(context.hook_jar.clone()))].into()),
            ..ConfigMap::default()
        };
        let (parameters, patch) = (PatchParams::apply(FIELD_MANAGER).force(), Patch::Apply(config_map));
        config_map_version = config_maps.patch(&name, &parameters, &patch).await?.resource_version();
    }
    context.templates.insert(profile.uid(), PublishedVersion { generation, config_map_version });
    Ok(())
}

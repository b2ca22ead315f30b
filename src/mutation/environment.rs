//! Merges the environment variables for the hook, jemalloc and engine settings with the user-defined ones.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::{edit, volumes::RUNTIME_VOLUME};
use crate::{
    api::{ProfileSpec, StateStoreProfile, names::*, parse_quantity},
    engine::EngineMutation,
};

const JAVA_TOOL_OPTIONS: &str = "JAVA_TOOL_OPTIONS";
pub const HOOK_OPTION_KEY: &str = "coordinator-jvm-option";
const HOOK_OPTION_VARIABLE: &str = "STATESTORE_HOOK_OPTION";
const POD_UID_VARIABLE: &str = "STATESTORE_POD_UID";
const LD_PRELOAD: &str = "LD_PRELOAD";
const MALLOC_CONF: &str = "MALLOC_CONF";

/// Returns the pod's working directory, for use in arguments and variables. The kubelet expands the uid.
pub fn format_working_directory() -> String {
    format!("{STATE_MOUNT}/{PODS_DIRECTORY}/$({POD_UID_VARIABLE})")
}

pub fn configure_worker(container: &mut Value, spec: &ProfileSpec, mutation: &EngineMutation) {
    let mut env = Environment(edit::ensure_array(&mut container["env"]));
    let hook_arguments =
        format!("{STATE_MOUNT}/{CACHE_DIRECTORY},{}/{HOOK_STATUS_FILE}", format_working_directory());
    env.define_pod_uid();
    if mutation.needs_hook {
        env.load_hook(
            spec.engine.implementation().capabilities().worker_options_variable,
            &format_hook_option(&hook_arguments),
        );
    }
    for (name, value) in &mutation.variables {
        env.update_variable(name, |_| value.clone());
    }
}

pub fn preload_jemalloc(container: &mut Value, spec: &ProfileSpec, loses_ld_preload: bool) {
    let (capabilities, settings) =
        (spec.engine.implementation().capabilities(), format_jemalloc_settings(&container["resources"]));
    let mut env = Environment(edit::ensure_array(&mut container["env"]));
    let library = format!("{RUNTIME_MOUNT}/{JEMALLOC_LIBRARY}");
    let has_user_allocator = env.value_contains(LD_PRELOAD, "malloc")
        || capabilities.disable_jemalloc_variable.is_some_and(|name| env.value_contains(name, "true"));
    if !spec.memory.jemalloc.unwrap_or(!has_user_allocator) || env.value_contains(LD_PRELOAD, &library) {
        return;
    }
    // Prepended, because the first library that defines malloc takes precedence.
    env.update_variable(LD_PRELOAD, |current| {
        format!("{library}:{current}").trim_end_matches(':').to_owned()
    });
    // In MALLOC_CONF the last value takes precedence, so user-defined settings override these.
    env.update_variable(MALLOC_CONF, |current| {
        format!("{settings},{current}").trim_end_matches(',').to_owned()
    });
    if let Some(name) = capabilities.disable_jemalloc_variable {
        env.update_variable(name, |_| "true".to_owned());
    }
    let (mounts, path) = (edit::ensure_array(&mut container["volumeMounts"]), format!("/etc/{PRELOAD_FILE}"));
    if loses_ld_preload && mounts.iter().all(|mount| mount["mountPath"] != path) {
        mounts.push(
            json!({"name": RUNTIME_VOLUME, "mountPath": path, "subPath": PRELOAD_FILE, "readOnly": true}),
        );
    }
}

/// By default, jemalloc creates four arenas per CPU of the node, and each retains freed pages. Without the
/// background thread, an idle arena never releases them.
fn format_jemalloc_settings(resources: &Value) -> String {
    let get_cpu_count = |kind: &str| match &resources[kind]["cpu"] {
        Value::String(text) => parse_quantity(text),
        number => number.as_f64(),
    };
    let arenas =
        (2.0 * get_cpu_count("limits").or(get_cpu_count("requests")).unwrap_or(2.0)).ceil().clamp(2.0, 64.0);
    format!("narenas:{arenas},background_thread:true,dirty_decay_ms:1000")
}

pub fn is_jemalloc_preloaded(pod: &Pod) -> bool {
    let mut env = pod
        .spec
        .iter()
        .flat_map(|spec| &spec.containers)
        .flat_map(|container| container.env.iter().flatten());
    env.any(|variable| {
        variable.name == LD_PRELOAD
            && variable.value.as_ref().is_some_and(|value| value.starts_with(RUNTIME_MOUNT))
    })
}

/// Appends `option` to `_JAVA_OPTIONS`, which takes precedence over the JVM's command line.
pub fn override_jvm_option(container: &mut Value, option: &str) {
    Environment(edit::ensure_array(&mut container["env"]))
        .update_variable("_JAVA_OPTIONS", |current| format!("{current} {option}").trim_start().to_owned());
}

/// Returns the value of `HOOK_OPTION_KEY` in the profile's ConfigMap.
pub fn format_coordinator_hook_option() -> String {
    format_hook_option("coordinator")
}

fn format_hook_option(arguments: &str) -> String {
    format!("-javaagent:{RUNTIME_MOUNT}/{HOOK_JAR}={arguments}")
}

pub fn configure_coordinator(container: &mut Value, profile: &StateStoreProfile, mutation: &EngineMutation) {
    let options = profile.spec.engine.implementation().capabilities().coordinator_options_variable;
    if mutation.needs_hook {
        let mut env = Environment(edit::ensure_array(&mut container["env"]));
        let option = match mutation.is_hook_optional {
            true => env.define_hook_option(&profile.get_templates_name()),
            false => format_coordinator_hook_option(),
        };
        env.load_hook(options, &option);
    }
    for (name, value) in &mutation.variables {
        set_variable(container, name, value);
    }
    // Prepended, so that options from a ConfigMap or a Secret, whose values are unknown here, take precedence.
    for (key, value) in mutation.properties.iter().rev() {
        let mut env = Environment(edit::ensure_array(&mut container["env"]));
        if !env.has_option(options, &format!("-D{key}=")) {
            env.update_variable(env.select_options_variable(options), |current| {
                format!("-D{key}={value} {current}").trim_end().to_owned()
            });
        }
    }
}

pub fn set_variable(container: &mut Value, name: &str, value: &str) {
    Environment(edit::ensure_array(&mut container["env"])).update_variable(name, |_| value.to_owned());
}

struct Environment<'a>(&'a mut Vec<Value>);

impl Environment<'_> {
    fn define_pod_uid(&mut self) {
        if !self.is_set(POD_UID_VARIABLE) {
            // Inserted first, because a variable can refer only to earlier variables.
            let uid =
                json!({"name": POD_UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}});
            self.0.insert(0, uid);
        }
    }

    /// Returns a reference that expands to the hook's option, or to nothing while `config_map` is absent. A JVM
    /// does not start with an option that names a missing jar.
    fn define_hook_option(&mut self, config_map: &str) -> String {
        if !self.is_set(HOOK_OPTION_VARIABLE) {
            // The kubelet skips the second entry without the ConfigMap, and leaves an undefined reference as text.
            let source = json!({"name": config_map, "key": HOOK_OPTION_KEY, "optional": true});
            let entries = [
                json!({"name": HOOK_OPTION_VARIABLE}),
                json!({"name": HOOK_OPTION_VARIABLE, "valueFrom": {"configMapKeyRef": source}}),
            ];
            self.0.splice(0..0, entries);
        }
        format!("$({HOOK_OPTION_VARIABLE})")
    }

    fn load_hook(&mut self, engine_variable: &'static str, option: &str) {
        self.define_pod_uid();
        let jar = format!("{RUNTIME_MOUNT}/{HOOK_JAR}");
        if !self.has_option(engine_variable, &jar) && !self.has_option(engine_variable, option) {
            let name = self.select_options_variable(engine_variable);
            self.update_variable(name, |current| format!("{current} {option}").trim_start().to_owned());
        }
    }

    /// Returns `JAVA_TOOL_OPTIONS` only if the container sets it. A new entry would override a value from the
    /// image or from `envFrom`, which the pod does not show.
    fn select_options_variable(&self, engine_variable: &'static str) -> &'static str {
        if self.is_set(JAVA_TOOL_OPTIONS) { JAVA_TOOL_OPTIONS } else { engine_variable }
    }

    fn has_option(&self, engine_variable: &str, text: &str) -> bool {
        self.value_contains(JAVA_TOOL_OPTIONS, text) || self.value_contains(engine_variable, text)
    }

    fn is_set(&self, name: &str) -> bool {
        self.0.iter().any(|entry| entry["name"] == name)
    }

    /// If `name` has duplicate entries, the last one takes effect.
    fn value_contains(&self, name: &str, text: &str) -> bool {
        let entry = self.0.iter().rfind(|entry| entry["name"] == name);
        entry.and_then(|entry| entry["value"].as_str()).is_some_and(|value| value.contains(text))
    }

    /// Sets `name` to the result of `merge`, which receives the current value or an empty string.
    fn update_variable(&mut self, name: &str, merge: impl Fn(&str) -> String) {
        match self.0.iter_mut().rfind(|entry| entry["name"] == name) {
            None => self.0.push(json!({"name": name, "value": merge("")})),
            Some(entry) if entry["valueFrom"].is_null() => {
                entry["value"] = merge(entry["value"].as_str().unwrap_or_default()).into();
            }
            // The value is in a ConfigMap or a Secret. A second entry can refer to the first.
            Some(_) => self.0.push(json!({"name": name, "value": merge(&format!("$({name})"))})),
        }
    }
}

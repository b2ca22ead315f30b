//! The job's Flink configuration, as far as it is readable at admission.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Container;
use serde_json::Value;

use super::command::StartCommand;
use crate::{
    api::yaml,
    engine::{ConfigFiles, Setting},
};

/// Never a default: incremental checkpoints reference old files, which a bucket's expiry rule would delete.
pub const INCREMENTAL_KEYS: &[&str] = &["execution.checkpointing.incremental", "state.backend.incremental"];
pub const BACKEND_KEYS: &[&str] = &["state.backend.type", "state.backend"];
pub const CHECKPOINT_DIRECTORY_KEYS: &[&str] = &["execution.checkpointing.dir", "state.checkpoints.dir"];
/// Flattening repeats a key's prefix for each of its children, so longer keys are ignored. Flink has none.
const MAX_KEY_BYTES: usize = 256;

#[derive(Default)]
pub struct JobConfig(BTreeMap<String, String>);

impl JobConfig {
    /// Reads the configuration file, then `FLINK_PROPERTIES`, then the command line. Each overrides those
    /// before it.
    pub fn read(files: Option<&ConfigFiles>, container: &Container, command: Option<&StartCommand>) -> Self {
        let mut config = Self::default();
        let get_file = |name: &str| files.and_then(|files| files.get(name));
        // Flink 1.20 prefers the legacy file, and 2.x is never given one.
        if let Some(text) = get_file("flink-conf.yaml") {
            config.add_lines(text);
        } else if let Some(Ok(documents)) = get_file("config.yaml").map(|text| yaml::parse_documents(text)) {
            documents.iter().for_each(|document| config.add_tree("", document));
        }
        for variable in container.env.iter().flatten().filter(|variable| variable.name == "FLINK_PROPERTIES")
        {
            config.add_lines(variable.value.as_deref().unwrap_or_default());
        }
        config.0.extend(command.map(StartCommand::parse_settings).unwrap_or_default());
        config
    }

    /// Returns the value of the first of `names` that is set. The names are aliases of one setting.
    pub fn get(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.0.get(*name)).map(String::as_str)
    }

    pub fn has_key_with_prefix(&self, prefix: &str) -> bool {
        self.0.keys().any(|key| key.starts_with(prefix))
    }

    fn add_lines(&mut self, text: &str) {
        let settings = text.lines().filter_map(|line| line.split('#').next()?.split_once(':'));
        self.0.extend(settings.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())));
    }

    fn add_tree(&mut self, key: &str, value: &Value) {
        match value {
            _ if key.len() > MAX_KEY_BYTES => {}
            Value::Object(children) => children.iter().for_each(|(name, child)| {
                self.add_tree(format!("{key}.{name}").trim_start_matches('.'), child);
            }),
            Value::Null => {}
            Value::String(text) => drop(self.0.insert(key.to_owned(), text.clone())),
            other => drop(self.0.insert(key.to_owned(), other.to_string())),
        }
    }
}

pub fn build_setting(key: &str, value: impl Into<String>) -> Setting {
    (key.to_owned(), value.into())
}

/// Parses a map setting, written as `a:b,c:d` or as `{a: b, c: d}`.
pub fn parse_map_entries(text: &str) -> impl Iterator<Item = (&str, &str)> {
    fn trim_delimiters(part: &str) -> &str {
        part.trim_matches([' ', '{', '}', '\'', '"'])
    }
    text.split(',')
        .filter_map(|entry| entry.split_once(':'))
        .map(|(key, value)| (trim_delimiters(key), trim_delimiters(value)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_key_prefix_is_not_repeated_for_each_child() {
        let text = format!("a: {{b: 1}}\n{}: {{c: 1, d: 2}}", "k".repeat(1000));
        let files = [("config.yaml".to_owned(), text)].into();
        let config = JobConfig::read(Some(&files), &Container::default(), None);
        assert_eq!(config.0.keys().collect::<Vec<_>>(), ["a.b"]);
    }
}

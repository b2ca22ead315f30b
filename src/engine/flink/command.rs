//! Parses the two forms of a container's Flink start command, and adds `-D` settings to them.

use k8s_openapi::api::core::v1::Container;

use crate::engine::Role;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    /// `bash -c "kubernetes-taskmanager.sh ..."`, as Flink's own Kubernetes integration writes it.
    Native,
    /// Separate arguments. New settings are inserted at `insert_index`.
    Standalone { insert_index: usize },
}

pub struct StartCommand<'a> {
    pub role: Role,
    style: Style,
    args: &'a [String],
}

fn get_program_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl<'a> StartCommand<'a> {
    pub fn from_container(container: &'a Container) -> Option<Self> {
        let args = container.args.as_deref()?;
        let native_role = match get_program_name(args.last()?.split_whitespace().next().unwrap_or_default()) {
            "kubernetes-taskmanager.sh" => Some(Role::Worker),
            "kubernetes-jobmanager.sh" => Some(Role::Coordinator),
            _ => None,
        };
        if let Some(role) = native_role {
            return Some(Self { role, style: Style::Native, args });
        }
        let service = match args[0].as_str() {
            "start-foreground" => {
                get_program_name(container.command.as_ref()?.last()?).strip_suffix(".sh")?
            }
            service => service,
        };
        let (role, insert_index) = match service {
            "taskmanager" => (Role::Worker, args.len()),
            "jobmanager" => (Role::Coordinator, args.len()),
            // Flink stops parsing options at the first argument for the job.
            "standalone-job" => (Role::Coordinator, 1),
            _ => return None,
        };
        Some(Self { role, style: Style::Standalone { insert_index }, args })
    }

    /// Returns whether the JobManager creates the worker pods itself.
    pub fn is_native(&self) -> bool {
        self.style == Style::Native
    }

    /// Returns the `-D` settings in order. A later setting overrides an earlier one.
    pub fn parse_settings(&self) -> Vec<(String, String)> {
        let words = match (self.style, self.args.last()) {
            (Style::Native, Some(script)) => shlex::split(script).unwrap_or_default(),
            _ => self.args.to_vec(),
        };
        let mut words = words.iter();
        let mut settings = Vec::new();
        while let Some(word) = words.next() {
            let setting =
                if word == "-D" { words.next().map(String::as_str) } else { word.strip_prefix("-D") };
            if let Some((key, value)) = setting.and_then(|setting| setting.split_once('=')) {
                settings.push((key.to_owned(), value.to_owned()));
            }
        }
        settings
    }

    /// Returns the container's arguments with `settings` added.
    pub fn build_args(&self, settings: &[(String, String)]) -> Vec<String> {
        let mut args = self.args.to_vec();
        match (self.style, args.last_mut()) {
            (Style::Standalone { insert_index }, _) => {
                // jobmanager.sh treats any first argument other than a bare -D as a host name.
                let words =
                    settings.iter().flat_map(|(key, value)| ["-D".to_owned(), format!("{key}={value}")]);
                args.splice(insert_index..insert_index, words);
            }
            (Style::Native, Some(script)) => {
                // After a trailing line break, the shell would run the settings as a separate command.
                script.truncate(script.trim_end().len());
                script.extend(
                    settings.iter().map(|(key, value)| format!(" {}", format_shell_option(key, value))),
                );
            }
            (Style::Native, None) => {}
        }
        args
    }
}

/// Formats `-Dkey=value` for a shell. Only `value` is quoted, since `key` is never user input.
pub fn format_shell_option(key: &str, value: &str) -> String {
    let value = value.replace('\0', "");
    format!("-D{key}={}", shlex::try_quote(&value).unwrap_or_default())
}

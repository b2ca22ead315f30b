//! The flags that clap derives from field names, and the keys that serde derives for JSON output.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use serde_json::Value;

use crate::golden_file::assert_matches_golden_file;

/// Runs the binary in `directory` and returns its standard output. `arguments` are separated by spaces.
pub fn run_command(directory: impl AsRef<Path>, arguments: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_statestore"));
    let output =
        command.args(arguments.split_whitespace()).current_dir(directory).env_clear().output().unwrap();
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Adds a line for `command`, for each of its flags with its default and possible values, and for its subcommands.
fn collect_flags(command: &str, lines: &mut BTreeSet<String>) {
    lines.insert(command.to_owned());
    let help = run_command(".", &format!("{command} -h"));
    let (mut section, mut flag) = ("", String::new());
    for line in help.lines().filter(|line| !line.is_empty()) {
        if !line.starts_with(' ') {
            section = line;
            continue;
        }
        let first_column = line.trim_start().split("  ").next().unwrap();
        if section == "Commands:" && first_column != "help" {
            collect_flags(format!("{command} {first_column}").trim_start(), lines);
        } else if section == "Options:" {
            if first_column.starts_with('-') {
                flag = format!("{command} {}", first_column.split(" <").next().unwrap());
                lines.insert(flag.clone());
            }
            let notes = line.split('[').skip(1).filter_map(|rest| Some(rest.split_once(']')?.0));
            lines.extend(notes.filter(|note| note.contains(": ")).map(|note| format!("{flag} [{note}]")));
        }
    }
}

#[test]
fn commands_and_flags_are_unchanged() {
    let mut lines = BTreeSet::new();
    // `uninstall` is hidden from the list of commands.
    for command in ["", "uninstall"] {
        collect_flags(command, &mut lines);
    }
    let lines = lines.iter().map(|line| format!("statestore {}", line.trim_start()).trim_end().to_owned());
    assert_matches_golden_file("command-line.txt", lines);
}

/// Adds the path of every leaf of `value`. The values of `kind` and `engine` are enum names, and are included.
fn collect_key_paths(path: &str, value: &Value, paths: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            fields.iter().for_each(|(key, field)| collect_key_paths(&format!("{path}.{key}"), field, paths));
        }
        Value::Array(items) => {
            items.iter().for_each(|item| collect_key_paths(&format!("{path}[]"), item, paths))
        }
        Value::String(name) if path.ends_with(".kind") || path.ends_with(".engine") => {
            paths.insert(format!("{path} = {name}"));
        }
        _ => {
            paths.insert(path.to_owned());
        }
    }
}

#[test]
fn json_output_and_stored_keys_are_unchanged() {
    let directory = tempfile::tempdir().unwrap();
    let archive = fs::File::open("tests/fixtures/spark/4.3.0.zip").unwrap();
    zip::ZipArchive::new(archive).unwrap().extract(directory.path().join("live")).unwrap();
    let flink_fixtures = fs::canonicalize("tests/fixtures/flink").unwrap();
    std::os::unix::fs::symlink(flink_fixtures, directory.path().join("flink")).unwrap();

    let mut paths = BTreeSet::new();
    for (label, arguments) in [
        ("inspect", "inspect flink/1.20.5-incremental/_metadata"),
        ("inspect", "inspect flink/1.20.5-changelog/_metadata"),
        ("inspect", "inspect flink/1.15.4-unaligned/_metadata"),
        ("inspect", "inspect live/snapshots"),
        ("inspect", "inspect live/changelog"),
        ("archive copy", "archive copy archive live/snapshots --id=first"),
        ("archive list", "archive list archive"),
        ("archive restore", "archive restore archive --into=restored --accept-rewind"),
        ("archive prune", "archive prune archive"),
    ] {
        let output = run_command(&directory, &format!("{arguments} --output=json"));
        collect_key_paths(&format!("{label}: "), &serde_json::from_str(&output).unwrap(), &mut paths);
    }
    for file in ["manifest.json", "statestore.json"] {
        let content = fs::read(directory.path().join("archive/snapshots/first").join(file)).unwrap();
        collect_key_paths(&format!("{file}: "), &serde_json::from_slice(&content).unwrap(), &mut paths);
    }
    assert_matches_golden_file("json-keys.txt", paths);
}

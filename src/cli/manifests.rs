//! Reads manifest files, and implements `statestore validate`.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    api::{validation, yaml},
    engine::validate_profile,
};

/// Far above the 3 MiB limit of one Kubernetes object.
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// YAML or JSON files (- is standard input); objects of other API groups are skipped
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub fn validate_files(arguments: &Arguments) -> Result<()> {
    let (mut errors, mut valid_count) = (Vec::new(), 0);
    for file in &arguments.files {
        match read_valid_objects(file) {
            Ok(objects) => valid_count += objects.len(),
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    match valid_count {
        0 => writeln!(io::stdout(), "no statestore objects to check")?,
        1 => writeln!(io::stdout(), "1 object is valid")?,
        _ => writeln!(io::stdout(), "{valid_count} objects are valid")?,
    }
    Ok(())
}

/// Returns the statestore objects in `file`, or an error with one line per validation error.
pub fn read_valid_objects(file: &Path) -> Result<Vec<Value>> {
    let objects = read_objects(file)?;
    let has_multiple_objects = objects.len() > 1;
    let (mut statestore_objects, mut errors) = (Vec::new(), Vec::new());
    for (index, mut object) in objects.into_iter().enumerate() {
        let source = if has_multiple_objects {
            format!("{} (object {})", format_file_name(file), index + 1)
        } else {
            format_file_name(file)
        };
        if validation::is_statestore_manifest(&object) {
            let mut field_errors = validation::validate_manifest(&mut object);
            for engine_error in validate_profile(&object) {
                field_errors.extend(
                    field_errors
                        .iter()
                        .all(|error| error.field != engine_error.field)
                        .then_some(engine_error),
                );
            }
            errors.extend(field_errors.iter().map(|error| format!("{source}: {error}")));
            statestore_objects.push(object);
        } else if !object["kind"].is_string() || !object["apiVersion"].is_string() {
            errors.push(format!("{source}: apiVersion and kind are required"));
        }
    }
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(statestore_objects)
}

/// Returns the objects in `file`. A `List` is replaced by its items.
pub fn read_objects(file: &Path) -> Result<Vec<Value>> {
    let documents = yaml::parse_documents(&read_text(file)?).with_context(|| format_file_name(file))?;
    ensure!(!documents.is_empty(), "{} is empty", format_file_name(file));
    let expand_list = |mut document: Value| match (document["kind"] == "List", document.get_mut("items")) {
        (true, Some(Value::Array(items))) => std::mem::take(items),
        _ => vec![document],
    };
    Ok(documents.into_iter().flat_map(expand_list).collect())
}

pub fn read_text(file: &Path) -> Result<String> {
    let read = || {
        let input: Box<dyn Read> =
            if file == "-" { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
        let mut bytes = Vec::new();
        input.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= MAX_FILE_BYTES,
            "the file is larger than 16 MiB, the limit for a manifest"
        );
        String::from_utf8(bytes).ok().context("the file is not UTF-8 text; save it as UTF-8")
    };
    read().with_context(|| format_file_name(file))
}

pub fn format_file_name(file: &Path) -> String {
    if file == "-" { "standard input".to_owned() } else { file.display().to_string() }
}

//! The generated files match the Rust types. `make generate` rewrites them.
#![cfg(test)]

use std::{env, fs};

use kube::ResourceExt;
use statestore::api::{self, yaml};

#[test]
fn generated_files_are_current() {
    let mut files = vec![("docs/api.md".to_owned(), api::reference::render_markdown())];
    for definition in api::build_crds() {
        let text = format!(
            "# Generated from src/api by `make generate`.\n{}",
            yaml::to_string(&definition).unwrap()
        );
        // A packaged chart cannot read files outside its directory, so it has its own copy.
        for directory in ["crds", "charts/statestore/definitions"] {
            files.push((format!("{directory}/{}.yaml", definition.name_any()), text.clone()));
        }
    }
    for (path, text) in files {
        if env::var_os("REGENERATE").is_some() {
            fs::write(&path, &text).unwrap();
        }
        assert!(
            fs::read_to_string(&path).is_ok_and(|stored| stored == text),
            "{path} is stale; run `make generate`"
        );
    }
}

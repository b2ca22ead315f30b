//! Custom resources in the form in which released versions store them. The fixtures of a version together
//! set every field of its schemas, and must never be edited.
#![cfg(test)]

use std::fs;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use statestore::api::{StateRestore, StateSnapshot, StateStoreProfile, validation::validate_manifest};

/// Returns the path and the content of every fixture.
fn load_fixtures() -> Vec<(String, Value)> {
    let versions = fs::read_dir("tests/fixtures/resources").unwrap();
    let files = versions.flat_map(|version| fs::read_dir(version.unwrap().path()).unwrap());
    let fixtures: Vec<_> = files
        .map(|file| file.unwrap().path())
        .map(|path| (path.display().to_string(), serde_json::from_slice(&fs::read(path).unwrap()).unwrap()))
        .collect();
    assert!(fixtures.len() >= 8, "found only {} fixtures", fixtures.len());
    fixtures
}

fn round_trip<T: DeserializeOwned + Serialize>(stored: &Value) -> serde_json::Result<Value> {
    serde_json::to_value(T::deserialize(stored)?)
}

#[test]
fn round_trip_keeps_every_stored_field() {
    for (path, stored) in load_fixtures() {
        let written = match stored["kind"].as_str().unwrap() {
            "StateStoreProfile" => round_trip::<StateStoreProfile>(&stored),
            "StateSnapshot" => round_trip::<StateSnapshot>(&stored),
            "StateRestore" => round_trip::<StateRestore>(&stored),
            kind => panic!("{path}: unknown kind {kind}"),
        };
        let written = written.unwrap_or_else(|error| panic!("{path}: {error}"));
        // A later version may add a field with a default.
        let mut changes = json_patch::diff(&stored, &written).0;
        changes.retain(|change| !matches!(change, json_patch::PatchOperation::Add(_)));
        assert_eq!(changes, [], "{path}");
    }
}

/// `validate` also reports unknown fields, which the API server would prune.
#[test]
fn current_schemas_accept_every_stored_resource() {
    for (path, mut stored) in load_fixtures() {
        assert_eq!(validate_manifest(&mut stored), [], "{path}");
    }
}

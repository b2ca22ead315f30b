//! Generates the CustomResourceDefinitions.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

use super::{StateRestore, StateSnapshot, StateStoreProfile};

/// Returns the CustomResourceDefinition of every kind.
pub fn build_crds() -> [CustomResourceDefinition; 3] {
    [StateStoreProfile::crd(), StateSnapshot::crd(), StateRestore::crd()]
}

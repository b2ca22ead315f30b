//! Validates the rules of a profile that the CRD schema cannot express: memory sums and engine configuration keys.

use axum::Json;
use kube::{
    api::DynamicObject,
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use serde_json::json;

use crate::engine::validate_profile;

pub async fn review_profile(
    Json(review): Json<AdmissionReview<DynamicObject>>,
) -> Json<AdmissionReview<DynamicObject>> {
    let response = match review.try_into() {
        Ok(request) => build_response(&request),
        Err(error) => AdmissionResponse::invalid(error),
    };
    Json(response.into_review())
}

fn build_response(request: &AdmissionRequest<DynamicObject>) -> AdmissionResponse {
    let [new, old] =
        [&request.object, &request.old_object].map(|object| object.as_ref().map(|object| &object.data));
    // An unchanged spec is not validated, so that a finalizer can be removed from an invalid profile that was
    // stored while the webhook was down.
    let changed = new.filter(|new| old.is_none_or(|old| old["spec"] != new["spec"]));
    let manifest =
        changed.map(|new| json!({"metadata": {"namespace": request.namespace}, "spec": new["spec"]}));
    let errors: Vec<_> = manifest.iter().flat_map(validate_profile).map(|error| error.to_string()).collect();
    let response = AdmissionResponse::from(request);
    if errors.is_empty() { response } else { response.deny(errors.join("\n")) }
}

//! The maximum sizes in a pod's `spec.resources`.

use super::increase::{Bound, Increase, get_size};

/// The API server rejects a pod whose containers exceed its `spec.resources`.
pub(super) fn find_denial(increase: &Increase) -> Option<String> {
    let (resources, resource) = (increase.mutated.spec.as_ref()?.resources.as_ref()?, increase.resource);
    [Bound::Request, Bound::Limit].into_iter().find_map(|bound| {
        let (max, total) = (get_size(resources, bound, resource)?, increase.get_raised_total(bound)?);
        (total > max)
            .then(|| format!("{resource} would rise to {total}, and the pod's spec.resources allows {max}"))
    })
}

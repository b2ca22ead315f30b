//! The partitions that one follower caches.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

type NamesByParent = BTreeMap<String, Vec<String>>;

/// The directories of the partitions, encoded as `{"<parent>/": ["<name>", ...]}`. Kubernetes limits an object's
/// annotations to 256 KiB, which a few thousand full URIs would exceed.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(from = "NamesByParent", into = "NamesByParent")]
pub struct Assignment(pub BTreeSet<String>);

impl From<Assignment> for NamesByParent {
    fn from(assignment: Assignment) -> Self {
        let mut names_by_parent = Self::new();
        for mut parent in assignment.0 {
            let name = parent.split_off(parent.rfind('/').map_or(0, |index| index + 1));
            names_by_parent.entry(parent).or_default().push(name);
        }
        names_by_parent
    }
}

impl From<NamesByParent> for Assignment {
    fn from(names_by_parent: NamesByParent) -> Self {
        let join_names = |(parent, names): (String, Vec<String>)| {
            names.into_iter().map(move |name| format!("{parent}{name}"))
        };
        Self(names_by_parent.into_iter().flat_map(join_names).collect())
    }
}

//! Indexes the objects of a watch by namespace and owner, so that a reconcile reads only those of its profile.

use std::{
    collections::{BTreeMap, HashMap},
    marker::PhantomData,
    sync::Arc,
};

use kube::{ResourceExt, runtime::watcher::Event};
use lz4_flex::block::{compress_prepend_size, decompress_size_prepended};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::watch;

/// Keyed by namespace, owner and object name.
type Tree<V> = HashMap<String, HashMap<String, BTreeMap<String, V>>>;

/// Empty until the initial list is complete.
pub struct OwnerIndex<V>(watch::Sender<Option<Tree<V>>>);

impl<V> Clone for OwnerIndex<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<V> OwnerIndex<V> {
    /// Returns the index, and the function that applies a watch event to it.
    /// `build_entry` returns an object's owner and the value to store, or `None` to omit the object.
    pub fn new<K: ResourceExt>(
        build_entry: impl Fn(&K) -> Option<(String, V)>,
    ) -> (Self, impl FnMut(&Event<K>)) {
        let (index, mut pending_tree) = (Self(watch::Sender::new(None)), Tree::new());
        let tree = index.0.clone();
        let apply_event = move |event: &Event<K>| match event {
            Event::Init => pending_tree.clear(),
            Event::InitApply(object) => insert_entry(&mut pending_tree, object, build_entry(object)),
            Event::InitDone => drop(tree.send_replace(Some(std::mem::take(&mut pending_tree)))),
            Event::Apply(object) | Event::Delete(object) => {
                let entry = matches!(event, Event::Apply(_)).then(|| build_entry(object)).flatten();
                tree.send_modify(|tree| replace_entry(tree.get_or_insert_default(), object, entry));
            }
        };
        (index, apply_event)
    }

    pub async fn wait_until_ready(&self) -> Result<(), watch::error::RecvError> {
        self.0.subscribe().wait_for(Option::is_some).await.map(drop)
    }

    pub fn list_by_owner<T>(
        &self,
        namespace: &str,
        owner: &str,
        map_value: impl Fn(&str, &V) -> Option<T>,
    ) -> Vec<T> {
        let tree = self.0.borrow();
        let members = tree.as_ref().and_then(|tree| tree.get(namespace)?.get(owner));
        members.into_iter().flatten().filter_map(|(name, value)| map_value(name, value)).collect()
    }

    pub fn list_all<T>(&self, map_value: impl FnMut(&V) -> Option<T>) -> Vec<T> {
        self.list_matching_owners(|_, _| true, map_value)
    }

    /// `is_selected` receives the namespace and the owner.
    pub fn list_matching_owners<T>(
        &self,
        is_selected: impl Fn(&str, &str) -> bool,
        mut map_value: impl FnMut(&V) -> Option<T>,
    ) -> Vec<T> {
        let mut results = Vec::new();
        for (namespace, owners) in self.0.borrow().iter().flatten() {
            for (_, members) in owners.iter().filter(|(owner, _)| is_selected(namespace, owner)) {
                results.extend(members.values().filter_map(&mut map_value));
            }
        }
        results
    }
}

fn insert_entry<V>(tree: &mut Tree<V>, object: &impl ResourceExt, entry: Option<(String, V)>) {
    if let Some((owner, value)) = entry {
        let owners = tree.entry(object.namespace().unwrap_or_default()).or_default();
        owners.entry(owner).or_default().insert(object.name_any(), value);
    }
}

fn replace_entry<V>(tree: &mut Tree<V>, object: &impl ResourceExt, entry: Option<(String, V)>) {
    let (namespace, name) = (object.namespace().unwrap_or_default(), object.name_any());
    if let Some(owners) = tree.get_mut(&namespace) {
        // The object may be stored under another owner, if its label has changed.
        if entry
            .as_ref()
            .is_none_or(|(owner, _)| owners.get(owner).is_none_or(|members| !members.contains_key(&name)))
        {
            owners.retain(|_, members| members.remove(&name).is_none() || !members.is_empty());
        }
        if owners.is_empty() {
            tree.remove(&namespace);
        }
    }
    insert_entry(tree, object, entry);
}

/// An object as compressed JSON, which takes less than a tenth of the memory of the deserialized `K`.
pub struct Compressed<K>(Box<[u8]>, PhantomData<fn() -> K>);

impl<K: Serialize + DeserializeOwned> Compressed<K> {
    pub fn new(object: &K) -> Option<Self> {
        let json = serde_json::to_vec(object).ok()?;
        Some(Self(compress_prepend_size(&json).as_slice().into(), PhantomData))
    }

    pub fn decompress(&self) -> Option<Arc<K>> {
        serde_json::from_slice(&decompress_size_prepended(&self.0).ok()?).ok().map(Arc::new)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;

    use super::*;
    use crate::fixtures::build_worker_with;

    #[test]
    fn object_is_indexed_by_its_current_label_until_it_is_deleted_or_missing_from_a_relist() {
        let build_pod = |name, app| {
            Pod::clone(&build_worker_with(name, "n1", json!({"metadata": {"labels": {"app": app}}})))
        };
        let (index, mut apply_event) =
            OwnerIndex::new(|pod: &Pod| Some((pod.labels().get("app")?.clone(), Compressed::new(pod)?)));
        let list_names = || {
            ["x", "y"].map(|app| {
                index.list_by_owner("shop", app, |_, pod| Some(pod.decompress()?.name_any())).concat()
            })
        };

        [Event::Init, Event::InitApply(build_pod("a", "x")), Event::InitApply(build_pod("b", "x"))]
            .iter()
            .for_each(&mut apply_event);
        assert_eq!(list_names(), ["", ""]);
        apply_event(&Event::InitDone);
        assert_eq!(list_names(), ["ab", ""]);
        apply_event(&Event::Apply(build_pod("a", "y")));
        assert_eq!(list_names(), ["b", "a"]);
        apply_event(&Event::Delete(build_pod("b", "x")));
        assert_eq!(list_names(), ["", "a"]);
        [Event::Init, Event::InitApply(build_pod("c", "x")), Event::InitDone]
            .iter()
            .for_each(&mut apply_event);
        assert_eq!(list_names(), ["c", ""]);
    }
}

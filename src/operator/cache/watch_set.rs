//! Runs watches of any kind, and filters out the objects that cannot be deserialized.

use std::{fmt::Debug, sync::Arc};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, select_all},
};
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::ObjectMeta,
    runtime::{
        WatchStreamExt,
        reflector::{ObjectRef, Store, store::Writer},
        watcher::{Config, Event, watcher},
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tracing::warn;

use super::{
    cluster::ProfileResources,
    index::{Compressed, OwnerIndex},
};
use crate::api::decode::{Decoded, InvalidObject};

/// All objects of a page are in memory at the same time, uncompressed.
const PAGE_SIZE: u32 = 100;

pub trait Watchable:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static> Watchable
    for K
{
}

pub struct WatchSet {
    client: Client,
    watches: Vec<BoxFuture<'static, ()>>,
}

impl WatchSet {
    pub fn new(client: Client) -> Self {
        Self { client, watches: Vec::new() }
    }

    /// Returns a future that runs all watches, and completes if one of them ends.
    pub fn into_future(self) -> impl Future<Output = ()> {
        select_all(self.watches).map(drop)
    }

    pub fn get_cluster_api<K: Watchable>(&self) -> Api<Decoded<K>> {
        Api::all(self.client.clone())
    }

    pub fn get_namespaced_api<K>(&self, namespace: &str) -> Api<Decoded<K>>
    where
        K: Watchable + Resource<Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Calls `on_event` with the events of valid objects.
    pub fn add_watch<K: Watchable>(
        &mut self,
        api: Api<Decoded<K>>,
        config: Config,
        mut on_event: impl FnMut(Event<K>) + Send + 'static,
    ) {
        self.add_unfiltered_watch(api, config, move |event| {
            filter_valid(event, |_| None).into_iter().for_each(&mut on_event);
        });
    }

    /// Returns a store of the objects that `config` selects.
    pub fn add_store<K: Watchable>(&mut self, api: Api<Decoded<K>>, config: Config) -> Store<K> {
        self.add_reflector(api, config, Writer::default(), |_| {})
    }

    /// Returns the store of `writer`. Calls `on_change` with each changed object, after updating the store.
    pub fn add_reflector<K: Watchable>(
        &mut self,
        api: Api<Decoded<K>>,
        config: Config,
        mut writer: Writer<K>,
        on_change: impl Fn(&K) + Send + 'static,
    ) -> Store<K> {
        let store = writer.as_reader();
        self.add_watch(api, config, move |event| {
            writer.apply_watcher_event(&event);
            for_each_changed_object(event, &writer.as_reader(), &on_change);
        });
        store
    }

    /// Returns the objects that have `label`, compressed and indexed by the label's value.
    pub fn add_compressed_index<K: Watchable + Serialize>(
        &mut self,
        label: &'static str,
    ) -> OwnerIndex<Compressed<K>> {
        let (index, mut update_index) = OwnerIndex::new(move |object: &K| {
            Some((object.labels().get(label)?.clone(), Compressed::new(object)?))
        });
        self.add_watch(self.get_cluster_api(), Config::default().labels(label), move |event| {
            update_index(&event)
        });
        index
    }

    /// Like `add_watch`, but an object in `store` that becomes invalid produces a `Delete` event.
    /// Returns the index of invalid objects.
    pub fn add_custom_resource<K: Watchable>(
        &mut self,
        store: Store<K>,
        mut on_event: impl FnMut(Event<K>) + Send + 'static,
    ) -> OwnerIndex<InvalidObject> {
        let (invalid_objects, mut record_invalid) = OwnerIndex::new(|object: &Decoded<K>| {
            Some((String::new(), InvalidObject::clone(object.0.as_ref().err()?)))
        });
        let get_last_valid = move |metadata: &ObjectMeta| {
            let reference = ObjectRef::new(metadata.name.as_ref()?).within(metadata.namespace.as_ref()?);
            store.get(&reference).map(Arc::unwrap_or_clone)
        };
        self.add_unfiltered_watch(self.get_cluster_api(), Config::default(), move |event| {
            record_invalid(&event);
            filter_valid(event, &get_last_valid).into_iter().for_each(&mut on_event);
        });
        invalid_objects
    }

    /// Like `add_custom_resource`, with a store that is also indexed by profile name.
    pub fn add_profile_resource<K: Watchable>(
        &mut self,
        get_profile_name: fn(&K) -> &str,
        on_change: impl Fn(&K) + Send + 'static,
    ) -> (ProfileResources<K>, OwnerIndex<InvalidObject>) {
        let (names_by_profile, mut update_index) =
            OwnerIndex::new(move |object: &K| Some((get_profile_name(object).to_owned(), ())));
        let mut writer = Writer::default();
        let store = writer.as_reader();
        let invalid_objects = self.add_custom_resource(store.clone(), move |event| {
            // The index is updated first, so that a reader that finds an object in the store also finds it by profile.
            update_index(&event);
            writer.apply_watcher_event(&event);
            for_each_changed_object(event, &writer.as_reader(), &on_change);
        });
        (ProfileResources { store, names_by_profile }, invalid_objects)
    }

    fn add_unfiltered_watch<K: Watchable>(
        &mut self,
        api: Api<Decoded<K>>,
        config: Config,
        mut on_event: impl FnMut(Event<Decoded<K>>) + Send + 'static,
    ) {
        let mut events = watcher(api, config.page_size(PAGE_SIZE))
            .default_backoff()
            .modify(|object: &mut Decoded<K>| object.meta_mut().managed_fields = None)
            .boxed();
        self.watches.push(Box::pin(async move {
            while let Some(event) = events.next().await {
                event.map_or_else(|error| warn!(kind = %K::kind(&()), %error, "cannot watch"), &mut on_event);
            }
        }));
    }
}

/// Converts the event of an invalid object into a deletion, if `get_last_valid` finds its previous version.
fn filter_valid<K>(
    event: Event<Decoded<K>>,
    get_last_valid: impl Fn(&ObjectMeta) -> Option<K>,
) -> Option<Event<K>> {
    match event {
        Event::Init => Some(Event::Init),
        Event::InitDone => Some(Event::InitDone),
        Event::InitApply(Decoded(Ok(object))) => Some(Event::InitApply(object)),
        Event::Apply(Decoded(Ok(object))) => Some(Event::Apply(object)),
        Event::Delete(Decoded(Ok(object))) => Some(Event::Delete(object)),
        Event::InitApply(Decoded(Err(error))) => {
            warn!(%error, "ignored an object");
            None
        }
        Event::Apply(Decoded(Err(error))) | Event::Delete(Decoded(Err(error))) => {
            warn!(%error, "ignored an object");
            get_last_valid(&error.metadata).map(Event::Delete)
        }
    }
}

/// Calls `on_change` with the object of `event`, or with every object in `store` when a list completes.
pub fn for_each_changed_object<K: Watchable>(event: Event<K>, store: &Store<K>, on_change: impl Fn(&K)) {
    match event {
        Event::Apply(object) | Event::Delete(object) => on_change(&object),
        Event::InitDone => store.state().iter().for_each(|object| on_change(object)),
        Event::Init | Event::InitApply(_) => {}
    }
}

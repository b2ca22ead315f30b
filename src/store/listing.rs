//! Lists directories. In an object store, a directory is a prefix that ends with `/`.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use object_store::{ObjectMeta, ObjectStore, path::Path};

use super::{
    clients::Stores,
    error::{StoreError, StoreResult, convert_store_error},
    location::{Location, strip_directory},
};

/// The direct children of a directory, by name.
#[derive(Clone)]
pub struct DirectoryListing {
    pub location: Location,
    pub files: BTreeMap<String, ObjectMeta>,
    pub directories: BTreeSet<String>,
}

impl DirectoryListing {
    pub fn new_empty(location: &Location) -> Self {
        Self { location: location.clone(), files: BTreeMap::new(), directories: BTreeSet::new() }
    }

    pub async fn list(store: &dyn ObjectStore, location: &Location) -> StoreResult<Self> {
        let listing = store.list_with_delimiter(Some(&location.path)).await;
        let listing = listing.map_err(|error| convert_list_error(error, location))?;
        let add_name = |file: ObjectMeta| Some((file.location.filename()?.to_owned(), file));
        Ok(Self {
            location: location.clone(),
            files: listing.objects.into_iter().filter_map(add_name).collect(),
            directories: listing
                .common_prefixes
                .iter()
                .filter_map(Path::filename)
                .map(str::to_owned)
                .collect(),
        })
    }
}

impl Stores {
    pub async fn list_directory(&self, directory: &Location) -> StoreResult<DirectoryListing> {
        DirectoryListing::list(&*self.get_object_store(directory)?, directory).await
    }

    /// Returns every object below `directory`, by its path relative to `directory`.
    pub async fn list_recursively(&self, directory: &Location) -> StoreResult<BTreeMap<String, ObjectMeta>> {
        self.stream_objects(directory)?.try_collect().await
    }

    /// Like `list_recursively`, but holds only one page of the listing in memory.
    pub fn stream_objects(
        &self,
        directory: &Location,
    ) -> StoreResult<BoxStream<'static, StoreResult<(String, ObjectMeta)>>> {
        let objects = self.get_object_store(directory)?.list(Some(&directory.path));
        let directory = directory.clone();
        let add_path = move |object: object_store::Result<ObjectMeta>| {
            let object = object.map_err(|error| convert_list_error(error, &directory))?;
            Ok((strip_directory(&directory.path, &object.location), object))
        };
        Ok(objects.map(add_path).boxed())
    }
}

fn convert_list_error(error: object_store::Error, directory: &Location) -> StoreError {
    convert_store_error(error).add_context(format!("cannot list {directory}"))
}

//! Reads, writes and deletes whole objects.

use std::io::ErrorKind;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use futures::{StreamExt, stream};
use object_store::{Error, GetResult, ObjectStoreExt};

use super::{
    clients::Stores,
    error::{StoreError, StoreResult, convert_store_error},
    location::Location,
};
use crate::api::location::StoreKind;

/// Returns the body of `response`. Fails if the object is larger than `max_mebibytes`.
pub async fn read_body(response: GetResult, max_mebibytes: u64) -> StoreResult<Bytes> {
    if response.meta.size > max_mebibytes << 20 {
        return Err(StoreError::Other(anyhow!(
            "the object is larger than {max_mebibytes} MiB, the limit for this type of file"
        )));
    }
    response.bytes().await.map_err(convert_store_error)
}

impl Stores {
    /// Returns `None` if `file` does not exist.
    pub async fn read_object(&self, file: &Location, max_mebibytes: u64) -> StoreResult<Option<Bytes>> {
        let bytes = match self.get_object_store(file)?.get(&file.path).await {
            Ok(response) => read_body(response, max_mebibytes).await,
            Err(Error::NotFound { .. }) => return Ok(None),
            Err(error) => Err(convert_store_error(error)),
        };
        bytes.map(Some).map_err(|error| error.add_context(format!("cannot read {file}")))
    }

    pub async fn write_object(&self, file: &Location, bytes: Vec<u8>) -> StoreResult<()> {
        let result = self.get_object_store(file)?.put(&file.path, bytes.into()).await;
        result
            .map(drop)
            .map_err(|error| convert_store_error(error).add_context(format!("cannot write {file}")))
    }

    /// Deletes the objects at `paths`, which are relative to `directory`. A missing object is not an error.
    pub async fn delete_objects(
        &self,
        directory: &Location,
        paths: impl IntoIterator<Item: AsRef<str>>,
    ) -> StoreResult<()> {
        let paths: Vec<_> =
            paths.into_iter().map(|path| Ok(directory.join_path(path.as_ref()).path)).collect();
        let mut results = self.get_object_store(directory)?.delete_stream(stream::iter(paths).boxed());
        while let Some(result) = results.next().await {
            match result {
                Ok(_) | Err(Error::NotFound { .. }) => {}
                Err(error) => {
                    return Err(
                        convert_store_error(error).add_context(format!("cannot delete from {directory}"))
                    );
                }
            }
        }
        Ok(())
    }

    /// Deletes `directory` recursively.
    pub async fn delete_directory(&self, directory: &Location) -> StoreResult<()> {
        if directory.is_local() {
            // `object_store` does not list the temporary files of its own interrupted writes.
            return match tokio::fs::remove_dir_all(format!("/{}", directory.path)).await {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                result => {
                    result.with_context(|| format!("cannot delete {directory}")).map_err(StoreError::Other)
                }
            };
        }
        self.delete_objects(directory, self.list_recursively(directory).await?.into_keys()).await?;
        if matches!(directory.kind, StoreKind::Hdfs | StoreKind::Azure) {
            // In these stores, a directory can remain after its files are deleted.
            for name in self.list_directory(directory).await?.directories {
                Box::pin(self.delete_directory(&directory.child(&name))).await?;
            }
            self.get_object_store(directory)?.delete(&directory.path).await.ok();
        }
        Ok(())
    }
}

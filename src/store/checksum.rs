//! Checksums of whole objects, as lowercase hexadecimal strings.

use crc_fast::CrcAlgorithm;
use md5::{Digest, Md5};
use object_store::ObjectStoreExt;

use super::{
    clients::Stores,
    error::{StoreResult, convert_store_error},
    location::Location,
};

const READ_RANGE_BYTES: u64 = 4 << 20;

pub enum Hasher {
    Crc64(Box<crc_fast::Digest>),
    /// Only for comparison with an S3 ETag.
    Md5(Md5),
}

impl Hasher {
    pub fn new_crc64() -> Self {
        Self::Crc64(Box::new(crc_fast::Digest::new(CrcAlgorithm::Crc64Nvme)))
    }

    pub fn new_md5() -> Self {
        Self::Md5(Md5::new())
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc64(digest) => digest.update(bytes),
            Self::Md5(digest) => digest.update(bytes),
        }
    }

    pub fn finalize(self) -> String {
        match self {
            Self::Crc64(digest) => format!("{:016x}", crc_fast::Digest::finalize(&digest)),
            Self::Md5(digest) => hex::encode(digest.finalize()),
        }
    }

    pub fn hash_bytes(mut self, bytes: &[u8]) -> String {
        self.update(bytes);
        self.finalize()
    }
}

impl Stores {
    /// Returns the checksum of the first `size` bytes of `file`, which are read in bounded ranges.
    pub async fn compute_checksum(
        &self,
        file: &Location,
        size: u64,
        mut hasher: Hasher,
    ) -> StoreResult<String> {
        let store = self.get_object_store(file)?;
        for start in (0..size).step_by(READ_RANGE_BYTES as usize) {
            let bytes = store.get_range(&file.path, start..size.min(start + READ_RANGE_BYTES)).await;
            let bytes = bytes
                .map_err(|error| convert_store_error(error).add_context(format!("cannot read {file}")))?;
            hasher.update(&bytes);
        }
        Ok(hasher.finalize())
    }
}

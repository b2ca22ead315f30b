//! Validates the names and locations of an archive. No I/O.

use super::error::{ArchiveResult, ensure_permanent};
use crate::store::{ARCHIVE_DIRECTORIES, Location};

const MAX_ID_BYTES: usize = 255;

pub fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// An id must be exactly one path segment.
pub fn validate_id(id: &str) -> ArchiveResult<()> {
    let is_valid = !["", ".", ".."].contains(&id.trim())
        && id.len() <= MAX_ID_BYTES
        && !id.contains(|character: char| character == '/' || character.is_control());
    ensure_permanent!(
        is_valid,
        "invalid snapshot id {id:?}: expected a directory name of 1 to {MAX_ID_BYTES} bytes without \"/\""
    );
    Ok(())
}

/// Rejects a checkpoint directory `source` that contains `archive`, or is inside one of the archive's directories.
pub fn validate_source(archive: &Location, source: &Location) -> ArchiveResult<()> {
    ensure_permanent!(
        !source.contains(archive),
        "the archive {archive} overlaps the checkpoint directory {source}; move the archive"
    );
    for directory in ARCHIVE_DIRECTORIES.map(|name| archive.child(name)) {
        ensure_permanent!(
            !directory.contains(source),
            "the checkpoint directory {source} overlaps {directory}, which the archive uses; move the archive"
        );
    }
    Ok(())
}

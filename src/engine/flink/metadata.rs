//! Finds the files that a Flink `_metadata` references. Each `read_` method reads one record of the format.

use bytes::Bytes;

pub use super::{file_collector::SubtaskFilter, reader::MetadataError};
use super::{
    file_collector::{FileCollector, FileHandle},
    layout::get_job_directory,
    reader::{Reader, Result},
};
use crate::engine::{Extent, FileKind, RestoreSet};

const MAGIC: [u8; 4] = [0x49, 0x60, 0x67, 0x2D];
const MASTER_STATE_MAGIC: [u8; 4] = [0xC9, 0x6B, 0x16, 0x96];
/// Flink nests handles to a depth of three.
const MAX_DEPTH: usize = 16;
/// Limits the files that are kept in memory. At Flink's default of 64 MiB per file, this is over 120 TiB of state.
const MAX_FILES: usize = 2_000_000;
/// Longer than each of the endings that `read_trailer` accepts.
const TRAILER_TAIL_BYTES: usize = 32;

/// Parses the `bytes` of a `_metadata`. Its relative file names resolve against the URI `directory`.
pub fn parse(bytes: &[u8], directory: &str) -> Result<RestoreSet> {
    parse_chunks(bytes.chunks(64 << 10).map(Bytes::copy_from_slice), directory, None)
}

/// Like `parse`, but holds only one of `chunks` at a time, and only the files that `filter` selects.
pub fn parse_chunks(
    mut chunks: impl Iterator<Item = Bytes>,
    directory: &str,
    filter: Option<&SubtaskFilter>,
) -> Result<RestoreSet> {
    let mut input = Reader::new(&mut chunks);
    if input.read_array()? != MAGIC {
        return Err(MetadataError::NotMetadata);
    }
    let version = input.read_i32()?;
    if !(3..=6).contains(&version) {
        return Err(MetadataError::UnknownVersion(version));
    }
    let checkpoint = input.read_i64()?;
    let mut parser = Parser { input, version, directory, depth: 0, collector: FileCollector::new(filter) };
    parser.read_list(Parser::read_master_state)?;
    parser.read_list(Parser::read_operator)?;
    parser.read_trailer()?;
    Ok(RestoreSet { checkpoint_id: checkpoint, format_version: version, ..parser.collector.restore_set })
}

struct Parser<'a> {
    input: Reader<'a>,
    version: i32,
    directory: &'a str,
    depth: usize,
    collector: FileCollector<'a>,
}

impl Parser<'_> {
    fn read_list(&mut self, mut read_item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        (0..self.input.read_count()?).try_for_each(|_| read_item(self))
    }

    fn read_nested(&mut self, record: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.depth == MAX_DEPTH {
            return Err(self.input.build_corrupt_error(format!("handles nested more than {MAX_DEPTH} deep")));
        }
        self.depth += 1;
        record(self)?;
        self.depth -= 1;
        Ok(())
    }

    fn reject_unknown_tag(&self, record: &str, tag: u8) -> Result<()> {
        Err(self.input.build_corrupt_error(format!("a {record} handle of type {tag}")))
    }

    fn read_master_state(&mut self) -> Result<()> {
        if self.input.read_array()? != MASTER_STATE_MAGIC {
            return Err(self.input.build_corrupt_error("a master state without its magic number"));
        }
        self.input.skip_list(1)
    }

    fn read_operator(&mut self) -> Result<()> {
        if self.version >= 5 {
            self.input.skip_string()?; // name
            self.input.skip_string()?; // uid
        }
        let operator = hex::encode(self.input.read_array::<16>()?);
        self.input.skip(8)?; // parallelism and its maximum
        self.read_stream(FileKind::OperatorState)?; // the coordinator's state
        self.collector.finish_subtask(&operator, 0);
        // A finished operator has a negative count.
        (0..self.input.read_i32()?).try_for_each(|_| self.read_subtask(&operator))
    }

    fn read_subtask(&mut self, operator: &str) -> Result<()> {
        // A finished subtask has a negative index, and no state.
        let Ok(index) = u32::try_from(self.input.read_i32()?) else { return Ok(()) };
        for _managed_then_raw in 0..2 {
            if self.input.read_i32()? != 0 {
                self.read_operator_state()?;
            }
        }
        self.read_keyed_state()?; // managed
        self.read_keyed_state()?; // raw
        self.read_list(Self::read_channel)?; // input
        self.read_list(Self::read_channel)?; // output
        self.collector.finish_subtask(operator, index);
        Ok(())
    }

    fn read_operator_state(&mut self) -> Result<()> {
        match self.input.read_u8()? {
            0 => Ok(()),
            tag @ (4 | 17) => {
                self.read_list(|parser| {
                    parser.input.skip_string()?; // name
                    parser.input.skip(1)?; // distribution mode
                    parser.input.skip_list(8) // offsets
                })?;
                if tag == 17 {
                    self.input.skip_string()?; // task-owned directory
                    self.input.skip_string()?; // shared directory
                    self.input.skip(1)?; // whether it is empty
                }
                self.read_stream(FileKind::OperatorState)
            }
            tag => self.reject_unknown_tag("operator state", tag),
        }
    }

    fn read_keyed_state(&mut self) -> Result<()> {
        match self.input.read_u8()? {
            0 => Ok(()),
            3 | 7 => self.read_key_groups(FileKind::KeyedState),
            12 => self.read_key_groups(FileKind::KeyedState).and_then(|()| self.input.skip_string()),
            5 => self.read_incremental_handle(false),
            11 => self.read_incremental_handle(true),
            tag @ (8 | 14) => self.read_nested(|parser| parser.read_changelog_backend(tag == 14)),
            9 => self.read_inline_changelog(),
            tag @ (10 | 13) => self.read_file_changelog(tag == 13),
            tag => self.reject_unknown_tag("keyed state", tag),
        }
    }

    fn read_key_groups(&mut self, kind: FileKind) -> Result<()> {
        self.input.skip(4)?; // first key group
        self.input.skip_list(8)?; // offsets
        self.read_nested(|parser| parser.read_stream(kind))
    }

    fn read_incremental_handle(&mut self, has_id: bool) -> Result<()> {
        self.input.skip(8)?; // checkpoint id
        self.input.skip_string()?; // backend id
        self.input.skip(if has_id { 16 } else { 8 })?; // key groups, checkpointed size
        self.read_stream(FileKind::KeyedState)?;
        let first_shared_index = self.collector.pending_handles.len();
        self.read_list(Self::read_rocksdb_file)?; // shared
        self.record_claimed_files(first_shared_index);
        self.read_list(Self::read_rocksdb_file)?; // private
        if has_id { self.input.skip_string() } else { Ok(()) }
    }

    fn read_rocksdb_file(&mut self) -> Result<()> {
        let is_sst = self.input.read_string()?.ends_with(".sst");
        self.read_stream(if is_sst { FileKind::Sst } else { FileKind::RocksdbOther })
    }

    /// A checkpoint writes its shared files outside its own directory, with absolute URIs. So a shared file with
    /// a relative name was written by a savepoint.
    fn record_claimed_files(&mut self, first_shared_index: usize) {
        if get_job_directory(self.directory).is_some() {
            for handle in self.collector.pending_handles.iter_mut().skip(first_shared_index) {
                handle.is_claimed =
                    handle.uri.strip_prefix(self.directory).is_some_and(|name| name.starts_with('/'));
            }
        }
    }

    fn read_changelog_backend(&mut self, has_checkpoint_id: bool) -> Result<()> {
        self.input.skip(16)?; // key groups, checkpointed size
        self.read_list(Self::read_keyed_state)?; // materialized
        self.read_list(Self::read_keyed_state)?; // changes since
        self.input.skip(if has_checkpoint_id { 16 } else { 8 })?; // materialization id, checkpoint id
        self.input.skip_string()
    }

    fn read_inline_changelog(&mut self) -> Result<()> {
        self.input.skip(24)?; // key groups, first and last sequence number
        self.read_list(|parser| parser.input.skip(4).and_then(|()| parser.input.skip_list(1)))?;
        self.input.skip_string()
    }

    fn read_file_changelog(&mut self, has_storage: bool) -> Result<()> {
        self.input.skip(8)?; // key groups
        self.read_list(|parser| parser.input.skip(8).and_then(|()| parser.read_stream(FileKind::Changelog)))?;
        self.input.skip(16)?; // size, checkpointed size
        self.input.skip_string()?; // id
        if has_storage { self.input.skip_string() } else { Ok(()) }
    }

    fn read_channel(&mut self) -> Result<()> {
        match if self.version >= 6 { self.input.read_u8()? } else { 1 } {
            1 | 2 => {
                self.input.skip(12)?; // subtask, gate, channel
                self.input.skip_list(8)?; // offsets
                self.input.skip(8)?; // size
                self.read_stream(FileKind::InFlightData)
            }
            3 | 4 => {
                self.input.skip(12)?; // subtask, size
                self.read_stream(FileKind::InFlightData)?;
                self.input.skip_list(1) // the merged channels' offsets
            }
            tag => self.reject_unknown_tag("channel state", tag),
        }
    }

    fn read_stream(&mut self, kind: FileKind) -> Result<()> {
        // Flink records a changelog file as one byte shorter than it is.
        let build_extent = if kind == FileKind::Changelog { Extent::AtLeast } else { Extent::Whole };
        let (uri, extent) = match self.input.read_u8()? {
            0 | 16 => return Ok(()),
            // Inline bytes have a name that looks like a path, but there is no such object.
            1 => return self.input.skip_string().and_then(|()| self.input.skip_list(1)),
            2 => {
                let size = self.input.read_size()?;
                (self.input.read_string()?.into_owned(), build_extent(size))
            }
            3 => return self.read_key_groups(kind),
            6 => {
                let uri = format!("{}/{}", self.directory, self.input.read_string()?);
                (uri, build_extent(self.input.read_size()?))
            }
            15 => {
                let extent =
                    Extent::Segment { offset: self.input.read_size()?, size: self.input.read_size()? };
                self.input.skip(4)?; // scope
                let uri = self.input.read_string()?.into_owned();
                self.input.skip_string()?; // logical id
                (uri, extent)
            }
            tag => return self.reject_unknown_tag("stream", tag),
        };
        self.collector.pending_handles.push(FileHandle { uri, extent, kind, is_claimed: false });
        if self.collector.count_files() > MAX_FILES {
            return Err(self.input.build_corrupt_error(format!("more than {MAX_FILES} files")));
        }
        Ok(())
    }

    /// From version 4 on, a Java-serialized `CheckpointProperties` ends the file. That object references no
    /// file, but Flink cannot restore without it, so a file that ends inside it is truncated too.
    fn read_trailer(&mut self) -> Result<()> {
        const JAVA_STREAM: [u8; 4] = [0xAC, 0xED, 0, 5];
        const JAVA_NULL: &[u8] = &[0x70];
        if self.version < 4 {
            return Ok(());
        }
        if self.input.read_array()? != JAVA_STREAM {
            return Err(self.input.build_corrupt_error("something other than the checkpoint's properties"));
        }
        // The last value in the object is an enum constant: how a checkpoint shares files, or what follows a savepoint.
        let endings: [&[u8]; 6] = [
            b"\x10FORWARD_BACKWARD",
            b"\x07FORWARD",
            b"\x0ANO_SHARING",
            b"\x04NONE",
            b"\x07SUSPEND",
            b"\x09TERMINATE",
        ];
        let rest = self.input.read_tail(TRAILER_TAIL_BYTES);
        let is_complete = rest == JAVA_NULL || endings.iter().any(|ending| rest.ends_with(ending));
        if is_complete { Ok(()) } else { Err(self.input.build_truncated_error()) }
    }
}

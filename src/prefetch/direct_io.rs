//! Direct I/O, which bypasses the page cache. Buffered I/O would cost a download far more CPU, and would evict
//! a running job's files from the page cache.

use std::{
    fs::{File, OpenOptions},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use rustix::fs::{OFlags, fcntl_setfl};

pub const BUFFER_BYTES: usize = 1 << 20;
/// A multiple of every disk's sector size.
const ALIGNMENT: usize = 4096;

/// Opens `path` for direct I/O. If the file system rejects `O_DIRECT`, the file uses buffered I/O.
pub fn open_file(options: &OpenOptions, path: &Path) -> io::Result<File> {
    let file = options.open(path)?;
    fcntl_setfl(&file, OFlags::DIRECT).ok();
    Ok(file)
}

/// A buffer of `BUFFER_BYTES` with the alignment that direct I/O requires.
pub struct AlignedBuffer {
    memory: Vec<u8>,
    /// The index of the first aligned byte in `memory`.
    start: usize,
    length: usize,
}

impl Default for AlignedBuffer {
    fn default() -> Self {
        let memory = vec![0; BUFFER_BYTES + ALIGNMENT];
        Self { start: memory.as_ptr().align_offset(ALIGNMENT), length: 0, memory }
    }
}

impl AlignedBuffer {
    pub fn as_bytes(&self) -> &[u8] {
        &self.memory[self.start..][..self.length]
    }

    pub fn is_full(&self) -> bool {
        self.length == BUFFER_BYTES
    }

    pub fn clear(&mut self) {
        self.length = 0;
    }

    /// Appends as many of `bytes` as fit, and returns the remainder.
    pub fn append<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let (appended, remainder) = bytes.split_at(bytes.len().min(BUFFER_BYTES - self.length));
        self.memory[self.start + self.length..][..appended.len()].copy_from_slice(appended);
        self.length += appended.len();
        remainder
    }

    /// Replaces the content with `BUFFER_BYTES` of `file` from `offset`, or fewer at the end of the file.
    pub fn read_at(&mut self, file: &File, offset: u64) -> io::Result<&[u8]> {
        self.length = file.read_at(&mut self.memory[self.start..][..BUFFER_BYTES], offset)?;
        Ok(self.as_bytes())
    }
}

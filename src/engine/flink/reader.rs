//! Reads the output of Java's `DataOutputStream`, from a stream of chunks, with bounds checks.

use std::borrow::Cow;

use bytes::Bytes;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum MetadataError {
    #[error("this is not a Flink _metadata file: it does not start with Flink's magic number")]
    NotMetadata,
    #[error("_metadata version {0} is not known; versions 3 to 6 (up to Flink 2.3) can be read")]
    UnknownVersion(i32),
    #[error("_metadata is truncated: it ends inside the record at byte {0}")]
    Truncated(usize),
    #[error("_metadata is corrupt or of an unknown kind: {description} before byte {offset}")]
    Corrupt { offset: usize, description: String },
}

pub type Result<T> = std::result::Result<T, MetadataError>;

pub struct Reader<'a> {
    chunks: &'a mut dyn Iterator<Item = Bytes>,
    /// Holds at most one chunk and one value, which is shorter than 64 KiB.
    buffer: Vec<u8>,
    /// The index in `buffer` of the next unread byte.
    position: usize,
    /// The number of bytes that precede `buffer` in the stream.
    discarded_count: usize,
}

impl<'a> Reader<'a> {
    pub fn new(chunks: &'a mut dyn Iterator<Item = Bytes>) -> Self {
        Self { chunks, buffer: Vec::new(), position: 0, discarded_count: 0 }
    }

    pub fn build_truncated_error(&self) -> MetadataError {
        MetadataError::Truncated(self.get_offset())
    }

    pub fn build_corrupt_error(&self, description: impl Into<String>) -> MetadataError {
        MetadataError::Corrupt { offset: self.get_offset(), description: description.into() }
    }

    fn get_offset(&self) -> usize {
        self.discarded_count + self.position
    }

    fn count_buffered_bytes(&self) -> usize {
        self.buffer.len() - self.position
    }

    /// Discards the bytes that have been read, and appends a chunk. Returns false at the end of the stream.
    fn load_chunk(&mut self) -> bool {
        let Some(chunk) = self.chunks.next() else { return false };
        self.buffer.drain(..self.position);
        self.discarded_count += std::mem::take(&mut self.position);
        self.buffer.extend_from_slice(&chunk);
        true
    }

    fn read_bytes(&mut self, count: usize) -> Result<&[u8]> {
        while self.count_buffered_bytes() < count {
            if !self.load_chunk() {
                return Err(self.build_truncated_error());
            }
        }
        self.position += count;
        Ok(&self.buffer[self.position - count..self.position])
    }

    pub fn skip(&mut self, mut count: usize) -> Result<()> {
        let start_offset = self.get_offset();
        while self.count_buffered_bytes() < count {
            count -= self.count_buffered_bytes();
            self.position = self.buffer.len();
            if !self.load_chunk() {
                return Err(MetadataError::Truncated(start_offset));
            }
        }
        self.position += count;
        Ok(())
    }

    /// Skips to the end of the stream, and returns the last `max_count` of the bytes that were unread.
    pub fn read_tail(&mut self, max_count: usize) -> &[u8] {
        loop {
            self.position += self.count_buffered_bytes().saturating_sub(max_count);
            if !self.load_chunk() {
                return &self.buffer[self.position..];
            }
        }
    }

    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.read_bytes(N)?);
        Ok(array)
    }

    pub fn read_u8(&mut self) -> Result<u8> {
        self.read_array().map(u8::from_be_bytes)
    }

    pub fn read_i32(&mut self) -> Result<i32> {
        self.read_array().map(i32::from_be_bytes)
    }

    pub fn read_i64(&mut self) -> Result<i64> {
        self.read_array().map(i64::from_be_bytes)
    }

    /// Reads a size or an offset. The upper bound exceeds any real object's size, and prevents sums from
    /// overflowing.
    pub fn read_size(&mut self) -> Result<u64> {
        match self.read_i64()? {
            size @ 0..0x0400_0000_0000 => Ok(size as u64),
            size => Err(self.build_corrupt_error(format!("a file size of {size}"))),
        }
    }

    /// Reads the length of a list. The length is not used for allocation, so a huge one only causes
    /// `Truncated`.
    pub fn read_count(&mut self) -> Result<usize> {
        let count = self.read_i32()?;
        usize::try_from(count).map_err(|_| self.build_corrupt_error(format!("a count of {count}")))
    }

    /// Skips a count and that many items of `width` bytes.
    pub fn skip_list(&mut self, width: usize) -> Result<()> {
        let count = self.read_count()?;
        self.skip(count.saturating_mul(width))
    }

    fn read_string_length(&mut self) -> Result<usize> {
        self.read_array().map(u16::from_be_bytes).map(usize::from)
    }

    pub fn read_string(&mut self) -> Result<Cow<'_, str>> {
        let length = self.read_string_length()?;
        let offset = self.get_offset() + length;
        cesu8::from_java_cesu8(self.read_bytes(length)?).map_err(|_| MetadataError::Corrupt {
            offset,
            description: "a string that is not valid modified UTF-8".into(),
        })
    }

    pub fn skip_string(&mut self) -> Result<()> {
        let length = self.read_string_length()?;
        self.skip(length)
    }
}

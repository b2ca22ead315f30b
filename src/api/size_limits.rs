//! The upper bounds of a profile's sizes.

use super::ByteSize;

const TEBIBYTE: u64 = 1 << 40;
pub const MAX_MEMORY_SIZE: ByteSize = ByteSize(4 * TEBIBYTE);
pub const MAX_DISK_SIZE: ByteSize = ByteSize(1000 * TEBIBYTE);
/// In bytes per second.
pub const MAX_BANDWIDTH: ByteSize = ByteSize(TEBIBYTE);
pub const MAX_WRITE_BUFFER_SIZE: ByteSize = ByteSize::mebibytes(64 << 10);
pub const MAX_BLOCK_SIZE: ByteSize = ByteSize::mebibytes(16);
pub const MAX_BYTES_PER_SYNC: ByteSize = ByteSize::mebibytes(1 << 10);
/// In bytes per second.
pub const MAX_COMPACTION_RATE: ByteSize = ByteSize::mebibytes(64 << 10);

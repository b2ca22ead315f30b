//! Tests the `statestore archive` commands through the binary.
#![cfg(test)]

mod exclusion;
mod integrity;
mod mock_s3;
mod ownership;
mod released_format;
mod retention;
mod workspace;

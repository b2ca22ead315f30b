//! The validation error of one field of a manifest.

use std::fmt;

#[derive(Debug, PartialEq)]
pub struct FieldError {
    pub field: String,
    pub cause: String,
}

impl FieldError {
    pub fn from_rocksdb_field(field: &str, cause: String) -> Self {
        Self { field: format!("spec.rocksdb.{field}"), cause }
    }
}

impl fmt::Display for FieldError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.field.as_str() {
            "" => formatter.write_str(&self.cause),
            field => write!(formatter, "{field}: {}", self.cause),
        }
    }
}

//! Golden tests for external names that a rename in the code would change without a compile error.
#![cfg(test)]

mod command_line;
mod golden_file;
mod pod_annotations;
mod resource_schemas;
mod wire_formats;

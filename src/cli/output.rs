//! Prints a command's result as a table or as JSON.

use std::io::{self, Write};

use anyhow::Result;
use comfy_table::{Table, presets};
use serde::Serialize;

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum Format {
    Table,
    Json,
}

impl Format {
    pub fn print(self, value: &impl Serialize, format_text: impl FnOnce() -> String) -> Result<()> {
        let text = match self {
            Self::Json => serde_json::to_string_pretty(value)?,
            Self::Table => strip_control_characters(&format_text()),
        };
        Ok(writeln!(io::stdout(), "{text}")?)
    }
}

/// Replaces control characters except newlines, so that text from a file or a pod cannot inject escape sequences.
pub fn strip_control_characters(text: &str) -> String {
    text.replace(|character: char| character.is_control() && character != '\n', "?")
}

pub fn format_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

pub fn format_optional_cell(cell: Option<impl ToString>) -> String {
    cell.map_or("-".to_owned(), |value| value.to_string())
}

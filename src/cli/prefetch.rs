//! `statestore prefetch`.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{api::ByteSize, prefetch, protocol::FollowerStatus, store::Location};

#[derive(clap::Args)]
pub struct Arguments {
    /// A URL or path, as for `inspect`; multiple locations share the cache
    #[arg(required_unless_present = "also", value_name = "LOCATION")]
    locations: Vec<String>,
    /// The cache directory; cached files that the checkpoint does not reference are deleted
    #[arg(long, value_name = "DIR")]
    into: PathBuf,
    /// Make the files writable by every user who can access DIR, as creating a hard link requires
    #[arg(long)]
    any_user: bool,
    #[command(flatten)]
    options: prefetch::PrefetchOptions,
}

impl Arguments {
    pub fn is_follower(&self) -> bool {
        self.options.follow
    }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let locations =
        arguments.locations.iter().map(|text| Location::from_argument(text)).collect::<Result<_>>()?;
    if arguments.any_user {
        rustix::process::umask(rustix::fs::Mode::empty());
    }
    // The progress bar is hidden unless standard error is a terminal.
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")?;
    let bar = ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear);
    let show_progress = move |status: &FollowerStatus| {
        bar.set_message(status.checkpoint.map_or("reading".to_owned(), |id| format!("checkpoint {id}")));
        bar.set_length(status.total_bytes);
        bar.set_position(status.cached_bytes + status.in_flight_bytes);
    };
    let status = prefetch::run(locations, &arguments.into, arguments.options, show_progress).await?;
    Ok(writeln!(
        io::stdout(),
        "checkpoint {} is in {}: {} files, {}, of which {} were downloaded now",
        status.checkpoint.unwrap_or_default(),
        arguments.into.display(),
        status.file_count,
        ByteSize(status.total_bytes).format_rounded(),
        ByteSize(status.downloaded_bytes).format_rounded(),
    )?)
}

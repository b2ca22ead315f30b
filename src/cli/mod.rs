//! The commands and their output.

mod archive;
mod cluster;
mod doctor;
mod drill;
mod error;
mod inspect;
mod manifests;
mod output;
mod prefetch;
mod render;
mod snapshots;
mod status;

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use self::error::CommandError;
use crate::{agent, operator};

/// Recovers Flink and Spark jobs from state that is already on the next node
#[derive(Parser)]
#[command(name = "statestore", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show each job's memory, disk, standby nodes and snapshots, and the latest recoveries
    Status(status::Arguments),
    /// Check the operator, its permissions, the disks, the termination signals and the buckets, and print a fix for each failure
    Doctor(doctor::Arguments),
    /// Take a snapshot of a job; the retention policy does not delete it
    Snapshot(snapshots::SnapshotArguments),
    /// Verify and prefetch a snapshot, and print the manifest change that starts the job from it
    Restore(snapshots::RestoreArguments),
    /// Evict a worker, and print the timeline of its job's recovery
    Drill(drill::Arguments),
    /// Validate manifests without a cluster, and print the file, field and cause of every error
    Validate(manifests::Arguments),
    /// Print a job's pods as the webhook would mutate them
    Render(render::Arguments),
    /// List the objects that a restore from a checkpoint reads
    Inspect(inspect::Arguments),
    /// Download a checkpoint's files into a cache directory
    Prefetch(prefetch::Arguments),
    /// List, copy, restore and prune a job's snapshots, without a cluster
    Archive(Box<archive::Arguments>),
    /// Print the completion script for a shell
    Completion { shell: clap_complete::Shell },
    /// Run the operator (used by the Helm chart)
    Operator(operator::Options),
    /// Run the node agent (used by the Helm chart)
    Agent(agent::AgentOptions),
    /// Stop the pods that could not terminate after the agents are removed (used by the Helm chart)
    #[command(hide = true)]
    Uninstall(operator::uninstall::Options),
}

#[tokio::main]
pub async fn main() -> ExitCode {
    match run_command(Cli::parse().command).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is_broken_pipe() => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}", output::strip_control_characters(&format!("{error:#}")));
            error.to_exit_code()
        }
    }
}

async fn run_command(command: Command) -> Result<(), CommandError> {
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    match command {
        Command::Status(arguments) => status::run(arguments).await?,
        Command::Doctor(arguments) => doctor::run(arguments).await?,
        Command::Snapshot(arguments) => snapshots::take_snapshot(arguments).await?,
        Command::Restore(arguments) => snapshots::restore_snapshot(arguments).await?,
        Command::Drill(arguments) => drill::run(arguments).await?,
        Command::Completion { shell } => print_completions(shell)?,
        Command::Validate(arguments) => manifests::validate_files(&arguments)?,
        Command::Render(arguments) => render::run(&arguments)?,
        Command::Inspect(arguments) => inspect::run(&arguments).await?,
        Command::Prefetch(arguments) if !arguments.is_follower() => prefetch::run(arguments).await?,
        Command::Prefetch(arguments) => run_service(prefetch::run(arguments)).await?,
        Command::Archive(arguments) => {
            // Unlike a service, an interrupted archive command must not exit with code 0.
            let result = run_until_signal(archive::run(*arguments)).await?;
            result.context("archive command interrupted by SIGTERM or SIGINT")??;
        }
        Command::Operator(options) => run_service(operator::run(options)).await?,
        Command::Agent(options) => {
            start_logging();
            agent::run(options, listen_for_stop_signal()?).await?;
        }
        Command::Uninstall(options) => operator::uninstall::run(options).await?,
    }
    Ok(())
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The script is buffered, because clap_complete panics on a write error.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "statestore", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Runs `service` with logging. SIGTERM and SIGINT stop it without an error.
async fn run_service(service: impl Future<Output = Result<()>>) -> Result<()> {
    start_logging();
    run_until_signal(service).await?.unwrap_or(Ok(()))
}

/// Logs one line of JSON per event, or plain text if standard error is a terminal.
fn start_logging() {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn,statestore=info"));
    let subscriber = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    if io::stderr().is_terminal() {
        subscriber.init()
    } else {
        subscriber.json().flatten_event(true).with_span_list(false).init()
    }
}

/// Returns the output of `task`, or `None` if SIGTERM or SIGINT arrives first.
async fn run_until_signal<T>(task: impl Future<Output = T>) -> Result<Option<T>> {
    tokio::select! {
        () = listen_for_stop_signal()? => Ok(None),
        output = task => Ok(Some(output)),
    }
}

/// Returns a future that completes on SIGTERM or SIGINT. A process with PID 1 ignores a signal without a handler.
fn listen_for_stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

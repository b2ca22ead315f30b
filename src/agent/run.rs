//! Starts the agent's servers and background tasks.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::{csi, options::AgentOptions, server, state::Agent};

const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

/// Serves until `stop` completes or a server fails.
pub async fn run(options: AgentOptions, stop: impl Future) -> Result<()> {
    // Held until exit, because a previous agent that is still shutting down would delete this one's files.
    let lock = std::fs::File::open(&options.disk)
        .with_context(|| format!("cannot open {}", options.disk.display()))?;
    lock.lock()?;
    let agent = Arc::new(Agent::initialize(options)?);
    let sampling_agent = agent.clone();
    std::thread::spawn(move || sampling_agent.sample_forever());
    tokio::select! {
        result = csi::serve(agent.clone()) => result,
        result = server::serve(agent.clone()) => result,
        result = sweep_forever(agent.clone()) => result,
        _ = stop => Ok(spawn_blocking(move || agent.shut_down()).await??),
    }
}

/// The first sweep deletes the directories of pods that ended while the agent was down.
async fn sweep_forever(agent: Arc<Agent>) -> Result<()> {
    loop {
        let (sweeping_agent, started_at) = (agent.clone(), Instant::now());
        if let Err(error) = spawn_blocking(move || sweeping_agent.sweep_disk()).await? {
            warn!(%error, "cannot delete unused directories");
        }
        // A full disk triggers a sweep every second, and a sweep of many files is slow, so limit the duty cycle.
        tokio::time::sleep(SWEEP_INTERVAL.min(4 * started_at.elapsed())).await;
        tokio::time::timeout(SWEEP_INTERVAL, agent.sweep_trigger.notified()).await.ok();
    }
}

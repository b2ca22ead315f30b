//! The gRPC services that the kubelet calls. One socket serves both registration and CSI.

use std::{
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use anyhow::{Context, anyhow};
use tokio::{net::UnixListener, sync::mpsc};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Server};
use tracing::{info, warn};

use self::{
    registration::registration_server::{Registration, RegistrationServer},
    spec::{
        Empty, NodeInfo, PublishRequest, UnpublishRequest,
        identity_server::{Identity, IdentityServer},
        node_server::{Node, NodeServer},
    },
};
use super::{
    mounts,
    request::{MountRequest, parse_pod_uid},
    state::Agent,
};
use crate::api::names::CSI_DRIVER;

mod spec {
    tonic::include_proto!("csi.v1");
}

mod registration {
    tonic::include_proto!("pluginregistration");
}

type GrpcResult<T> = Result<Response<T>, Status>;

#[derive(Clone)]
struct Driver {
    agent: Arc<Agent>,
    /// Receives the error if the kubelet rejects the registration.
    rejection_sender: mpsc::Sender<String>,
}

pub async fn serve(agent: Arc<Agent>) -> anyhow::Result<()> {
    let socket = agent.options.get_socket_path();
    // The kubelet registers the driver again only if the socket is recreated.
    std::fs::remove_file(&socket).ok();
    let listener =
        UnixListener::bind(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    std::fs::set_permissions(&socket, std::fs::Permissions::from_mode(0o600))?;

    let (rejection_sender, mut rejections) = mpsc::channel(1);
    let driver = Driver { agent, rejection_sender };
    let server = Server::builder()
        .add_service(RegistrationServer::new(driver.clone()))
        .add_service(IdentityServer::new(driver.clone()))
        .add_service(NodeServer::new(driver))
        .serve_with_incoming(UnixListenerStream::new(listener));
    tokio::select! {
        result = server => Ok(result?),
        // Exiting makes the failure visible, and the restarted container registers again.
        Some(reason) = rejections.recv() => Err(anyhow!("the kubelet rejected the driver: {reason}")),
    }
}

fn publish_volume(agent: &Agent, request: &PublishRequest) -> Result<(), Status> {
    let is_stopping = agent.is_stopping.read();
    if *is_stopping {
        return Err(Status::unavailable("the agent is stopping"));
    }
    let target = Path::new(&request.target_path);
    let mount_request = MountRequest::new(&request.volume_context, target, &agent.options.kubelet);
    let source = match mount_request.map_err(Status::invalid_argument)? {
        MountRequest::Runtime => agent.runtime_directory.clone(),
        MountRequest::State { needs_local_disk: true, .. } if !agent.disk.is_dedicated() => {
            return Err(Status::failed_precondition(
                "this node has no local disk at the agent's path, and the profile's volume.localDisk is Required",
            ));
        }
        MountRequest::State { job_key, pod_uid, .. } => agent.directories.add_pod(&job_key, &pod_uid)?,
    };
    Ok(mounts::bind_volume(&source, target)?)
}

/// Also deletes the pod's directory. The kubelet unmounts only after the pod's containers have terminated
/// and will not restart.
fn unpublish_volume(agent: &Agent, request: &UnpublishRequest) -> Result<(), Status> {
    let target = Path::new(&request.target_path);
    let pod_uid = parse_pod_uid(target, &agent.options.kubelet).map_err(Status::invalid_argument)?;
    mounts::unbind_volume(target)?;
    agent.directories.remove_pod(&pod_uid)?;
    agent.sweep_trigger.notify_one();
    Ok(())
}

/// Runs the blocking `operation`, and logs its result.
fn run_operation(
    action: &str,
    target: &str,
    operation: impl FnOnce() -> Result<(), Status>,
) -> GrpcResult<Empty> {
    let started_at = Instant::now();
    let result = tokio::task::block_in_place(operation);
    match &result {
        Ok(()) => info!(action, target, seconds = started_at.elapsed().as_secs_f64(), "served a volume"),
        Err(status) => warn!(action, target, error = status.message(), "cannot serve a volume"),
    }
    result.map(|()| Response::new(Empty {}))
}

#[tonic::async_trait]
impl Node for Driver {
    async fn node_publish_volume(&self, request: Request<PublishRequest>) -> GrpcResult<Empty> {
        let request = request.get_ref();
        run_operation("mount", &request.target_path, || publish_volume(&self.agent, request))
    }

    async fn node_unpublish_volume(&self, request: Request<UnpublishRequest>) -> GrpcResult<Empty> {
        let request = request.get_ref();
        run_operation("unmount", &request.target_path, || unpublish_volume(&self.agent, request))
    }

    async fn node_get_capabilities(&self, _: Request<Empty>) -> GrpcResult<Empty> {
        Ok(Response::new(Empty {}))
    }

    async fn node_get_info(&self, _: Request<Empty>) -> GrpcResult<NodeInfo> {
        Ok(Response::new(NodeInfo { node_id: self.agent.options.node.clone() }))
    }
}

#[tonic::async_trait]
impl Identity for Driver {
    async fn get_plugin_info(&self, _: Request<Empty>) -> GrpcResult<spec::PluginInfo> {
        Ok(Response::new(spec::PluginInfo {
            name: CSI_DRIVER.into(),
            vendor_version: env!("CARGO_PKG_VERSION").into(),
        }))
    }

    async fn get_plugin_capabilities(&self, _: Request<Empty>) -> GrpcResult<Empty> {
        Ok(Response::new(Empty {}))
    }

    async fn probe(&self, _: Request<Empty>) -> GrpcResult<Empty> {
        Ok(Response::new(Empty {}))
    }
}

#[tonic::async_trait]
impl Registration for Driver {
    async fn get_info(&self, _: Request<registration::Empty>) -> GrpcResult<registration::PluginInfo> {
        Ok(Response::new(registration::PluginInfo {
            r#type: "CSIPlugin".into(),
            name: CSI_DRIVER.into(),
            // An empty endpoint means the registration socket.
            endpoint: String::new(),
            supported_versions: vec!["1.0.0".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<registration::RegistrationStatus>,
    ) -> GrpcResult<registration::Empty> {
        let status = request.into_inner();
        if status.plugin_registered {
            info!("registered with the kubelet");
            self.agent.is_registered.store(true, Relaxed);
        } else if let Err(error) = self.rejection_sender.try_send(status.error) {
            // An earlier rejection is already stopping the agent.
            warn!(reason = error.into_inner(), "the kubelet rejected the driver again");
        }
        Ok(Response::new(registration::Empty {}))
    }
}

//! Plain HTTP between pods. Responses are untrusted, so their time and size are limited, and redirects are
//! not followed.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::Context;
use k8s_openapi::api::core::v1::Pod;
use reqwest::{Client, RequestBuilder, Response, StatusCode, redirect};
use serde::de::DeserializeOwned;
use tokio::net::TcpListener;

use super::version::{DecodeError, decode_message};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE_BYTES: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    /// The request failed, or the response has an error status.
    #[error(transparent)]
    Request(#[from] reqwest::Error),
    #[error("the response is larger than {} MiB", MAX_RESPONSE_BYTES >> 20)]
    ResponseTooLarge,
    #[error(transparent)]
    Decode(#[from] DecodeError),
}

impl HttpError {
    /// Whether the peer accepted the connection and then sent no complete response in time.
    pub fn is_read_timeout(&self) -> bool {
        matches!(self, Self::Request(error) if error.is_timeout() && !error.is_connect())
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Request(error) if error.status() == Some(StatusCode::NOT_FOUND))
    }
}

pub fn build_client() -> anyhow::Result<Client> {
    let builder = Client::builder().no_proxy().redirect(redirect::Policy::none()).tls_certs_only([]);
    Ok(builder.connect_timeout(CONNECT_TIMEOUT).timeout(REQUEST_TIMEOUT).build()?)
}

pub fn get_pod_address(pod: &Pod, port: u16) -> anyhow::Result<SocketAddr> {
    let ip = pod.status.as_ref().and_then(|status| status.pod_ip.as_ref());
    Ok(SocketAddr::new(ip.context("the pod has no IP address yet")?.parse()?, port))
}

/// Like `fetch_json`, for a GET of `path`, which has no leading slash.
pub async fn get_json<T: DeserializeOwned>(
    http: &Client,
    address: SocketAddr,
    path: &str,
) -> anyhow::Result<Option<T>> {
    Ok(fetch_json(http.get(format!("http://{address}/{path}"))).await?)
}

/// Returns the decoded response of an API that has no `version` key, or `None` for status 404.
pub async fn fetch_json<T: DeserializeOwned>(request: RequestBuilder) -> Result<Option<T>, HttpError> {
    let Some(body) = fetch_body(request).await? else { return Ok(None) };
    Ok(Some(serde_json::from_slice(&body).map_err(DecodeError::InvalidJson)?))
}

/// Returns the versioned message in the response, or `None` for status 404.
pub async fn fetch_message<T: DeserializeOwned>(request: RequestBuilder) -> Result<Option<T>, HttpError> {
    let Some(body) = fetch_body(request).await? else { return Ok(None) };
    Ok(Some(decode_message(&body)?))
}

async fn fetch_body(request: RequestBuilder) -> Result<Option<Vec<u8>>, HttpError> {
    let response = request.send().await?;
    if response.status() == StatusCode::NOT_FOUND {
        return Ok(None);
    }
    let mut response = response.error_for_status().map_err(reqwest::Error::without_url)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > MAX_RESPONSE_BYTES {
            return Err(HttpError::ResponseTooLarge);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Some(body))
}

/// Sends `request`, checks the response's status, and ignores its body.
pub async fn send_request(request: RequestBuilder) -> Result<(), HttpError> {
    let response = request.send().await.and_then(Response::error_for_status);
    Ok(response.map(drop).map_err(reqwest::Error::without_url)?)
}

/// Listens on both IP families, or only on IPv4 if the kernel has no IPv6.
pub async fn bind_listener(port: u16) -> std::io::Result<TcpListener> {
    let addresses =
        [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))];
    TcpListener::bind(addresses.as_slice()).await
}

#[cfg(test)]
mod tests {
    use axum::{Router, routing::get};
    use serde_json::Value;

    use super::*;

    #[tokio::test]
    async fn each_failure_maps_to_its_http_error_variant() {
        let routes = Router::new()
            .route("/newer", get(r#"{"version":2}"#))
            .route("/oversized", get(" ".repeat(MAX_RESPONSE_BYTES + 1)))
            .route("/failing", get(StatusCode::INTERNAL_SERVER_ERROR));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, client) = (listener.local_addr().unwrap(), build_client().unwrap());
        tokio::spawn(axum::serve(listener, routes).into_future());
        let build_request = |path| client.get(format!("http://{address}/{path}"));

        let result = fetch_message::<Value>(build_request("newer")).await;
        assert!(matches!(result, Err(HttpError::Decode(DecodeError::UnsupportedVersion(2)))), "{result:?}");
        let result = fetch_message::<Value>(build_request("oversized")).await;
        assert!(matches!(result, Err(HttpError::ResponseTooLarge)), "{result:?}");
        assert!(send_request(build_request("absent")).await.unwrap_err().is_not_found());
        assert!(!send_request(build_request("failing")).await.unwrap_err().is_not_found());
    }
}

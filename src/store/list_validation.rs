//! Turns an incomplete S3 or GCS listing into an error.
//!
//! `object_store` ignores `IsTruncated` and treats any page without a continuation token as the last one.
//! The check is in the HTTP client, so it covers every listing of every caller.

use async_trait::async_trait;
use object_store::{
    ClientOptions,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
        ReqwestConnector,
    },
};
use serde::Deserialize;

#[derive(Debug, PartialEq, thiserror::Error)]
enum ListingError {
    #[error("the listing is truncated and has no continuation token")]
    Truncated,
    #[error("the response to a list request is not a ListBucketResult")]
    Malformed,
}

/// The variant's name is the required root element.
#[derive(Deserialize)]
enum ListResponse {
    #[serde(rename_all = "PascalCase")]
    ListBucketResult {
        #[serde(default)]
        is_truncated: bool,
        #[serde(default)]
        next_continuation_token: String,
    },
}

fn validate_page(body: &[u8]) -> Result<(), ListingError> {
    let ListResponse::ListBucketResult { is_truncated, next_continuation_token } =
        quick_xml::de::from_reader(body).map_err(|_| ListingError::Malformed)?;
    if is_truncated && next_continuation_token.is_empty() { Err(ListingError::Truncated) } else { Ok(()) }
}

#[derive(Debug)]
pub struct ValidatingConnector;

impl HttpConnector for ValidatingConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(ValidatingService(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct ValidatingService(HttpClient);

#[async_trait]
impl HttpService for ValidatingService {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_listing =
            request.uri().query().unwrap_or_default().split('&').any(|pair| pair == "list-type=2");
        let response = self.0.execute(request).await?;
        if !is_listing || !response.status().is_success() {
            return Ok(response);
        }
        let (parts, body) = response.into_parts();
        let body = body.bytes().await?;
        validate_page(&body).map_err(|error| HttpError::new(HttpErrorKind::Decode, error))?;
        Ok(HttpResponse::from_parts(parts, body.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncated_page_needs_a_continuation_token() {
        let validate = |elements: &str| {
            let page = format!(
                r#"<?xml version="1.0"?><ListBucketResult xmlns="x"><Contents><Key>a</Key></Contents>{elements}</ListBucketResult>"#
            );
            validate_page(page.as_bytes())
        };
        let truncated = "<IsTruncated>true</IsTruncated>";
        assert_eq!(validate("<IsTruncated>false</IsTruncated>"), Ok(()));
        assert_eq!(validate(&format!("{truncated}<NextContinuationToken>a</NextContinuationToken>")), Ok(()));
        assert_eq!(validate(truncated), Err(ListingError::Truncated));
        assert_eq!(validate(&format!("{truncated}<NextContinuationToken/>")), Err(ListingError::Truncated));
    }

    #[test]
    fn other_document_is_not_an_empty_listing() {
        for body in ["", "<html></html>", "<Error><Code>InternalError</Code></Error>"] {
            assert_eq!(validate_page(body.as_bytes()), Err(ListingError::Malformed), "{body}");
        }
    }
}

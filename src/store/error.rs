//! The errors of store operations, classified by what the caller does next.

use std::fmt::Display;

use anyhow::anyhow;

pub type StoreResult<T> = Result<T, StoreError>;

/// Each variant holds the message with its chain of causes.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// An expected object was deleted or replaced. A running engine deletes its old files, so the caller may
    /// list the directory again and use the newer files.
    #[error(transparent)]
    NotFound(anyhow::Error),
    /// Any other failure, which listing again does not resolve. The client has already retried the request.
    #[error(transparent)]
    Other(anyhow::Error),
}

impl StoreError {
    pub fn new_not_found(message: impl Into<String>) -> Self {
        Self::NotFound(anyhow!(message.into()))
    }

    pub(super) fn new_missing_object() -> Self {
        Self::new_not_found("the object does not exist")
    }

    /// Prefixes the message with `context`, and keeps the variant.
    pub fn add_context(self, context: impl Display + Send + Sync + 'static) -> Self {
        match self {
            Self::NotFound(error) => Self::NotFound(error.context(context)),
            Self::Other(error) => Self::Other(error.context(context)),
        }
    }
}

/// The checkpoint readers in `engine` return `anyhow::Error`. A `NotFound` that passed through one keeps its variant.
impl From<anyhow::Error> for StoreError {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast_ref() {
            Some(Self::NotFound(_)) => Self::NotFound(error),
            Some(Self::Other(_)) | None => Self::Other(error),
        }
    }
}

/// Classifies `error` and removes the response body from its message, because the body may repeat the access key
/// or a signature.
pub fn convert_store_error(error: object_store::Error) -> StoreError {
    let is_not_found = matches!(error, object_store::Error::NotFound { .. });
    let text = format!("{:#}", anyhow::Error::new(error));
    // `object_store` exposes the store's error code only as part of the response body.
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map(|(code, _)| code);
    match code {
        Some("NoSuchBucket" | "ContainerNotFound") => StoreError::Other(anyhow!("the bucket does not exist")),
        _ if is_not_found => StoreError::new_missing_object(),
        _ => {
            // The query of a URL may contain an Azure shared access signature.
            let words = text.split('<').next().unwrap_or_default().split(' ');
            let words: Vec<_> = words.map(|word| word.split('?').next().unwrap_or_default()).collect();
            StoreError::Other(anyhow!("{}{}", words.join(" "), code.unwrap_or_default()))
        }
    }
}

#[cfg(test)]
mod tests {
    use object_store::Error;

    use super::*;

    fn convert_not_found(response: &str) -> StoreError {
        convert_store_error(Error::NotFound { path: "a".to_owned(), source: response.into() })
    }

    #[test]
    fn message_omits_the_query_of_a_url() {
        let response = "cannot GET https://a.example/c?sig=hunter2 in 3s";
        let error = convert_store_error(Error::Generic { store: "Azure", source: response.into() });
        assert!(error.to_string().starts_with("Generic Azure error: cannot GET https://a.example/c in 3s"));
        assert!(!error.to_string().contains("hunter2"));
    }

    #[test]
    fn message_keeps_the_error_code_and_omits_the_response_body() {
        let response = "403 Forbidden: <?xml?><Error><Code>InvalidAccessKeyId</Code><AWSAccessKeyId>AKIA1</AWSAccessKeyId>";
        let error = convert_store_error(Error::Generic { store: "S3", source: response.into() });
        assert_eq!(error.to_string(), "Generic S3 error: 403 Forbidden: InvalidAccessKeyId");
    }

    #[test]
    fn missing_bucket_is_not_a_missing_object() {
        assert!(matches!(convert_not_found("<Code>NoSuchKey</Code>"), StoreError::NotFound(_)));
        assert!(matches!(convert_not_found("<Code>NoSuchBucket</Code>"), StoreError::Other(_)));
    }

    #[test]
    fn context_and_anyhow_preserve_the_variant_and_the_message() {
        let error = StoreError::new_not_found("c").add_context("b");
        let error = StoreError::from(anyhow::Error::new(error).context("a"));
        assert!(matches!(error, StoreError::NotFound(_)));
        assert_eq!(format!("{error:#}"), "a: b: c");
        assert_eq!(format!("{:#}", anyhow::Error::new(error)), "a: b: c");
    }
}

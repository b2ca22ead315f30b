//! The `version` key at the top level of every JSON object that one component sends to another.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Increase this only for a change that an older reader would misinterpret. Readers ignore unknown keys.
const PROTOCOL_VERSION: u64 = 1;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("unsupported protocol version {0}, expected {PROTOCOL_VERSION}")]
    UnsupportedVersion(u64),
    #[error(transparent)]
    InvalidJson(#[from] serde_json::Error),
}

/// Serializes as the keys of `message`, preceded by `version`.
#[derive(Serialize)]
pub struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    message: T,
}

impl<T> Versioned<T> {
    pub fn new(message: T) -> Self {
        Self { version: PROTOCOL_VERSION, message }
    }
}

/// Returns `message` as JSON with a `version` key. Fails unless `message` serializes as an object.
pub fn encode_message(message: &impl Serialize) -> serde_json::Result<String> {
    serde_json::to_string(&Versioned::new(message))
}

/// Decodes the JSON object `json`. An absent `version` is 1, because running JVMs and agents from before
/// the key existed keep sending their format during an upgrade.
pub fn decode_message<T: DeserializeOwned>(json: &[u8]) -> Result<T, DecodeError> {
    #[derive(Deserialize)]
    struct Header {
        version: Option<u64>,
    }

    // The header is decoded separately, because the other keys of another version may not match `T`.
    match serde_json::from_slice::<Header>(json)?.version.unwrap_or(1) {
        PROTOCOL_VERSION => Ok(serde_json::from_slice(json)?),
        version => Err(DecodeError::UnsupportedVersion(version)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Serialize, Deserialize, Debug, PartialEq)]
    struct Message {
        count: u32,
    }

    #[test]
    fn encoded_message_has_a_top_level_version() {
        assert_eq!(encode_message(&Message { count: 7 }).unwrap(), r#"{"version":1,"count":7}"#);
    }

    #[test]
    fn absent_version_is_version_1() {
        for json in [r#"{"count":7}"#, r#"{"count":7,"version":1}"#] {
            assert_eq!(decode_message::<Message>(json.as_bytes()).unwrap(), Message { count: 7 });
        }
    }

    #[test]
    fn other_version_is_reported_whether_or_not_its_keys_match() {
        for json in [r#"{"version":2,"count":7}"#, r#"{"count":"seven","version":2}"#] {
            let result = decode_message::<Message>(json.as_bytes());
            assert!(matches!(result, Err(DecodeError::UnsupportedVersion(2))), "{result:?}");
        }
    }
}

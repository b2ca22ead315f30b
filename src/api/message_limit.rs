//! Limits the length of a message in a status or an event.

const MAX_MESSAGE_BYTES: usize = 900;

/// Returns at most the first `MAX_MESSAGE_BYTES` of `message`, which may come from an untrusted source.
pub fn truncate_message(message: &str) -> String {
    message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned()
}

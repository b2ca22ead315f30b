//! Parses and serializes YAML. The serde_yaml crate is archived, so only this module depends on it.

mod budget;

use anyhow::Result;
use serde::{Deserialize, Serialize, de::DeserializeSeed};
use serde_json::Value;

use self::budget::ExpansionBudget;

/// Returns the non-empty documents in `text`.
pub fn parse_documents(text: &str) -> Result<Vec<Value>> {
    let text = text.trim_start_matches('\u{feff}');
    let mut budget = ExpansionBudget::from_input(text);
    serde_yaml::Deserializer::from_str(text).try_for_each(|document| (&mut budget).deserialize(document))?;

    let mut documents = Vec::new();
    for document in serde_yaml::Deserializer::from_str(text) {
        // Unlike `serde_json::Value`, `serde_yaml::Value` rejects duplicate keys.
        let mut value = serde_yaml::Value::deserialize(document)?;
        value.apply_merge()?;
        if !value.is_null() {
            documents.push(serde_json::to_value(value)?);
        }
    }
    Ok(documents)
}

pub fn to_string(value: &impl Serialize) -> Result<String> {
    let text = serde_yaml::to_string(&mark_ambiguous_words(serde_json::to_value(value)?))?;
    Ok(AMBIGUOUS_WORDS
        .iter()
        .flat_map(|word| list_case_variants(word))
        .fold(text, |text, word| text.replace(&format!("{QUOTE_MARKER}{word}"), &format!("'{word}'"))))
}

/// Words that are strings in YAML 1.2, which serde_yaml writes, but booleans in YAML 1.1, which kubectl reads.
/// Each word is listed before its prefixes, so that the longest match is replaced first.
const AMBIGUOUS_WORDS: [&str; 6] = ["yes", "no", "off", "on", "y", "n"];
/// serde_yaml has no option to quote a value, so ambiguous words get this prefix and are quoted after serialization.
const QUOTE_MARKER: &str = "statestore-quote-this-";

fn list_case_variants(word: &str) -> [String; 3] {
    [word.to_owned(), word.to_uppercase(), word[..1].to_uppercase() + &word[1..]]
}

fn mark_ambiguous_words(value: Value) -> Value {
    match value {
        Value::String(text)
            if AMBIGUOUS_WORDS.iter().any(|word| list_case_variants(word).contains(&text)) =>
        {
            format!("{QUOTE_MARKER}{text}").into()
        }
        Value::Array(items) => items.into_iter().map(mark_ambiguous_words).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(key, field)| (key, mark_ambiguous_words(field))).collect()
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn byte_order_mark_and_crlf_are_accepted() {
        let documents = parse_documents("\u{feff}a: 1\r\n---\r\n# nothing\r\n---\r\nb: two\r\n").unwrap();
        assert_eq!(documents, [json!({"a": 1}), json!({"b": "two"})]);
    }

    #[test]
    fn excessive_alias_expansion_is_rejected() {
        let (long_text, long_list) = ("x".repeat(20_000), format!("[{}]", "1,".repeat(2000)));
        for value in
            [long_text.clone(), format!("!tag {long_text}"), format!("{{? {long_text}: 1}}"), long_list]
        {
            let text = format!("a: &a {value}\nb: [{}]\n", "*a,".repeat(200));
            let error = parse_documents(&text).map(|documents| documents.len()).unwrap_err();
            assert!(error.to_string().contains("use fewer aliases"), "{error}");
        }
    }

    #[test]
    fn documents_share_one_expansion_budget() {
        let document = format!("---\na: &a {}\nb: [{}]\n", "x".repeat(20_000), "*a,".repeat(30));
        assert!(parse_documents(&document).is_ok());
        assert!(parse_documents(&document.repeat(3)).is_err());
    }

    #[test]
    fn aliases_merge_keys_and_tags_are_read() {
        let documents =
            parse_documents("a: &a {x: 1.5, y: ~}\nb: {<<: *a, z: !!str 2}\nc: !tag [-1]\n").unwrap();
        assert_eq!(documents[0]["b"], json!({"x": 1.5, "y": null, "z": "2"}));
    }

    #[test]
    fn duplicate_key_is_rejected() {
        assert!(parse_documents("a: 1\na: 2\n").unwrap_err().to_string().contains("duplicate"));
    }

    #[test]
    fn text_that_kubectl_would_read_as_a_boolean_is_quoted() {
        let text = to_string(&json!(["on", "No", "y", "Yes", "N", "none", "010"])).unwrap();
        assert_eq!(text, "- 'on'\n- 'No'\n- 'y'\n- 'Yes'\n- 'N'\n- none\n- '010'\n");
    }
}

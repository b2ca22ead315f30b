//! Limits the expanded size of a YAML text. serde_yaml copies an anchor's value for each alias and limits
//! only the number of aliases, so this module first traverses the expanded documents without storing them.

use std::fmt;

use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

/// The part of the budget that does not depend on the input size.
const BASE_NODE_COUNT: usize = 100_000;
const BASE_TEXT_BYTES: usize = 1 << 20;
/// A Kubernetes object has more input bytes per YAML node than this, even as compact JSON.
const MIN_INPUT_BYTES_PER_NODE: usize = 8;

/// The number of nodes and string bytes that the remaining documents of a text may expand to.
pub struct ExpansionBudget {
    node_count: usize,
    text_bytes: usize,
}

impl ExpansionBudget {
    pub fn from_input(text: &str) -> Self {
        Self {
            node_count: BASE_NODE_COUNT + text.len() / MIN_INPUT_BYTES_PER_NODE,
            text_bytes: BASE_TEXT_BYTES + 2 * text.len(),
        }
    }

    fn charge_node<E: de::Error>(&mut self, text_bytes: usize) -> Result<(), E> {
        let remaining = self.node_count.checked_sub(1).zip(self.text_bytes.checked_sub(text_bytes));
        (self.node_count, self.text_bytes) = remaining.ok_or_else(|| {
            E::custom("the YAML expands to too much data for its size; use fewer aliases or split the file")
        })?;
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut ExpansionBudget {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident($($kind:ty)?)),*) => {$(
        fn $method<E: de::Error>(self $(, _: $kind)?) -> Result<(), E> {
            self.charge_node(0)
        }
    )*};
}

impl<'de> Visitor<'de> for &mut ExpansionBudget {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any YAML value")
    }

    visit_scalars!(visit_unit(), visit_none(), visit_bool(bool), visit_f64(f64));
    visit_scalars!(visit_i64(i64), visit_u64(u64), visit_i128(i128), visit_u128(u128));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.charge_node(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(&mut *self)?.is_some() {}
        self.charge_node(0)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_key_seed(&mut *self)?.is_some() {
            entries.next_value_seed(&mut *self)?;
        }
        self.charge_node(0)
    }

    /// serde_yaml presents a tagged value as an enum.
    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        let ((), value) = tagged.variant_seed(&mut *self)?;
        value.newtype_variant_seed(self)
    }
}

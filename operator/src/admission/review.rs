//! Going through a spec field by field. Each finding begins with its field.

use serde_json::{Value, json};

use crate::{Config, Error};

#[derive(Debug, Default)]
pub(crate) struct Findings {
    pub(crate) refusals: Vec<String>,
    pub(crate) warnings: Vec<String>,
}

impl Findings {
    pub(crate) fn require(self) -> Result<(), Error> {
        if self.refusals.is_empty() { Ok(()) } else { Err(Error::Waiting(self.refusals.join("; "))) }
    }
}

/// A spec under review. Fields are named by their path in it.
pub(super) struct Review {
    spec: Value,
    pub(super) findings: Findings,
}

/// Whether the value, or any part of it, is other than unset, false, zero or empty.
pub(super) fn asks_for_something(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !["", "0"].contains(&text.as_str()),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(asks_for_something),
    }
}

impl Review {
    pub(super) fn of(spec: &impl serde::Serialize) -> Self {
        Self { spec: json!(spec), findings: Findings::default() }
    }

    pub(super) fn value(&self, field: &str) -> &Value {
        field.split('.').fold(&self.spec, |value, part| &value[part])
    }

    pub(super) fn refuse_if(&mut self, is_wrong: bool, field: &str, why: &str) {
        self.findings.refusals.extend(is_wrong.then(|| format!("spec.{field}: {why}")));
    }

    pub(super) fn warn_if(&mut self, is_odd: bool, field: &str, why: &str) {
        self.findings.warnings.extend(is_odd.then(|| format!("spec.{field} has no effect: {why}")));
    }

    pub(super) fn meaningless(&mut self, fields: &[&str], why: &str) {
        fields.iter().for_each(|field| self.warn_if(asks_for_something(self.value(field)), field, why));
    }

    pub(super) fn unsupported(&mut self, fields: &[&str]) {
        for field in fields {
            self.refuse_if(asks_for_something(self.value(field)), field, "this release of Varve cannot do that");
        }
    }

    pub(super) fn tcp_only(&mut self, field: &str) {
        let is_other = self.value(field).as_str().is_some_and(|it| !it.is_empty() && !it.eq_ignore_ascii_case("tcp"));
        self.refuse_if(is_other, field, "Varve serves tcp only");
    }

    pub(super) fn images(&mut self, fields: &[&str], config: &Config) {
        let prefixes = &config.image_prefixes;
        for field in fields {
            let image = self.value(field).as_str().unwrap_or_default();
            let is_allowed = image.is_empty() || prefixes.is_empty() || prefixes.iter().any(|it| image.starts_with(it));
            self.refuse_if(
                !is_allowed,
                field,
                &format!("the operator allows only images that begin with {}", prefixes.join(" or ")),
            );
        }
    }
}

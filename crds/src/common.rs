//! Parts that several kinds share.

use std::{borrow::Cow, collections::BTreeMap};

pub use k8s_openapi::{
    api::core::v1::{ResourceRequirements, Toleration},
    apimachinery::pkg::{
        api::resource::Quantity,
        apis::meta::v1::{Condition, LabelSelector},
    },
};
use k8s_openapi::{apimachinery::pkg::apis::meta, jiff::Timestamp};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::schema::{parts, words};

pub(crate) const URL: &str = "^https?://[a-zA-Z0-9.-]+(:[0-9]{1,5})?(/.*)?$";
pub(crate) const DURATION: &str = r"^([0-9]+(\.[0-9]+)?(ns|us|ms|s|m|h))+$";
pub(crate) const NAME: &str = "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$";
pub(crate) const LABEL_VALUE: &str = "^([a-zA-Z0-9]([-_.a-zA-Z0-9]*[a-zA-Z0-9])?)?$";
pub(crate) const PCI_ADDRESS: &str = r"^[0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-9a-fA-F]$";
pub(crate) const BLOCK_PATH: &str = "^/dev/[a-zA-Z0-9._:/-]+$";

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub Timestamp);

impl Time {
    /// In whole seconds, as Kubernetes writes times.
    pub fn now() -> Self {
        Self::in_seconds(0)
    }

    pub fn in_seconds(seconds: i64) -> Self {
        Self(Timestamp::from_second(Timestamp::now().as_second() + seconds).unwrap_or(Timestamp::MAX))
    }

    pub fn at(unix_seconds: u64) -> Self {
        Self(unix_seconds.try_into().ok().and_then(|it| Timestamp::from_second(it).ok()).unwrap_or_default())
    }

    pub fn seconds_ago(self) -> i64 {
        Timestamp::now().as_second() - self.0.as_second()
    }
}

impl JsonSchema for Time {
    fn schema_name() -> Cow<'static, str> {
        "Time".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "format": "date-time"})
    }
}

/// How one aspect of a resource stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// `None` if that cannot be told.
    pub holds: Option<bool>,
    /// One word in CamelCase.
    pub reason: String,
    pub message: String,
}

impl Finding {
    pub fn good(reason: &str) -> Self {
        Self { holds: Some(true), reason: reason.into(), message: String::new() }
    }

    pub fn bad(reason: &str, message: impl ToString) -> Self {
        Self { holds: Some(false), reason: reason.into(), message: message.to_string() }
    }

    pub fn unknown(reason: &str, message: impl ToString) -> Self {
        Self { holds: None, ..Self::bad(reason, message) }
    }

    pub fn is_good(&self) -> bool {
        self.holds == Some(true)
    }

    /// The first of them that is not good makes it bad.
    pub fn all<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let first = parts.into_iter().find(|part| !part.is_good());
        first.map_or(Self::good("AllConditionsMet"), |part| Self::bad(&part.reason, &part.message))
    }
}

pub type Conditions = Option<Vec<Condition>>;

/// A condition's time changes only with its status.
pub fn with_findings<'a>(
    conditions: Conditions,
    findings: impl IntoIterator<Item = (&'a str, Finding)>,
    observed_generation: Option<i64>,
) -> Conditions {
    let mut all = conditions.unwrap_or_default();
    for (kind, Finding { holds, reason, message }) in findings {
        let status = holds.map_or("Unknown", |holds| if holds { "True" } else { "False" }).to_owned();
        let earlier = all.extract_if(.., |it| it.type_ == kind).next().filter(|it| it.status == status);
        let last_transition_time = earlier.map_or(meta::v1::Time(Time::now().0), |it| it.last_transition_time);
        all.push(Condition { type_: kind.into(), status, reason, message, last_transition_time, observed_generation });
    }
    all.sort_by(|a, b| a.type_.cmp(&b.type_));
    Some(all)
}

pub fn with_condition(conditions: Conditions, kind: &str, holds: bool, message: &str) -> Conditions {
    let reason = if holds { kind.into() } else { format!("Not{kind}") };
    with_findings(conditions, [(kind, Finding { holds: Some(holds), reason, message: message.into() })], None)
}

/// What the condition `Ready` says.
pub fn readiness(conditions: &Conditions) -> Finding {
    match conditions.iter().flatten().find(|it| it.type_ == "Ready") {
        Some(it) => {
            Finding { holds: Some(it.status == "True"), reason: it.reason.clone(), message: it.message.clone() }
        }
        None => Finding::unknown("Pending", "the operator has not looked at it yet"),
    }
}

/// As a Kubernetes quantity, in the largest binary unit that keeps it exact.
pub fn quantity(bytes: u64) -> Quantity {
    let power = if bytes == 0 { 0 } else { bytes.trailing_zeros() / 10 };
    Quantity(format!("{}{}", bytes >> (10 * power), ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power as usize]))
}

words! {
    pub enum PullPolicy { Always, Never, IfNotPresent }

    pub enum TlsProvider {
        #[serde(rename = "cert-manager")]
        CertManager,
        OpenShift,
    }
}

parts! {
    pub struct SecretRef {
        /// A Secret in the same namespace.
        #[schemars(length(min = 1))]
        pub name: String,
    }

    pub struct Step {
        /// The step that is under way.
        pub state: String,
        /// When it will have taken too long.
        pub deadline: Option<Time>,
    }
}

pub(crate) fn yes() -> bool {
    true
}

pub(crate) fn number<const N: u16>() -> u16 {
    N
}

//! Parts that several kinds share.

use std::{borrow::Cow, collections::BTreeMap};

pub use k8s_openapi::{
    api::core::v1::{ResourceRequirements, Toleration},
    apimachinery::pkg::apis::meta::v1::Condition,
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

/// Its time changes only with its status.
pub fn with_condition(
    conditions: Option<Vec<Condition>>,
    kind: &str,
    holds: bool,
    message: &str,
) -> Option<Vec<Condition>> {
    let (mut all, status) = (conditions.unwrap_or_default(), if holds { "True" } else { "False" });
    let earlier =
        all.iter().find(|it| it.type_ == kind && it.status == status).map(|it| it.last_transition_time.clone());
    all.retain(|it| it.type_ != kind);
    all.push(Condition {
        type_: kind.into(),
        status: status.into(),
        reason: if holds { kind.into() } else { format!("Not{kind}") },
        message: message.into(),
        last_transition_time: earlier.unwrap_or(meta::v1::Time(Time::now().0)),
        observed_generation: None,
    });
    all.sort_by(|a, b| a.type_.cmp(&b.type_));
    Some(all)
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

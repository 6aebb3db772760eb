//! Parts that several kinds share.

use std::{borrow::Cow, collections::BTreeMap};

pub use k8s_openapi::api::core::v1::{ResourceRequirements, Toleration};
use k8s_openapi::jiff::Timestamp;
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

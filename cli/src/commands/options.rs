//! The flags for the services of volumes, which pools have defaults for.

use clap::builder::BoolishValueParser;
use serde_json::Value;
use varve_proto::v1;
use varve_types::PriorityClass;

use super::word;
use crate::size;

/// Each is off unless it is given, and `--FLAG=false` overrides a default.
#[derive(clap::Args)]
pub(crate) struct Lasting {
    /// Encrypt the data with AES-256-XTS
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new())]
    encrypt: Option<bool>,
    /// Make hosts pass DH-HMAC-CHAP
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new())]
    dhchap: Option<bool>,
    /// The unit in which hosts address it: 4Ki or 512
    #[arg(long, value_name = "SIZE", value_parser = sector_size)]
    sector_size: Option<u32>,
    /// How many volumes of the pool may share one NVMe subsystem
    #[arg(long, value_name = "N")]
    max_namespaces: Option<u32>,
}

#[derive(clap::Args)]
pub(crate) struct Changeable {
    /// Compress the blocks that are written from now on
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new())]
    compress: Option<bool>,
    /// low, normal or high
    #[arg(long, value_name = "CLASS")]
    priority: Option<PriorityClass>,
    /// The most commands a second for a volume; 0 is unlimited
    #[arg(long, value_name = "N")]
    max_iops: Option<u64>,
    /// The most bytes a second for a volume, reads and writes together; 0 is unlimited
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    max_throughput: Option<u64>,
    /// Likewise for reads alone
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    max_read_throughput: Option<u64>,
    /// Likewise for writes alone
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    max_write_throughput: Option<u64>,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    lasting: Lasting,
    #[command(flatten)]
    changeable: Changeable,
}

fn sector_size(text: &str) -> Result<u32, String> {
    size::parse(text)?.try_into().map_err(|_| "use 4Ki or 512".into())
}

impl From<Changeable> for v1::VolumeOptions {
    fn from(flags: Changeable) -> Self {
        let ceilings = [flags.max_iops, flags.max_throughput, flags.max_read_throughput, flags.max_write_throughput];
        Self {
            compressed: flags.compress,
            ceilings: Some(ceilings.into()),
            priority: flags.priority.map_or(v1::Priority::Unspecified, Into::into).into(),
            ..Self::default()
        }
    }
}

impl From<Options> for v1::VolumeOptions {
    fn from(Options { lasting, changeable }: Options) -> Self {
        let Lasting { encrypt, dhchap, sector_size, max_namespaces } = lasting;
        Self {
            encrypted: encrypt,
            authenticated: dhchap,
            sector_bytes: sector_size,
            max_namespaces,
            ..changeable.into()
        }
    }
}

pub(super) fn show(options: Option<v1::VolumeOptions>, value: &mut Value) {
    let options = options.unwrap_or_default();
    value["encrypted"] = options.encrypted().into();
    value["dhchap"] = options.authenticated().into();
    value["compressed"] = options.compressed().into();
    value["client_compression"] = options.client_compression().into();
    value["client_deduplication"] = options.client_deduplication().into();
    value["sector_bytes"] = options.sector_bytes.into();
    value["max_namespaces"] = options.max_namespaces.into();
    value["priority"] = word(options.priority().as_str_name()).into();
    show_ceilings("max", options.ceilings, value);
}

pub(super) fn show_ceilings(prefix: &str, ceilings: Option<v1::Ceilings>, value: &mut Value) {
    let keys = ["iops", "throughput_bytes", "read_throughput_bytes", "write_throughput_bytes"];
    for (key, ceiling) in keys.into_iter().zip(ceilings.unwrap_or_default().into_array()) {
        value[format!("{prefix}_{key}")] = ceiling.filter(|ceiling| *ceiling > 0).into();
    }
}

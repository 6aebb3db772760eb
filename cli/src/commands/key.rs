//! `varve key`.

use anyhow::Result;
use serde_json::{Value, json};
use varve_proto::v1;

use super::task::time;
use crate::{
    Globals,
    client::{Admin, Client},
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show where the wrapping keys are, and which are in use
    Show,
    /// Choose the key store, or when the wrapping key is replaced
    Set {
        /// The Vault that is to have the wrapping keys, or "" for the control plane's own key store
        #[arg(long, value_name = "URL")]
        vault: Option<String>,
        /// A cron expression in UTC, or "" for never
        #[arg(long, value_name = "CRON")]
        schedule: Option<String>,
    },
    /// Replace the wrapping key now. No data is rewritten.
    Rotate,
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let cluster = client.cluster();
    let keyring = match command {
        Command::Show => client.call(Admin::get_keyring, v1::KeyringRequest { cluster }),
        Command::Set { vault, schedule } => {
            client.call(Admin::update_keyring, v1::UpdateKeyringRequest { cluster, vault, schedule })
        }
        Command::Rotate => client.call(Admin::rotate_keyring, v1::KeyringRequest { cluster }),
    }?;
    globals.output.object(&json!({
        "vault": keyring.vault,
        "schedule": keyring.schedule,
        "current": keyring.current,
        "current_since": keyring.current_since_unix_seconds.map(time),
        "next_rotation": keyring.next_rotation_unix_seconds.map(time),
        "in_use": keyring.wrappers.iter().map(|it| json!({"id": it.id, "volumes": it.volumes})).collect::<Value>(),
        "trouble": keyring.trouble,
    }))
}

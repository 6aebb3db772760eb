//! The token and the ports for the daemons' metrics.

use varve_crds::worker_plan::MONITOR_TOKEN_FILE;

use crate::{Error, Result, certificates::Files, children::Owner, context::Context};

pub(crate) const SECRET: &str = "varve-monitor";
pub(crate) const PORT: u16 = 9090;
/// It is on the worker's own network, where the usual one may be taken.
pub(crate) const NODE_PLUGIN_PORT: u16 = 50000;
pub(crate) const PILLAR_NODE_PLUGIN_PORT: u16 = 49999;

/// Made once. An administrator may put another in its place.
pub(crate) async fn token(context: &Context) -> Result<String> {
    let fill = |present: &Files| {
        if present.contains_key(MONITOR_TOKEN_FILE) {
            return Ok(present.clone());
        }
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(|error| Error::Waiting(format!("no entropy for a token: {error}")))?;
        Ok([(MONITOR_TOKEN_FILE.into(), format!("{:032x}", u128::from_le_bytes(bytes)))].into())
    };
    Ok(context.secret(SECRET, Owner::NONE, fill).await?.remove(MONITOR_TOKEN_FILE).unwrap_or_default())
}

/// For a daemon whose pod shows the Secret in /etc/varve/monitor.
pub(crate) async fn flags(port: u16, context: &Context) -> Result<String> {
    token(context).await?;
    let any = context.config.any_address();
    Ok(format!("--monitor-listen {any}:{port} --monitor-token-file /etc/varve/monitor/{MONITOR_TOKEN_FILE}"))
}

//! The same reading from a Prometheus that scrapes the nodes.

use std::{collections::HashMap, error::Error, time::Duration};

use http_body_util::{BodyExt, Limited};
use reqwest::{Body, Client, redirect::Policy};
use serde_json::Value;
use tokio_rustls::rustls::crypto::ring;

use super::{
    Settings,
    readings::{Latency, Load, Reading},
};
use crate::Result;

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 16 << 20;

async fn get(url: String) -> Result<Value, Box<dyn Error + Send + Sync>> {
    // It fails only if one has been installed already.
    #[expect(deprecated, reason = "tonic and kube use ring too, and one provider is enough to build")]
    let _ = ring::default_provider().install_default();
    let client = Client::builder().redirect(Policy::none()).no_proxy();
    // An image without a trust store can still do plain HTTP.
    let client = if url.starts_with("http:") { client.tls_certs_only([]) } else { client };
    let response = client.build()?.get(url).send().await.map_err(|error| varve_proto::dial::root_cause(&error))?;
    if !response.status().is_success() {
        return Err(format!("it answers {}", response.status()).into());
    }
    Ok(serde_json::from_slice(&Limited::new(Body::from(response), MAX_ANSWER_BYTES).collect().await?.to_bytes())?)
}

/// The positive values of a query, by one label.
async fn ask(settings: &Settings, label: &str, query: &str) -> Result<HashMap<String, f64>> {
    let query: String = form_urlencoded::byte_serialize(query.as_bytes()).collect();
    let answer =
        tokio::time::timeout(DEADLINE, get(format!("{}/api/v1/query?query={query}", settings.prometheus))).await;
    let answer = answer.unwrap_or_else(|_| Err("it does not answer".into()));
    let answer = answer
        .map_err(|error| crate::Error::Waiting(format!("cannot ask Prometheus at {}: {error}", settings.prometheus)))?;
    let sample = |it: &Value| {
        let value = it["value"][1].as_str()?.parse().ok().filter(|it: &f64| it.is_finite() && *it > 0.0)?;
        Some((it["metric"][label].as_str()?.to_owned(), value))
    };
    Ok(answer["data"]["result"].as_array().into_iter().flatten().filter_map(sample).collect())
}

pub(super) async fn read(settings: &Settings, cluster: &str) -> Result<Reading> {
    // A rate takes two scrapes. The cluster's name has no character that needs quoting.
    let rate = |metric: &str, more: &str| {
        format!(
            "rate(varve_volume_{metric}{{storage_cluster=\"{cluster}\"{more}}}[{}s])",
            2 * settings.interval.as_secs()
        )
    };
    let writes = rate("latency_seconds_bucket", ",op=\"write\"");
    let p50 = ask(settings, "node", &format!("histogram_quantile(0.5, sum by (node, le) ({writes}))")).await?;
    let p99 = ask(settings, "node", &format!("histogram_quantile(0.99, sum by (node, le) ({writes}))")).await?;
    let commands = ask(settings, "volume", &format!("sum by (volume) ({})", rate("latency_seconds_count", ""))).await?;
    let bytes = ask(settings, "volume", &format!("sum by (volume) ({})", rate("bytes_total", ""))).await?;
    let nanos = |seconds: f64| u64::try_from(Duration::try_from_secs_f64(seconds).ok()?.as_nanos()).ok();
    let latency = |(node, p50)| {
        let p99_ns = nanos(*p99.get(&node)?)?;
        Some((node, Latency { p50_ns: nanos(p50)?, p99_ns }))
    };
    let load = |(volume, commands)| {
        let bytes = bytes.get(&volume).copied().unwrap_or_default();
        (volume, Load { commands, bytes })
    };
    Ok(Reading {
        latencies: p50.into_iter().filter_map(latency).collect(),
        loads: commands.into_iter().map(load).collect(),
    })
}

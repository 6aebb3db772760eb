//! A cluster's settings for moving volumes, with their defaults.

use std::time::Duration;

use varve_crds::{
    cluster::StorageClusterSpec,
    placement::{BaselineStrategy, ColdStart, MetricsBackend},
};

pub(crate) struct Settings {
    pub(super) is_enabled: bool,
    pub(super) is_dry_run: bool,
    pub(super) interval: Duration,
    pub(super) threshold_pct: f64,
    pub(super) least_difference_pct: f64,
    pub(super) cool_down_seconds: i64,
    pub(super) most_moves: usize,
    pub(super) sources: usize,
    pub(super) backend: MetricsBackend,
    pub(super) prometheus: String,
    pub(super) strategy: BaselineStrategy,
    pub(super) sample_interval: Duration,
    pub(super) window: Duration,
    /// With fewer than this, a node has no baseline.
    pub(super) least_samples: usize,
    pub(super) outlier_k: f64,
    pub(super) iops_weight: f64,
    pub(super) throughput_weight: f64,
    pub(super) realigns: bool,
    pub(super) realignment_interval: Duration,
    pub(super) realignment_moves: i64,
}

fn duration(field: &str, text: Option<String>, usual_seconds: u64) -> Result<Duration, String> {
    let Some(text) = text else { return Ok(Duration::from_secs(usual_seconds)) };
    let sensible = Duration::from_secs(1)..=Duration::from_secs(365 * 24 * 3600);
    let parsed = varve_proto::time::parse(&text).filter(|it| sensible.contains(it));
    parsed.ok_or(format!("spec.{field}: write a time from 1s to a year, such as 90s or 1h30m"))
}

fn weight(field: &str, value: Option<f64>, usual: f64) -> Result<f64, String> {
    Some(value.unwrap_or(usual))
        .filter(|it| (0.0..=1e9).contains(it))
        .ok_or(format!("spec.volumeAutoPlacement.{field}: write a number from 0 to a billion"))
}

impl Settings {
    /// The error names the field.
    pub(crate) fn of(spec: &StorageClusterSpec) -> Result<Self, String> {
        let (is_enabled, it) =
            (spec.enable_volume_auto_placement == Some(true), spec.volume_auto_placement.clone().unwrap_or_default());
        let realignment = spec.volume_migration_settings.clone().and_then(|it| it.data_realignment).unwrap_or_default();
        let (backend, prometheus) =
            (it.metrics_backend.unwrap_or(MetricsBackend::Prometheus), it.prometheus_url.unwrap_or_default());
        let is_url = prometheus.parse::<hyper::Uri>().is_ok_and(|uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.query().is_none()
                && !prometheus.contains(['@', '#'])
        });
        if is_enabled && backend == MetricsBackend::Prometheus && !is_url {
            return Err(
                "spec.volumeAutoPlacement.prometheusURL: write http://HOST:PORT, or choose another metricsBackend"
                    .into(),
            );
        }
        let defers = it.baseline_cold_start == Some(ColdStart::Defer);
        Ok(Self {
            is_enabled,
            is_dry_run: it.disable_migration == Some(true),
            interval: duration("volumeAutoPlacement.evaluationInterval", it.evaluation_interval, 60)?,
            threshold_pct: it.imbalance_threshold.unwrap_or(80).into(),
            least_difference_pct: it.min_hot_cold_difference_pct.unwrap_or(20).into(),
            cool_down_seconds: it.default_cool_down_seconds.unwrap_or(600).into(),
            most_moves: it.max_volume_migrations_per_cycle.unwrap_or(10) as usize,
            sources: it.storage_node_candidate_count.unwrap_or(3) as usize,
            backend,
            prometheus: prometheus.trim_end_matches('/').into(),
            strategy: it.baseline_strategy.unwrap_or(BaselineStrategy::RollingWindow),
            sample_interval: duration(
                "volumeAutoPlacement.latencyBenchmarkInterval",
                it.latency_benchmark_interval,
                300,
            )?,
            window: duration("volumeAutoPlacement.baselineWindow", it.baseline_window, 6 * 3600)?,
            least_samples: if defers { it.baseline_min_samples.unwrap_or(6) as usize } else { 1 },
            outlier_k: weight("baselineOutlierK", it.baseline_outlier_k, 3.0)?,
            iops_weight: weight("iopsWeight", it.iops_weight, 1.0)?,
            throughput_weight: weight("throughputWeight", it.throughput_weight, 0.1)?,
            realigns: spec.disable_data_realignment != Some(true),
            realignment_interval: duration(
                "volumeMigrationSettings.dataRealignment.interval",
                realignment.interval,
                600,
            )?,
            realignment_moves: realignment.min_moves.unwrap_or(1).into(),
        })
    }
}

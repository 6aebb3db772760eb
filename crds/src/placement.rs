//! The parts of a StorageCluster that concern moving volumes.

use crate::{
    common::{DURATION, Time},
    schema::{parts, words},
};

parts! {
    pub struct MigrationSettings {
        /// Has no meaning: latency is that of hosts' own commands, and no job measures it.
        pub rebalancer_image: Option<String>,
        pub data_realignment: Option<Realignment>,
    }

    pub struct Realignment {
        /// The least time between two. Unset, it is 10m.
        #[schemars(pattern(DURATION))]
        pub interval: Option<String>,
        /// How many volumes have to move before one. Unset, it is 1.
        #[schemars(range(min = 1))]
        pub min_moves: Option<u32>,
    }

    pub struct AutoPlacement {
        /// Decides what to move, and moves nothing.
        pub disable_migration: Option<bool>,
        /// Unset, it is 60s.
        #[schemars(pattern(DURATION))]
        pub evaluation_interval: Option<String>,
        /// By how many percent a node has to be slower than its baseline to give volumes up. Unset, it is 80.
        pub imbalance_threshold: Option<u32>,
        /// By how many points less the node that takes them has to be. Unset, it is 20.
        pub min_hot_cold_difference_pct: Option<u32>,
        /// How long a volume stays after a move. Unset, it is 600.
        pub default_cool_down_seconds: Option<u32>,
        /// Unset, it is 10.
        pub max_volume_migrations_per_cycle: Option<u32>,
        /// How many of the slowest nodes are considered. Unset, it is 3.
        pub storage_node_candidate_count: Option<u32>,
        /// Where the load is read. Unset, it is Prometheus.
        pub metrics_backend: Option<MetricsBackend>,
        #[serde(rename = "prometheusURL")]
        pub prometheus_url: Option<String>,
        /// Has no meaning: latency is that of hosts' own commands.
        pub enable_latency_benchmark: Option<bool>,
        /// The time between the samples of a baseline. Unset, it is 5m.
        #[schemars(pattern(DURATION))]
        pub latency_benchmark_interval: Option<String>,
        /// Whether the baseline is one early measurement or, if unset, the recent ones.
        pub baseline_strategy: Option<BaselineStrategy>,
        /// Unset, it is 6h.
        #[schemars(pattern(DURATION))]
        pub baseline_window: Option<String>,
        /// Whether a node with too few samples is left out or, if unset, judged by those that it has.
        pub baseline_cold_start: Option<ColdStart>,
        /// Unset, it is 6.
        pub baseline_min_samples: Option<u32>,
        /// A sample further than this many scaled median deviations from the median is dropped. Unset, it is 3.
        pub baseline_outlier_k: Option<f64>,
        /// What an operation a second counts towards a volume's load. Unset, it is 1.
        pub iops_weight: Option<f64>,
        /// What a megabyte a second counts. Unset, it is 0.1.
        pub throughput_weight: Option<f64>,
    }

    pub struct RebalancingMetrics {
        pub avg_deviation_pct: Option<f64>,
        pub max_deviation_pct: Option<f64>,
        #[serde(rename = "hottestNodeUUID")]
        pub hottest_node_uuid: Option<String>,
        #[serde(rename = "coolestNodeUUID")]
        pub coolest_node_uuid: Option<String>,
        pub imbalance_percent: Option<f64>,
        pub last_evaluated_at: Option<Time>,
        pub last_migration_at: Option<Time>,
        pub node_metrics: Option<Vec<NodeLoad>>,
    }

    pub struct NodeLoad {
        #[serde(rename = "nodeUUID")]
        pub node_uuid: Option<String>,
        pub latency_deviation_pct: Option<f64>,
        pub volume_count: Option<u32>,
        pub last_updated: Option<Time>,
    }
}

words! {
    pub enum MetricsBackend { Prometheus, ControlPlane, Uniform }

    pub enum BaselineStrategy { RollingWindow, Benchmark }

    pub enum ColdStart { PartialWindow, Defer }
}

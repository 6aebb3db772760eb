//! How slow each node is and how busy each volume, from the counters that the control plane has.

use std::collections::HashMap;

use tokio::time::Instant;
use varve_proto::v1;
use varve_types::{Flow, VolumeStats};

/// Of a node's writes.
pub(super) struct Latency {
    pub(super) p50_ns: u64,
    pub(super) p99_ns: u64,
}

/// A second.
#[derive(Default)]
pub(super) struct Load {
    pub(super) commands: f64,
    pub(super) bytes: f64,
}

/// Both are by name, and leave out what has been idle.
#[derive(Default)]
pub(super) struct Reading {
    pub(super) latencies: HashMap<String, Latency>,
    pub(super) loads: HashMap<String, Load>,
}

/// A volume's id and its head's name.
type Tenancy = (String, String);

/// As they were last read.
#[derive(Default)]
pub(super) struct Counters(Option<(Instant, HashMap<Tenancy, VolumeStats>)>);

impl Counters {
    pub(super) fn read(&mut self, volumes: &[v1::Volume]) -> Reading {
        let (then, before) = self.0.take().unwrap_or((Instant::now(), HashMap::new()));
        let (mut now, mut loads, mut writes) = (HashMap::new(), HashMap::new(), HashMap::<_, Flow>::new());
        for volume in volumes {
            let Some(stats) = volume.stats.clone().map(VolumeStats::from) else { continue };
            let key = (volume.id.clone(), volume.head.clone());
            let since =
                before.get(&key).and_then(|it| stats.reads.since(&it.reads).zip(stats.writes.since(&it.writes)));
            if let Some((read, written)) = since {
                let rate = |a: u64, b: u64| a.saturating_add(b) as f64 / then.elapsed().as_secs_f64();
                let load = Load {
                    commands: rate(read.commands(), written.commands()),
                    bytes: rate(read.bytes, written.bytes),
                };
                loads.insert(volume.name.clone(), load);
                writes.entry(volume.head.clone()).or_default().add_latencies(&written);
            }
            now.insert(key, stats);
        }
        self.0 = Some((Instant::now(), now));
        let latency = |(node, flow): (String, Flow)| {
            Some((node, Latency { p50_ns: flow.percentile_ns(50)?, p99_ns: flow.percentile_ns(99)? }))
        };
        Reading { latencies: writes.into_iter().filter_map(latency).collect(), loads }
    }
}

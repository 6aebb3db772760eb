//! A node's metrics. They are read off its last report, so a scrape costs the reactors nothing.

use std::{collections::BTreeMap, path::Path, time::Duration};

use varve_agent::Agent;
use varve_monitor::{Labels, Sheet, Source};
use varve_pki::Identity;
use varve_types::{DeviceReport, DeviceState, VolumeStats};

pub(crate) struct Metrics {
    agent: Agent,
    cluster: String,
    node: String,
}

impl Metrics {
    pub(crate) fn new(agent: Agent, tls_dir: &Path) -> Self {
        match varve_pki::identity_in(tls_dir) {
            Some(Identity::Node { cluster, name }) => Self { agent, cluster, node: name },
            _ => Self { agent, cluster: String::new(), node: String::new() },
        }
    }
}

fn of_device(sheet: &mut Sheet, labels: &Labels<'_>, device: &DeviceReport) {
    sheet.flag("varve_device_working", "Whether it completes I/O.", labels, device.state == DeviceState::Online);
    let written = device.written_bytes as f64;
    sheet.counter("varve_device_written_bytes_total", "Data, parity, journals and maps.", labels, written);
    sheet.gauge(
        "varve_device_copies",
        "The slots that a repair or a move is filling.",
        labels,
        device.copies.len() as f64,
    );
}

fn of_volume(sheet: &mut Sheet, labels: &Labels<'_>, stats: &VolumeStats) {
    for (op, flow) in [("read", &stats.reads), ("write", &stats.writes)] {
        let (labels, sum) = ([labels, &[("op", op)]].concat(), Duration::from_micros(flow.micros));
        sheet.histogram(
            "varve_volume_latency_seconds",
            "Hosts' commands, by their time.",
            &labels,
            flow.buckets(),
            sum,
        );
        sheet.counter("varve_volume_bytes_total", "What hosts have read or written.", &labels, flow.bytes as f64);
        sheet.counter("varve_volume_errors_total", "Hosts' commands that have failed.", &labels, flow.errors as f64);
    }
    sheet.gauge("varve_volume_live_bytes", "Its blocks in use, and its snapshots'.", labels, stats.live_bytes as f64);
    sheet.gauge("varve_volume_allocated_bytes", "Its segments, without parity.", labels, stats.allocated_bytes as f64);
    let (cleaned, mapped) = (stats.cleaner_written_bytes as f64, stats.map_written_bytes as f64);
    sheet.counter("varve_volume_cleaner_written_bytes_total", "What its cleaner has moved.", labels, cleaned);
    sheet.counter("varve_volume_map_written_bytes_total", "What has been written of its map.", labels, mapped);
}

impl Source for Metrics {
    fn metrics(&self, sheet: &mut Sheet) {
        let own = [("storage_cluster", &*self.cluster), ("node", &*self.node)];
        sheet.flag("varve_node_connected", "Whether it reaches the control plane.", &own, self.agent.is_connected());
        let (report, desired) = (self.agent.last_report().unwrap_or_default(), self.agent.desired().borrow().clone());
        for device in &report.devices {
            of_device(
                sheet,
                &[&own[..], &[("device", &device.id.to_string()), ("path", &device.path)]].concat(),
                device,
            );
        }
        let names: BTreeMap<_, _> =
            desired.iter().flat_map(|it| &it.volumes).map(|it| (it.spec.id, &*it.name)).collect();
        for head in report.heads.iter().filter(|head| head.progress.is_some()) {
            if let Some(name) = names.get(&head.volume) {
                of_volume(sheet, &[&own[..], &[("volume", name)]].concat(), &head.stats);
            }
        }
    }

    fn obstacle(&self) -> Option<String> {
        let Some(report) = self.agent.last_report() else { return Some("it is starting".into()) };
        report.stopping.then(|| "it is stopping".into())
    }
}

//! The metrics of one scrape. They are read off the daemon's state then, so none outlives what it is about.

use std::{collections::BTreeMap, fs, time::Duration};

use nix::time::ClockId;
use prometheus::{
    TextEncoder,
    proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType},
};

pub type Labels<'a> = [(&'a str, &'a str)];

pub struct Sheet(BTreeMap<&'static str, MetricFamily>);

fn resident_bytes() -> Option<f64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(kib.parse::<f64>().ok()? * 1024.0)
}

impl Sheet {
    pub(crate) fn of_process(daemon: &str, is_ready: bool) -> Self {
        let mut sheet = Self(BTreeMap::new());
        let build = [("role", daemon), ("version", env!("CARGO_PKG_VERSION"))];
        sheet.gauge("varve_build_info", "Which daemon this is, and its release.", &build, 1.0);
        sheet.flag("varve_ready", "Whether it does its job. A replica that follows does not.", &[], is_ready);
        if let Ok(time) = ClockId::CLOCK_PROCESS_CPUTIME_ID.now() {
            sheet.counter("process_cpu_seconds_total", "Processor time.", &[], Duration::from(time).as_secs_f64());
        }
        if let Some(bytes) = resident_bytes() {
            sheet.gauge("process_resident_memory_bytes", "Resident memory.", &[], bytes);
        }
        sheet
    }

    fn add(&mut self, name: &'static str, help: &str, kind: MetricType, labels: &Labels<'_>) -> &mut Metric {
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(name.into());
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).into());
            pair.set_value((*value).into());
            pair
        };
        family.mut_metric().push(Metric::from_label(labels.iter().map(pair).collect()));
        family.mut_metric().last_mut().expect("one has just been added")
    }

    pub fn gauge(&mut self, name: &'static str, help: &str, labels: &Labels<'_>, value: f64) {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        self.add(name, help, MetricType::GAUGE, labels).set_gauge(gauge);
    }

    pub fn flag(&mut self, name: &'static str, help: &str, labels: &Labels<'_>, is_set: bool) {
        self.gauge(name, help, labels, is_set.into());
    }

    pub fn counter(&mut self, name: &'static str, help: &str, labels: &Labels<'_>, value: f64) {
        let mut counter = Counter::default();
        counter.set_value(value);
        self.add(name, help, MetricType::COUNTER, labels).set_counter(counter);
    }

    /// Each bucket is its upper bound, which the last lacks, and how many fall in it alone.
    pub fn histogram(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &Labels<'_>,
        buckets: impl Iterator<Item = (Option<Duration>, u64)>,
        sum: Duration,
    ) {
        let (mut histogram, mut bounded, mut count) = (Histogram::default(), Vec::new(), 0_u64);
        for (bound, own) in buckets {
            count = count.saturating_add(own);
            bounded.extend(bound.map(|bound| {
                let mut bucket = Bucket::default();
                bucket.set_upper_bound(bound.as_secs_f64());
                bucket.set_cumulative_count(count);
                bucket
            }));
        }
        histogram.set_bucket(bounded);
        histogram.set_sample_count(count);
        histogram.set_sample_sum(sum.as_secs_f64());
        self.add(name, help, MetricType::HISTOGRAM, labels).set_histogram(histogram);
    }

    pub(crate) fn text(self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.0.into_values().collect::<Vec<_>>())
    }
}

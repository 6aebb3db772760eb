//! Tables of figures.

use std::fmt;

use comfy_table::{Table, presets};
use serde_json::Value;

pub(crate) fn real(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

pub(crate) fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

pub(crate) fn table(header: &[&str]) -> Table {
    let mut table = Table::new();
    table.load_preset(presets::ASCII_MARKDOWN).set_header(header);
    table
}

#[derive(Clone, Copy)]
pub(crate) enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

/// Figures beside their budgets.
pub(crate) struct Budgets(Table);

impl Budgets {
    pub(crate) fn new() -> Self {
        Self(table(&["Figure", "Measured", "Budget", ""]))
    }

    pub(crate) fn add(&mut self, what: &str, figure: f64, bound: Bound) {
        let (text, met) = match bound {
            Bound::AtMost(most) => (format!("at most {most}"), figure <= most),
            Bound::AtLeast(least) => (format!("at least {least}"), figure >= least),
        };
        let figure = format!("{figure:.*}", if figure < 100.0 { 2 } else { 0 });
        self.0.add_row([what, &figure, &text, if met { "met" } else { "MISSED" }]);
    }
}

impl fmt::Display for Budgets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
